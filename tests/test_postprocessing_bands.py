"""Post-processors give the same labels whether a case fits in one band or needs many."""

from unittest import mock

import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import ndimage

from ttafit.postprocessing import LowConfidenceFilter, MaskSmoother, components, smoothing

SHAPES = st.tuples(st.sampled_from([1, 2, 9]), st.integers(1, 14), st.integers(1, 14))


@given(SHAPES, st.sampled_from([1, 30, 10**6]), st.floats(0.2, 0.8), st.integers(0, 99))
def test_filter_matches_whole_components_from_scipy(shape, band_voxel_count, density, seed):
    rng = np.random.default_rng(seed)
    labels, confidence = (rng.random(shape) < density).astype(np.uint8), rng.integers(128, 256, shape, np.uint8)
    assume(labels.any())
    ids = ndimage.label(labels)[0]
    totals = np.bincount(ids.ravel(), (confidence * labels).ravel())
    means = totals / np.bincount(ids.ravel()).clip(1)
    expected = labels * (means >= 0.9137 * means[totals.argmax()])[ids]
    with mock.patch.object(components, "MAX_BAND_VOXELS", band_voxel_count):
        actual = LowConfidenceFilter(min_fraction=0.9137).process_labels(*map(torch.tensor, (labels, confidence)), 2)
    assert np.array_equal(actual, expected)


@given(SHAPES, st.sampled_from([1, 60]), st.integers(0, 99))
def test_smoothing_does_not_depend_on_the_bands(shape, band_voxel_count, seed):
    labels = torch.from_numpy(np.random.default_rng(seed).choice(3, shape, p=[0.7, 0.2, 0.1]).astype(np.uint8))
    smoother = MaskSmoother(sigmas=(0.7, 1.1))
    expected = smoother.process_labels(labels, labels, 3)
    with mock.patch.multiple(smoothing, MAX_BAND_VOXELS=band_voxel_count, _BAND_DEPTH=2):
        assert torch.equal(smoother.process_labels(labels, labels, 3), expected)
