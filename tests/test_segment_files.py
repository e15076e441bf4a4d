"""Labels and predictions as DICOM SEG, RTSTRUCT and 3D Slicer segmentations."""

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK
from file_factories import (
    LABEL,
    LABEL_VOLUME,
    load_identity_model,
    read_image,
    read_label,
    write_dicom,
    write_enhanced_dicom,
    write_nifti,
    write_raster,
    write_series,
    write_slicer_segmentation,
    write_structure_set,
)
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.sr.coding import Code
from skimage.draw import polygon2mask

import ttafit
from ttafit import InputError
from ttafit.io.formats import encode
from ttafit.io.labels import decode_label, decode_multilabel
from ttafit.io.pairing import match_labels, read_labeled_pages
from ttafit.io.rtstruct import fill_polygons
from ttafit.io.segments import create_segments
from ttafit.io.sources import collect_sources

CLASS_NAMES = ("background", "Liver", "Milz ä")
ONE_HOT = np.stack([LABEL_VOLUME == 1, LABEL_VOLUME == 2], -1).astype(np.uint8)
NESTED = np.stack([LABEL_VOLUME > 0, LABEL_VOLUME == 2], -1).astype(np.uint8)


def read_aligned_labels(images, labels):
    pairs = match_labels(collect_sources(images), collect_sources(labels, role="label"))
    return [mask for pair in pairs for _, _, mask in read_labeled_pages(*pair)]


def write_dicom_seg(path, source_paths, voxels, names=("liver", "spleen"), segmentation_type="BINARY"):
    code = Code("85756007", "SCT", "Tissue")
    descriptions = [
        highdicom.seg.SegmentDescription(number, name, code, code, "MANUAL") for number, name in enumerate(names, 1)
    ]
    source_datasets = list(map(pydicom.dcmread, source_paths))
    identifiers = (uid.generate_uid(), 9, uid.generate_uid(), 1, "maker", "model", "1", "1")
    path.parent.mkdir(exist_ok=True)
    highdicom.seg.Segmentation(source_datasets, voxels, segmentation_type, descriptions, *identifiers).save_as(path)
    return path


def create_rectangle(slice_index, top, left, bottom, right):
    corners = ((top, left), (top, right), (bottom, right), (bottom, left))
    return [(slice_index, row - 0.5, column - 0.5) for row, column in corners]


@pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
@pytest.mark.parametrize("column_count", [24, 30])
def test_dicom_seg_is_padded_to_its_series(tmp_path, segmentation_type, column_count):
    expected = LABEL_VOLUME[:, :, :column_count].copy()
    expected[2:4] = 0
    paths = write_series(tmp_path / "scan", expected)
    voxels = (
        np.stack([0.7 * (expected == 1) + 0.2, expected == 2], -1) if segmentation_type == "FRACTIONAL" else expected
    )
    label_path = write_dicom_seg(tmp_path / "label.dcm", paths, voxels, segmentation_type=segmentation_type)
    (label,) = read_aligned_labels(tmp_path / "scan", label_path)
    assert_array_equal(decode_label(label, (0, 1, 2)), expected)


def test_dicom_seg_of_another_program_matches_pydicom(tmp_path):
    dataset = pydicom.dcmread(get_testdata_file("liver_1frame.dcm", download=False))
    dataset.save_as(tmp_path / "liver.dcm")
    label = read_label(tmp_path)
    assert [segment.name for segment in label.segments] == ["Liver"]
    assert_array_equal(decode_label(label, (0, 255))[0], dataset.pixel_array)


def test_dicom_labels_are_paired_by_reference_and_named_after_their_series(tmp_path):
    volumes = [LABEL_VOLUME, LABEL_VOLUME[:, ::-1]]
    for number, volume in enumerate(volumes, 1):
        paths = write_series(tmp_path / "export" / f"scan{number}", volume, number)
        write_dicom_seg(tmp_path / "export" / "segmentations" / f"scan{3 - number}.dcm", paths, volume)
    for labels in (tmp_path / "export", tmp_path / "export" / "segmentations"):
        masks = read_aligned_labels(tmp_path / "export", labels)
        assert_array_equal([decode_label(mask, (0, 1, 2)) for mask in masks], volumes)
    ttafit.predict(load_identity_model(), tmp_path / "export", out=tmp_path / "out")
    assert [case.scores["dice"] for case in ttafit.evaluate(tmp_path / "out", tmp_path / "export").cases] == [1, 1]


def test_dicom_seg_as_prediction_is_scored_beyond_its_frames(tmp_path):
    prediction = LABEL_VOLUME * (np.arange(6) < 3)[:, None, None].astype(np.uint8) == 1
    prediction_path = write_dicom_seg(
        tmp_path / "a.dcm", write_series(tmp_path / "scan", prediction), prediction, ["a"]
    )
    label_path = write_nifti(tmp_path / "label.nii", (LABEL_VOLUME == 1).astype(np.uint8))
    assert ttafit.evaluate(prediction_path, label_path).mean["dice"] == pytest.approx(2 / 3)


def test_dicom_seg_as_prediction_is_scored_against_contours_beyond_its_frames(tmp_path):
    prediction = np.zeros_like(LABEL_VOLUME)
    prediction[2:4, 2:12, 3:14] = 1
    prediction_path = write_dicom_seg(
        tmp_path / "a.dcm", write_series(tmp_path / "scan", prediction), prediction, ["a"]
    )
    contours = [create_rectangle(index, 2, 3, 12, 14) for index in range(6)]
    assert (
        ttafit.evaluate(prediction_path, write_structure_set(tmp_path / "RS.dcm", {"a": contours})).mean["dice"] == 0.5
    )


def test_rtstruct_is_rasterized_with_holes_and_selected_by_name(tmp_path):
    write_series(tmp_path / "scan", LABEL_VOLUME)
    structures = {
        "BODY": [create_rectangle(index, -2, -2, 40, 40) for index in range(6)],
        "MILZ_Ä": [create_rectangle(4, 15, 20, 18, 25)],
        "liver": [create_rectangle(1, 2, 3, 12, 14), create_rectangle(1, 5, 6, 8, 9)],
    }
    label_path = write_structure_set(tmp_path / "scan" / "RS.dcm", structures)
    expected = np.zeros_like(LABEL_VOLUME)
    expected[1, 2:12, 3:14], expected[1, 5:8, 6:9], expected[4, 15:18, 20:25] = 1, 0, 2
    (label,) = read_aligned_labels(tmp_path / "scan", tmp_path / "scan")
    assert_array_equal(decode_label(label, (0, 1, 2), class_names=CLASS_NAMES), expected)
    with pytest.raises(InputError, match=r"'BODY' and 'MILZ_Ä' overlap.*class_names"):
        decode_label(label, (0, 1, 2))
    reoriented_image = read_image(tmp_path / "scan").reorient("RAI")
    label = read_label(label_path, reference=reoriented_image).reorient("SPL")
    assert_array_equal(decode_label(label, (0, 1, 2), class_names=CLASS_NAMES), expected)


@pytest.mark.parametrize("slice_index", [1.5, 9])
def test_rtstruct_of_another_series_is_rejected(tmp_path, slice_index):
    write_series(tmp_path, LABEL_VOLUME)
    write_structure_set(tmp_path / "RS.dcm", {"liver": [create_rectangle(slice_index, 2, 3, 12, 14)]})
    with pytest.raises(InputError, match=r"RS\.dcm: a contour of 'liver' lies on no slice"):
        read_aligned_labels(tmp_path, tmp_path)


def test_truncated_rtstruct_is_rejected(tmp_path):
    write_series(tmp_path, LABEL_VOLUME)
    path = write_structure_set(
        tmp_path / "RS.dcm", {"liver": [create_rectangle(index, 2, 3, 9, 9) for index in (1, 2)]}
    )
    path.write_bytes(path.read_bytes()[:-24])
    with pytest.raises(InputError, match=r"RS\.dcm: its contours are truncated"):
        read_aligned_labels(tmp_path, tmp_path)


@given(st.integers(0, 2**16), st.integers(3, 12))
def test_polygon_filling_matches_scikit_image_away_from_the_boundary(seed, vertex_count):
    polygon = np.random.default_rng(seed).uniform(-5, 35, (vertex_count, 2))
    shifts = [(0, 0), (0.05, 0), (-0.05, 0), (0, 0.05), (0, -0.05)]
    expected = np.array([polygon2mask(LABEL.shape, polygon + shift) for shift in shifts])
    is_certain = (expected == expected[0]).all(0)
    assert np.count_nonzero((fill_polygons([polygon], LABEL.shape) != expected[0]) & is_certain) <= 2


def test_contour_through_pixel_centres_includes_them():
    triangle = np.array([(2, 2), (12, 2), (12, 12)])
    assert_array_equal(fill_polygons([triangle], LABEL.shape), polygon2mask(LABEL.shape, triangle))


def test_cropped_layered_slicer_segmentation_is_padded_and_flattened(tmp_path):
    segments = [("Segment_1", 0, 1), ("Segment_2", 1, 1)]
    path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", ONE_HOT[1:5, 3:20, 2:28], segments, start=(2, 3, 1))
    (label,) = read_aligned_labels(write_nifti(tmp_path / "a.nii", LABEL_VOLUME), path)
    assert_array_equal(decode_label(label, (0, 1, 2)), LABEL_VOLUME)


def test_segment_names_take_precedence_over_values(tmp_path):
    path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", LABEL_VOLUME, [("milz ä", 0, 1), ("LIVER", 0, 2)])
    assert_array_equal(
        decode_label(read_label(path), (0, 10, 20), class_names=CLASS_NAMES), -LABEL_VOLUME.astype(int) % 3
    )
    with pytest.raises(InputError, match=r"\['milz ä'\] match no class.*\['Spleen'\] match no segment"):
        decode_label(read_label(path), (0, 1, 2), class_names=("background", "Liver", "Spleen"))
    with pytest.raises(InputError, match="class_names"):
        decode_label(read_label(path), (0, 10, 20))


def test_overlapping_segments_are_named_unless_the_task_is_multilabel(tmp_path):
    slicer_path = write_slicer_segmentation(tmp_path / "a.seg.nrrd", NESTED, [("liver", 0, 1), ("spleen", 1, 1)])
    dicom_path = write_dicom_seg(tmp_path / "a.dcm", write_series(tmp_path / "scan", LABEL_VOLUME), NESTED)
    for label_path in (slicer_path, dicom_path):
        (label,) = read_aligned_labels(tmp_path / "scan", label_path)
        with pytest.raises(InputError, match="'liver' and 'spleen' overlap"):
            decode_label(label, (0, 1, 2))
        assert_array_equal(decode_multilabel(label, (0, 1, 2)), np.moveaxis(NESTED, -1, 1))


def write_prediction(image_path, output_path, mask, classes=(0, 10, 20)):
    prediction = read_image(image_path).replace_pixels_with_mask(mask)
    output_path.write_bytes(encode([create_segments(prediction, classes, CLASS_NAMES, mask.ndim == 4)], output_path))
    return output_path


@pytest.mark.parametrize("is_enhanced", [False, True])
@pytest.mark.parametrize("is_multilabel", [False, True])
def test_written_dicom_seg_matches_highdicom(tmp_path, is_enhanced, is_multilabel):
    if is_enhanced:
        write_enhanced_dicom(tmp_path / "scan" / "a.dcm", LABEL_VOLUME, [0, 2, 4, 1, 3, 5])
    else:
        write_series(tmp_path / "scan", LABEL_VOLUME)
    mask = np.moveaxis(NESTED, -1, 1) if is_multilabel else 10 * LABEL_VOLUME
    segmentation = highdicom.seg.segread(write_prediction(tmp_path / "scan", tmp_path / "a.seg.dcm", mask))
    volume = segmentation.get_volume().to_patient_orientation("HPL")
    assert_array_equal(volume.array, (NESTED if is_multilabel else ONE_HOT)[1:5])
    assert_allclose([volume.position, volume.spacing], [(-40, -30, -6), (4, 1.2, 1.5)])
    assert tuple(item.SegmentLabel for item in segmentation.SegmentSequence) == CLASS_NAMES[1:]
    assert len({tuple(item.RecommendedDisplayCIELabValue) for item in segmentation.SegmentSequence}) == 2
    assert segmentation.PatientName == "Doe^Zoë"
    source = pydicom.dcmread(next((tmp_path / "scan").iterdir()))
    assert segmentation.ReferencedSeriesSequence[0].SeriesInstanceUID == source.SeriesInstanceUID
    assert (segmentation.StudyInstanceUID, segmentation.FrameOfReferenceUID) == ("1.2.826.1", "1.2.826.2")


@pytest.mark.parametrize("source", ["radiograph", "anonymized series", "empty mask", "tilted series"])
def test_dicom_seg_round_trip(tmp_path, source):
    expected = LABEL[None] if source == "radiograph" else LABEL_VOLUME * (source != "empty mask")
    if source == "radiograph":
        write_dicom(tmp_path / "scan" / "a.dcm", uid.ComputedRadiographyImageStorage, LABEL, Modality="CR")
    elif source == "tilted series":
        write_series(
            tmp_path / "scan", expected, get_attributes=lambda index: {"ImagePositionPatient": [0, index, 4 * index]}
        )
    else:
        for path in write_series(tmp_path / "scan", expected):
            dataset = pydicom.dcmread(path)
            del dataset.PatientID, dataset.StudyDate, dataset.FrameOfReferenceUID, dataset.SliceThickness
            dataset.save_as(path)
    path = write_prediction(tmp_path / "scan", tmp_path / "a.seg.dcm", 10 * expected)
    (label,) = read_aligned_labels(tmp_path / "scan", path)
    assert_array_equal(decode_label(label, (0, 10, 20), class_names=CLASS_NAMES), expected)


def test_source_that_highdicom_rejects_is_an_input_error(tmp_path):
    write_series(tmp_path / "scan", LABEL_VOLUME, get_attributes=lambda _: {"PatientSex": "FEMALE"})
    with pytest.raises(InputError, match=r"a\.seg\.dcm: cannot be encoded.*FEMALE"):
        write_prediction(tmp_path / "scan", tmp_path / "a.seg.dcm", 10 * LABEL_VOLUME)


@pytest.mark.parametrize("is_multilabel", [False, True])
def test_written_slicer_segmentation_has_names_colors_and_layers(tmp_path, is_multilabel):
    image_path = write_nifti(tmp_path / "a.nii", LABEL_VOLUME)
    mask = np.moveaxis(NESTED, -1, 1) if is_multilabel else 10 * LABEL_VOLUME
    volume = SimpleITK.ReadImage(write_prediction(image_path, tmp_path / "a.seg.nrrd", mask))
    assert_array_equal(SimpleITK.GetArrayFromImage(volume), NESTED if is_multilabel else mask)
    assert volume.GetOrigin() == SimpleITK.ReadImage(image_path).GetOrigin()
    fields = [volume.GetMetaData(f"Segment1_{key}") for key in ("Name", "Layer", "LabelValue", "Extent")]
    assert fields == ["Milz ä", *(("1", "1") if is_multilabel else ("0", "20")), "0 29 0 22 0 5"]
    assert volume.GetMetaData("Segment0_Color") != volume.GetMetaData("Segment1_Color")


def test_slicer_segmentation_of_a_page_has_background_0(tmp_path):
    classes = (255, 0, 100)
    image_path = write_raster(tmp_path / "a.png", LABEL)
    path = write_prediction(image_path, tmp_path / "a.seg.nrrd", np.array(classes, np.uint8)[LABEL[None]], classes)
    assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), [LABEL])
    (label,) = read_aligned_labels(image_path, path)
    assert_array_equal(decode_label(label, classes, class_names=CLASS_NAMES), [LABEL])
