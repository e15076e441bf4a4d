"""The boundary refiner and the shape corrector, which only stored policies contain."""

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import ttafit
from ttafit import InputError, Policy
from ttafit import transforms as t
from ttafit.inference import regions
from ttafit.postprocessing import BoundaryRefiner, ShapeCorrector, shape_corrector


def refine_probabilities(probabilities, image):
    return BoundaryRefiner(weights=toys.create_refiner()).process_probabilities(
        probabilities, 1.0, image=image, sample=image
    )


def correct_shape(mask, weights):
    labels = torch.from_numpy(mask)
    return ShapeCorrector(weights=weights).process_labels(labels, labels, len(weights.output) + 1).numpy()


@pytest.mark.parametrize("view", [t.View(), t.View((t.Zoom(1.6), t.Rotate90(1)))], ids=["identity", "enlarged"])
def test_refiner_is_independent_of_the_region_size(model, monkeypatch, view):
    image = np.block([[toys.create_scan(row + 3 * column, dark=True)[0] for column in range(3)] for row in range(3)])[
        5:, 3:
    ]
    policy = Policy(views=(view,), refiner=toys.create_refiner())
    expected = ttafit.predict(model, image, policy)
    assert (expected != ttafit.predict(model, image, Policy(views=(view,)))).sum() > 100
    monkeypatch.setattr(regions, "_compute_max_side", lambda *_: 64)
    assert (ttafit.predict(model, image, policy) != expected).sum() <= 2


@given(st.integers(1, 3), st.integers(1, 20), st.integers(1, 20), st.integers(0, 99))
def test_refiner_treats_slices_separately_and_keeps_confident_voxels(slice_count, height, width, seed):
    generator = torch.Generator().manual_seed(seed)
    probabilities = (4 * torch.randn(slice_count, 3, height, width, generator=generator)).softmax(1)
    image = torch.rand(slice_count, 1, height, width, generator=generator)
    batched = refine_probabilities(probabilities, image)
    separate = torch.cat(list(map(refine_probabilities, probabilities.split(1), image.split(1))))
    is_uncertain = (probabilities.amax(1, keepdim=True) < 0.96).expand_as(probabilities)
    assert torch.allclose(batched[is_uncertain], separate[is_uncertain], rtol=0.02)
    assert (batched.argmax(1) == probabilities.argmax(1))[probabilities.amax(1) > 0.999].all()


@given(st.tuples(*[st.integers(0, 9)] * 3), st.integers(0, 99))
def test_shape_corrector_is_independent_of_position_and_chunk_size(offsets, seed):
    mask = np.pad(toys.create_volume(seed, slices=14)[1][:, ::3, ::3] > 0, 12).astype(np.uint8)
    weights, padding = toys.create_shape_corrector_weights(1), [(offset, 0) for offset in offsets]
    expected = correct_shape(mask, weights)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shape_corrector, "_MAX_CHUNK_VALUES", 4000)
        shifted = correct_shape(np.pad(mask, padding), weights)
    assert (expected != mask).sum() > 50 and (shifted != np.pad(expected, padding)).sum() <= 3


def test_shape_corrector_keeps_empty_volumes_and_2d_images():
    for mask in (np.zeros((5, 8, 8), np.uint8), toys.create_scan(0)[1][None]):
        assert (correct_shape(mask, toys.create_shape_corrector_weights()) == mask).all()


def test_weights_for_another_class_count_or_of_the_wrong_shape_are_rejected(model):
    for policy in (Policy(refiner=toys.create_refiner(1)), Policy(shaper=toys.create_shape_corrector_weights(1))):
        with pytest.raises(InputError, match="is for 2 classes"):
            ttafit.predict(model, toys.create_scan(0)[0], policy)
    with pytest.raises(InputError, match="need 14 numbers"):
        Policy().replace(refiner={"hidden": [[0.0]], "output": [[0.0]]})
