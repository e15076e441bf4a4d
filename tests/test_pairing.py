"""Labels are paired with images by name, and only where the match is unique."""

from pathlib import Path, PurePath

import pytest
from file_factories import GRAY, RGB, write_raster
from hypothesis import given
from hypothesis import strategies as st

from ttafit import InputError
from ttafit.io.pairing import match_labels
from ttafit.io.sources import ImageSource, collect_sources

AFFIXES = st.lists(st.sampled_from(["img", "Mask", "gt", "manual1", "1stHO", "t2w", "é"]), max_size=2, unique=True)


def pair_names(image_names, label_names):
    images, labels = (
        [ImageSource(PurePath(name), (Path(directory, name),)) for name in names]
        for directory, names in (("images", image_names), ("labels", label_names))
    )
    return {image.name.as_posix(): label.name.as_posix() for image, label in match_labels(images, labels)}


@pytest.mark.parametrize(
    ("image_pattern", "label_pattern"),
    [
        ("{}_training.tif", "{}_manual1.gif"),
        ("Image_{}L.jpg", "Image_{}L_1stHO.png"),
        ("ISIC_00000{}.jpg", "ISIC_00000{}_segmentation.png"),
        ("volume-{}.nii", "segmentation-{}.nii"),
        ("img00{}.nii.gz", "label00{}.nii.gz"),
        ("im00{}.ppm", "im00{}.ah.ppm"),
        ("case_{}_0000.Nii.gz", "case_{}.nii.gz"),
        ("case_{}_0000.nii.gz", "CASE_{}.seg.nrrd"),
        ("cells {}.ome.tif", "cells {}.tif"),
        ("a b.é{}.PNG", "a b.e\u0301{}.png"),
        ("sub-{0}/anat/sub-{0}_T2w.nii.gz", "sub-{0}/anat/sub-{0}_label-SC_seg.nii.gz"),
        ("patient{}/imaging.nii.gz", "patient{}/segmentation.nii.gz"),
        ("box{0}/page{0}.png", "page{0}_gt.png"),
        ("city_{}_000019_leftImg8bit.png", "city_{}_000019_gtFine_labelIds.png"),
    ],
)
@pytest.mark.parametrize("labelled_numbers", [[21], [21, 22], [11, 12, 21, 22]])
def test_names_of_public_data_sets_are_paired(image_pattern, label_pattern, labelled_numbers):
    expected = {image_pattern.format(number): label_pattern.format(number) for number in labelled_numbers}
    assert pair_names(map(image_pattern.format, (11, 12, 21, 22)), expected.values()) == expected


@given(st.tuples(*[AFFIXES] * 4), st.sampled_from("_-. "), st.sets(st.integers(0, 120), min_size=2), st.data())
def test_any_constant_affixes_pair_exactly_the_common_cases(affixes, separator, image_numbers, data):
    label_numbers = data.draw(
        st.sets(st.sampled_from(sorted(image_numbers)), min_size=1) | st.sets(st.integers(0, 120), min_size=1)
    )

    def format_name(number, prefix, suffix):
        return separator.join([*prefix, f"{number:03}", *suffix]) + ".png"

    images = {number: format_name(number, *affixes[:2]) for number in image_numbers}
    labels = {number: format_name(number, *affixes[2:]) for number in label_numbers}
    expected = {images[number]: labels[number] for number in image_numbers & label_numbers}
    assert pair_names(images.values(), data.draw(st.permutations(list(labels.values())))) == expected


def test_endings_may_differ_within_a_directory():
    expected = {
        "a.png": "a.png",
        "b.png": "B_mask.png",
        "c_0000.png": "c_gt.tif",
        "d_pred.png": "d.png",
        "d_2.png": "d_2_seg.png",
    }
    assert pair_names([*expected, "e.png"], expected.values()) == expected


def test_affixes_may_differ_between_directories():
    expected = {
        f"{split}/{number}_{split}.tif": f"{split}/{number}_{annotation}.gif"
        for split, annotation, numbers in (("test", "manual1", (1, 2)), ("training", "manual2", (21, 22)))
        for number in numbers
    }
    assert pair_names(expected, expected.values()) == expected


@pytest.mark.parametrize(
    ("image_names", "label_names", "expected_count"),
    [
        (["case_1.png", "case_2.png"], ["case_3.png"], 0),
        (["case_1.png", "case_2.png"], ["case_12.png", "case_1_2_gt.png"], 0),
        (["p1_a.png", "p1_b.png"], ["p2_a_gt.png", "p2_b_gt.png"], 0),
        (["x.png", "left.png"], ["x.png", "right.png"], 1),
        (["p1/scan.nii", "p2/scan.nii"], ["p1/scan.nii", "p3/scan.nii"], 1),
        (["page_0000.png", "page_0002.png"], ["page_0001.png"], 0),
    ],
)
def test_different_cases_are_not_paired(image_names, label_names, expected_count):
    assert len(pair_names(image_names, label_names)) == expected_count


@pytest.mark.parametrize("label_names", [("a.png", "a.tif"), ("a_1stHO.png", "a_2ndHO.png")])
def test_two_labels_of_one_image_are_named(label_names):
    with pytest.raises(InputError, match=rf"a\.jpg matches labels/{label_names[0]} and labels/{label_names[1]}"):
        pair_names(["a.jpg", "b.jpg"], label_names)


@pytest.mark.parametrize(
    ("pixels", "channel_count", "expected_names"),
    [
        (GRAY, 1, ["page_0000", "page_0001", "page_0002"]),
        (RGB, 3, ["page_0000", "page_0001", "page_0002"]),
        (GRAY, 3, ["page"]),
    ],
)
def test_numbered_files_are_channels_only_if_the_model_needs_them(tmp_path, pixels, channel_count, expected_names):
    for number in range(3):
        write_raster(tmp_path / f"page_{number:04}.png", pixels)
    assert [source.case_name for source in collect_sources(tmp_path, channels=channel_count)] == expected_names


def test_label_among_the_images_is_not_paired_with_itself(tmp_path):
    for name in ("a.png", "a_gt.png", "b.png"):
        write_raster(tmp_path / name, GRAY)
    ((image, label),) = match_labels(collect_sources(tmp_path), collect_sources(tmp_path / "a_gt.png"))
    assert (image.case_name, label.case_name) == ("a", "a_gt")
