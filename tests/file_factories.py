"""Image files for tests, written by each format's own library."""

from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import pydicom
import SimpleITK
from pydicom import uid

import ttafit
from ttafit.io.sources import collect_sources

AFFINE = np.array([[-1.5, 0, 0, 40], [0, -1.2, 0, 30], [0, 0, 4, -10], [0, 0, 0, 1]])
"""The RAS geometry of `write_nifti` and `write_series`."""
GRAY = np.random.default_rng(0).integers(0, 256, (23, 30), np.uint8)
RGB = np.random.default_rng(1).integers(0, 256, (23, 30, 3), np.uint8)


def create_label_volume(slice_count=6):
    """Return (slices, 23, 30) with classes 1 and 2. No symmetry maps it to itself, and its end slices are empty."""
    label = np.zeros((slice_count, 23, 30), np.uint8)
    for index in range(1, slice_count - 1):
        label[index, 3:12, 2 + index : 10 + index] = 1
        label[index, 14 : 17 + index % 3, 18:27] = 2
    return label


LABEL_VOLUME = create_label_volume()
LABEL = LABEL_VOLUME[2]


def load_identity_model(**card_keys):
    """Return a model whose prediction is its first input channel, which must hold the values 0, 1 and 2."""
    keys = {"output": "labels", "labels": [0, 1, 2], "normalize": "none", "multiple_of": 1} | card_keys
    return ttafit.load_model(lambda batch: np.rint(batch[:, 0]).astype(np.int64), **keys)


def read_images(path, role="image", **options):
    return [page for source in collect_sources(path, role=role) for page in source.read_pages(**options)]


def read_image(path, role="image", **options):
    (image,) = read_images(path, role, **options)
    return image


def read_label(path, **options):
    return read_image(path, "label", as_mask=True, **options)


def get_samples(image):
    """Return a 2D image as (rows, columns) or (rows, columns, channels)."""
    return np.moveaxis(image.pixels[0], 0, -1) if image.channel_count > 1 else image.pixels[0, 0]


def write_raster(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path, **options)
    return path


def write_nifti(path, voxels, affine=AFFINE):
    """Write `voxels` of shape ([channels,] slices, rows, columns)."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels.T, affine, dtype=voxels.dtype), path)
    return path


def write_itk(path, voxels, start=(0, 0, 0), metadata=None):
    """Write (slices, rows, columns[, components]) on the grid of `AFFINE`, from the (column, row, slice) `start`."""
    volume = SimpleITK.GetImageFromArray(voxels, isVector=voxels.ndim == 4)
    volume.SetSpacing((1.5, 1.2, 4))
    volume.SetOrigin(((AFFINE @ (*start, 1))[:3] * (-1, -1, 1)).tolist())
    for key, value in (metadata or {}).items():
        volume.SetMetaData(key, str(value))
    SimpleITK.WriteImage(volume, path)
    return path


def write_slicer_segmentation(path, voxels, segments, start=(0, 0, 0)):
    """Write a .seg.nrrd whose `segments` are (name, layer, label value)."""
    metadata = {
        f"Segment{index}_{key}": value
        for index, (name, layer, label_value) in enumerate(segments)
        for key, value in {"ID": f"id{index}", "Name": name, "Layer": layer, "LabelValue": label_value}.items()
    }
    return write_itk(path, voxels, start, metadata)


def create_dataset(**attributes):
    dataset = pydicom.Dataset()
    dataset.update(attributes)
    return dataset


def write_dicom(path, sop_class=uid.CTImageStorage, pixels=None, photometric="MONOCHROME2", **attributes):
    """Write one instance. Unless `pixels` are 8-bit, they are stored as 12 bits in 16."""
    dataset = create_dataset(
        SOPClassUID=sop_class,
        SOPInstanceUID=uid.generate_uid(),
        StudyInstanceUID="1.2.826.1",
        SeriesInstanceUID=uid.generate_uid(),
        Modality="CT",
        SpecificCharacterSet="ISO_IR 100",
        PatientName="Doe^Zoë",
        **dict.fromkeys(("PatientID", "StudyID", "AccessionNumber"), "anonymous"),
        **dict.fromkeys(("PatientBirthDate", "PatientSex", "StudyDate", "StudyTime")),
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        dataset.set_pixel_data(pixels, photometric, 8 if pixels.itemsize == 1 else 12, generate_instance_uid=False)
    dataset.update(attributes)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def get_slice_position(index):
    return [-40, -30, 4 * index - 10]


def write_series(directory, voxels, series_number=1, suffix=".dcm", get_attributes=lambda index: {}):
    """Write an axial series whose file names are in random order, and return the paths in slice order."""
    file_numbers = np.random.default_rng(0).permutation(len(voxels))
    return [
        write_dicom(
            directory / f"IM{series_number}{file_numbers[index]}{suffix}",
            pixels=plane.astype(np.uint16),
            **{
                "SeriesInstanceUID": f"1.2.826.1.{series_number}",
                "SeriesNumber": series_number,
                "FrameOfReferenceUID": "1.2.826.2",
                "ImagePositionPatient": get_slice_position(index),
                "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
                "PixelSpacing": [1.2, 1.5],
                "SliceThickness": 4,
            }
            | get_attributes(index),
        )
        for index, plane in enumerate(voxels)
    ]


def write_enhanced_dicom(path, voxels, slice_order, intercepts=None):
    """Write the slices `slice_order` of `voxels` as frames. Each frame stores its values minus its intercept."""
    intercepts = np.zeros(len(slice_order), int) if intercepts is None else intercepts
    shared_groups = create_dataset(
        PlaneOrientationSequence=[create_dataset(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])],
        PixelMeasuresSequence=[create_dataset(PixelSpacing=[1.2, 1.5], SliceThickness=4)],
    )
    per_frame_groups = [
        create_dataset(
            PlanePositionSequence=[create_dataset(ImagePositionPatient=get_slice_position(index))],
            PixelValueTransformationSequence=[create_dataset(RescaleSlope=1, RescaleIntercept=int(intercept))],
        )
        for index, intercept in zip(slice_order, intercepts, strict=True)
    ]
    return write_dicom(
        path,
        uid.EnhancedCTImageStorage,
        (voxels[list(slice_order)] - np.reshape(intercepts, (-1, 1, 1))).astype(np.uint16),
        FrameOfReferenceUID="1.2.826.2",
        SharedFunctionalGroupsSequence=[shared_groups],
        PerFrameFunctionalGroupsSequence=per_frame_groups,
    )


def write_structure_set(path, polygons_by_name, series_uid="1.2.826.1.1"):
    """Write an RTSTRUCT. Each polygon is a list of (slice, row, column) on the grid of `write_series`."""

    def create_contour(polygon):
        points = nibabel.affines.apply_affine(AFFINE, np.array(polygon, float)[:, ::-1]) * (-1, -1, 1)
        return create_dataset(ContourGeometricType="CLOSED_PLANAR", ContourData=points.round(3).ravel().tolist())

    series = [create_dataset(SeriesInstanceUID=series_uid)]
    study = [create_dataset(RTReferencedSeriesSequence=series)]
    return write_dicom(
        path,
        uid.RTStructureSetStorage,
        Modality="RTSTRUCT",
        ReferencedFrameOfReferenceSequence=[create_dataset(RTReferencedStudySequence=study)],
        StructureSetROISequence=[
            create_dataset(ROINumber=10 + index, ROIName=name) for index, name in enumerate(polygons_by_name)
        ],
        ROIContourSequence=[
            create_dataset(ReferencedROINumber=10 + index, ContourSequence=list(map(create_contour, polygons)))
            for index, polygons in reversed(list(enumerate(polygons_by_name.values())))
        ],
    )
