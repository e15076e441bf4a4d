"""Selection of card keys on the labelled case, with models whose required input is known."""

import tomllib

import nibabel
import numpy as np
import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.stats import pearsonr

import ttafit
from ttafit.fitting.class_mapping import complete_labels, compute_correlations, infer_class_indices
from ttafit.fitting.input_configuration import configure_input
from ttafit.inference.dataset import read_dataset
from ttafit.inference.probing import probe_model

PIXELS, LABEL = toys.create_scan(0)
IMAGENET_MEAN, IMAGENET_STD = np.reshape([0.485, 0.456, 0.406], (3, 1, 1)), np.reshape([0.229, 0.224, 0.225], (3, 1, 1))


def create_model(convert_input, **keys):
    """Return the toy model behind `convert_input`, which undoes the preprocessing that the model then requires."""
    function = toys.create_function()
    return ttafit.load_model(lambda batch: function(np.array(convert_input(batch), np.float32)), **keys)


def select_configuration(model, images, labels, unlabeled=None):
    dataset = read_dataset(model, images, labels, unlabeled)
    return configure_input(probe_model(model, dataset.first_image)[0].model, model.user_keys, dataset, None, 1000)


def compute_agreement(model, keys, image, label):
    return np.mean(ttafit.predict(ttafit.load_model(model, **keys), image) == label)


@pytest.mark.parametrize(
    "convert_input",
    [
        lambda batch: batch / 255,
        lambda batch: (batch + 1) / 2,
        lambda batch: (batch * PIXELS.std() + PIXELS.mean()) / 255,
    ],
)
def test_normalization_is_selected(convert_input):
    model = create_model(convert_input)
    assert compute_agreement(model, select_configuration(model, PIXELS, LABEL).keys, PIXELS, LABEL) > 0.96


def test_channel_order_and_imagenet_statistics_are_selected():
    model = create_model(lambda batch: (batch * IMAGENET_STD + IMAGENET_MEAN)[:, :1], channels=3)
    image = np.stack([toys.create_scan(1)[0], PIXELS // 2, PIXELS], -1)
    keys = select_configuration(model, image, LABEL).keys
    assert keys["channel_order"] == "bgr" and compute_agreement(model, keys, image, LABEL) > 0.96


def test_defaults_are_kept_where_they_work():
    keys = select_configuration(create_model(lambda batch: batch), PIXELS, LABEL).keys
    assert keys == {"normalize": "dtype", "labels": (0, 1, 2)}


def test_atypical_labeled_case_does_not_change_normalization():
    model, dark_pixels = create_model(lambda batch: batch), PIXELS // 2
    assert select_configuration(model, dark_pixels, LABEL, [toys.create_scan(1)[0] // 2]).keys["normalize"] != "dtype"
    assert select_configuration(model, dark_pixels, LABEL, [toys.create_scan(1)[0]]).keys["normalize"] == "dtype"


def test_scale_is_selected_and_stored_as_spacing():
    """The model finds only objects that an opening of 9 pixels removes."""

    def find_small_objects(batch):
        return 20 * (batch - ndimage.grey_opening(batch, (1, 1, 9, 9)) - 0.5)

    label = np.zeros((3, 96, 96), np.uint8)
    label[:, 12:36, 12:36] = label[:, 60:84, 48:72] = 1
    model = ttafit.load_model(find_small_objects, output="logits", multiple_of=1)
    assert select_configuration(model, 255 * label[0], label[0]).keys["scale"] == (0.25, 0.25)
    volume = ttafit.Image.from_array(255 * label, spacing=(3, 0.5, 0.5))
    keys = select_configuration(model, volume, label).keys
    assert keys["spacing"] == (2, 2) and compute_agreement(model, keys, volume, label) > 0.99


@pytest.mark.parametrize("values", [(0, 2, 1), (0, 200, 100), (255, 10, 0)])
def test_label_values_are_assigned_to_classes(values):
    keys = select_configuration(create_model(lambda batch: batch), PIXELS, np.array(values, np.uint8)[LABEL]).keys
    assert keys["labels"] == values


def test_intensity_shift_is_not_mistaken_for_other_label_values():
    model = create_model(lambda batch: batch, normalize="dtype")
    assert select_configuration(model, *toys.create_scan(0, dark=True)).keys["labels"] == (0, 1, 2)


def find_object_below_marker(batch):
    """Label the gray pixels that have a white pixel above and a black one to the left. Elsewhere it is uncertain."""
    is_gray = np.abs(batch - 0.6) < 0.1
    has_markers = np.maximum.accumulate(batch > 0.9, 2) & np.maximum.accumulate(batch < 0.1, 3)
    is_ambiguous = np.maximum.accumulate((batch > 0.9)[:, :, ::-1], 2)[:, :, ::-1] & (
        np.arange(batch.shape[3]) % 4 == 0
    )
    return np.where(is_gray & has_markers, 9.0, np.where(is_gray & is_ambiguous, 0.5, -9.0))


def save_marked_volume(directory, name, axes="LPS", is_flipped=False):
    voxels, label = np.full((6, 32, 32), 0.3, np.float32), np.zeros((6, 32, 32), np.uint8)
    voxels[:, 4:7, 8:24], voxels[:, 8:24, 4:7], voxels[:, 10:20, 10:22], label[:, 10:20, 10:22] = 1, 0, 0.6, 1
    transform = nibabel.orientations.ornt_transform(*map(nibabel.orientations.axcodes2ornt, ("LPS", axes)))
    paths = [directory / kind / f"{name}.nii" for kind in ("images", "labels")]
    for path, values in zip(paths, (voxels, label), strict=True):
        path.parent.mkdir(exist_ok=True)
        volume = nibabel.Nifti1Image((values[:, ::-1] if is_flipped else values).T, np.diag([-1.0, -1, 4, 1]))
        nibabel.save(volume.as_reoriented(transform), path)
    return paths


@pytest.mark.parametrize("axes", ["LPS", "RAS", "SAL", "PIR"])
def test_axes_are_independent_of_storage_order(tmp_path, axes):
    model = ttafit.load_model(find_object_below_marker, output="logits")
    assert select_configuration(model, *save_marked_volume(tmp_path, "case", axes)).keys["axes"][1:] == "PL"


def test_labeled_case_flipped_against_cohort_does_not_flip_it(tmp_path):
    model, paths = (
        ttafit.load_model(find_object_below_marker, output="logits"),
        save_marked_volume(tmp_path, "a", "LPS", True),
    )
    assert select_configuration(model, *paths).keys["axes"] == "SAL"
    assert select_configuration(model, *paths, save_marked_volume(tmp_path, "b")[0]).keys["axes"] == "SPL"


@pytest.mark.parametrize(
    ("keys", "expected_note"),
    [
        ({"normalize": "none", "labels": [0, 1, 2]}, '`normalize = "none"` scores far below `normalize = "dtype"`'),
        ({"normalize": "dtype", "labels": [0, 2, 1]}, "`labels = [0, 2, 1]` scores far below `labels = [0, 1, 2]`"),
    ],
)
def test_user_keys_are_kept_and_questioned(keys, expected_note):
    configuration = select_configuration(create_model(lambda batch: batch, **keys), PIXELS, LABEL)
    assert configuration.keys.keys().isdisjoint(keys) and any(expected_note in note for note in configuration.notes)


def test_policy_stores_and_prints_selected_keys():
    model, values = create_model(lambda batch: (batch + 1) / 2), np.array([0, 200, 100], np.uint8)
    policy = ttafit.fit(model, PIXELS, values[LABEL], budget=150)
    printed_keys = tomllib.loads("\n".join(line for line in str(policy).splitlines() if "# selected" in line))
    assert printed_keys == policy.model.keys and printed_keys["labels"] == [0, 200, 100]
    assert policy.fit.evaluations <= 150
    assert ttafit.fit(model, PIXELS, values[LABEL], budget=60, resume_from=policy).model == policy.model
    pixels, label = toys.create_scan(1)
    assert np.mean(ttafit.predict(model, pixels, policy) == values[label]) > 0.95


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3)), min_size=8, max_size=40))
def test_correlations_match_scipy(pairs):
    values, classes = np.array([*pairs, (0, 1), (1, 0)]).T
    confusion = np.histogram2d(values, classes, (range(4), range(5)))[0]
    assert compute_correlations(confusion)[1, 1] == pytest.approx(
        pearsonr(1.0 * (values == 1), 1.0 * (classes == 1))[0]
    )


@given(st.lists(st.integers(0, 8), min_size=2, max_size=4, unique=True), st.integers(4, 6))
def test_completed_labels_are_unique_and_keep_assignment(values, class_count):
    class_indices = infer_class_indices(values, class_count)
    labels = complete_labels(values, class_indices, class_count)
    assert len(set(labels)) == class_count and [labels[index] for index in class_indices] == values
