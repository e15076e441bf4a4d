from dataclasses import replace

import numpy as np
import pytest
import torch
import toys

import ttafit
from ttafit import transforms as t
from ttafit.core.grid import BoundingBox
from ttafit.fitting.evaluation_set import sample_regions
from ttafit.fitting.search.candidates import CandidateBatch, Trial
from ttafit.fitting.search.patch_sampler import Patch
from ttafit.fitting.search.search_space import SearchSpace
from ttafit.inference.case import Case, prepare_case
from ttafit.inference.view_predictor import ViewPredictor


def create_space_and_patch(has_fixed_field_of_view=False, **keys):
    """Return a search space, three vectors that zoom, and a patch far from the centre of a large image."""
    model = ttafit.load_model(toys.create_network(), **toys.KEYS | keys)
    case = prepare_case(ttafit.Image.from_array(np.tile(toys.create_scan(0)[0], (12, 12))), model)
    space = SearchSpace(ViewPredictor(model), case, has_fixed_field_of_view, bias_count=0)
    vectors = np.stack([space.create_vector(zoom=zoom, gamma=0.5) for zoom in (-1.5, 0, 1.5)])
    return space, vectors, Patch(case, BoundingBox((0, 64, 64), (1, 64, 64)), torch.empty(0))


def predict_batch(batch, patch):
    predictions = batch.space.predictor.predict_views(batch.create_requests(patch))
    return torch.cat([prediction.masked_probabilities for prediction in predictions])


def test_batched_candidates_match_separate_ones_in_cost_and_prediction():
    space, vectors, patch = create_space_and_patch()
    batched, separate = CandidateBatch(space, vectors), [CandidateBatch(space, vector[None]) for vector in vectors]
    assert len(batched.create_requests(patch)) == 1
    assert Trial(batched, patch).cost <= 1.1 * len(vectors) * max(Trial(batch, patch).cost for batch in separate)
    expected = torch.cat([predict_batch(batch, patch) for batch in separate]).argmax(1)
    assert expected.any() and (predict_batch(batched, patch).argmax(1) != expected).float().mean() < 0.01


@pytest.mark.parametrize("is_one_vector", [True, False])
def test_batched_flips_match_separate_ones(is_one_vector):
    space, vectors, patch = create_space_and_patch(mirror_pairs=[(1, 2)])
    vectors, flips = vectors[[1, 1, 1]] if is_one_vector else vectors, [t.Flip(), t.Flip(1, 0), t.Flip(1, 1)]
    for actual, vector, flip in zip(
        predict_batch(CandidateBatch(space, vectors, flips), patch), vectors, flips, strict=True
    ):
        expected = predict_batch(CandidateBatch(replace(space, fixed_transforms=(flip,)), vector[None]), patch)
        assert (actual - expected[0]).abs().mean() < (1e-4 if is_one_vector else 0.01)


def test_every_flip_covers_an_off_centre_patch():
    space, _, patch = create_space_and_patch(has_fixed_field_of_view=True, size=96)
    flips = [t.Flip(), t.Flip(1, 0), t.Flip(0, 1), t.Flip(1, 1)]
    probabilities = predict_batch(CandidateBatch(space, np.stack([space.create_vector()] * 4), flips), patch)
    assert len(probabilities) == 4 and probabilities.sum(1).min() > 0.99


def test_subsampled_prediction_is_every_other_pixel():
    space, vectors, patch = create_space_and_patch()
    batch = CandidateBatch(space, vectors)
    actual = predict_batch(batch, replace(patch, subsampling_offset=(1, 0)))
    torch.testing.assert_close(actual, predict_batch(batch, patch)[..., 1::2, ::2], atol=1e-4, rtol=0)


def test_single_regions_of_successive_cases_cover_the_plane():
    case, is_covered = Case.from_tensor(torch.zeros(1, 1, 100, 100)), np.zeros((1, 100, 100), bool)
    for case_index in range(12):
        (region,) = sample_regions(case, (1, 50, 50), 1, case_index)
        is_covered[region.slices] = True
    assert is_covered.mean() > 0.75  # One position covers 0.25.
