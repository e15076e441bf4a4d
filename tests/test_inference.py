from itertools import product

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import ttafit
from ttafit import Policy
from ttafit import transforms as t
from ttafit.inference import regions
from ttafit.inference.case import prepare_case
from ttafit.inference.regions import split_regions
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.inferers import create_inferer
from ttafit.models.backends.base import Batch
from ttafit.postprocessing import MaskSmoother, SmallComponentFilter
from ttafit.tasks.aggregation import ClassAggregator
from ttafit.tasks.base import ViewPrediction

NETWORK = toys.create_network()
FULL_VIEW = t.View(
    (
        t.BiasFieldCorrection(0.5, 12.0, 0.4),
        t.IntensityStandardization(1.0),
        t.HistogramEqualization(0.3),
        t.Sharpen(0.5),
        t.Flip(1, 0),
        t.Zoom(1.2),
        t.Rotate(10),
    )
)


def run_network(pixels):
    return NETWORK(torch.from_numpy(pixels.copy() / 255).float()[None, None]).detach().softmax(1)[0].numpy()


def create_mosaic(row_count=3, column_count=4):
    seeds = np.arange(row_count * column_count).reshape(row_count, column_count)
    return np.block([[toys.create_scan(seed)[0] for seed in row] for row in seeds.tolist()])


def load_counting_model(pixel_counts):
    function = toys.create_function()
    return ttafit.load_model(lambda batch: pixel_counts.append(batch.size) or function(batch), **toys.KEYS)


def test_baseline_is_one_pass_of_the_model():
    (pixels, _), pixel_counts = toys.create_scan(0), []
    np.testing.assert_array_equal(
        ttafit.predict(load_counting_model(pixel_counts), pixels), run_network(pixels).argmax(0)
    )
    assert pixel_counts == [64 * 64]


def test_d4_is_the_mean_over_eight_orientations(model):
    pixels = toys.create_scan(1)[0][:, :48]
    total = sum(
        np.rot90(run_network(np.rot90(pixels[:, ::step], turns)), -turns, (1, 2))[..., ::step]
        for turns, step in product(range(4), (1, -1))
    )
    np.testing.assert_array_equal(ttafit.predict(model, pixels, tta="d4"), total.argmax(0))


@pytest.mark.parametrize("shape", [(1, 1), (5, 3), (31, 64), (63, 61)])
@pytest.mark.parametrize("size", [None, 32])
def test_small_and_odd_sizes(shape, size):
    pixels, model = toys.create_scan(2)[0][-shape[0] :, -shape[1] :], ttafit.load_model(NETWORK, **toys.KEYS, size=size)
    np.testing.assert_array_equal(ttafit.predict(model, pixels)[1:-1, 1:-1], run_network(pixels).argmax(0)[1:-1, 1:-1])
    assert ttafit.predict(model, pixels, Policy(views=(FULL_VIEW,))).shape == shape


@pytest.mark.parametrize("view", [t.View(), FULL_VIEW], ids=["identity", "full"])
def test_regions_and_windows_leave_no_seams(model, monkeypatch, view):
    pixels, policy, windowed = create_mosaic(), Policy(views=(view,)), ttafit.load_model(model, size=48)
    expected, masks = ttafit.predict(model, pixels, policy), [ttafit.predict(windowed, pixels, policy)]
    monkeypatch.setattr(regions, "_compute_max_side", lambda *_: 70)
    for mask in (*masks, ttafit.predict(model, pixels, policy), ttafit.predict(windowed, pixels, policy)):
        assert np.count_nonzero((mask != expected)[2:-2, 2:-2]) <= 2


@given(st.tuples(*[st.integers(4, 40)] * 3), st.integers(4, 20), st.sampled_from([2, 3]))
def test_window_blending_is_a_gaussian_weighted_mean(shape, window, spatial_dims):
    window = min(window, *shape)
    inferer = create_inferer(ttafit.load_model(abs, size=[window] * spatial_dims))
    values, pattern, inputs = torch.rand(shape), torch.rand([window] * spatial_dims), []

    def add_pattern(batches):
        inputs.extend(batch.pixels for batch in batches)
        return [batch.pixels + pattern for batch in batches]

    (actual,) = inferer.infer_batches([Batch(values[:, None])], add_pattern)

    gaussian = torch.signal.windows.gaussian(window, std=window / 8, dtype=torch.float64)
    weights = gaussian[:, None] * gaussian * (gaussian[:, None, None] if spatial_dims == 3 else 1)
    total, weight_sum = torch.zeros(2, *shape[-spatial_dims:], dtype=torch.float64)
    axes = [{*range(0, length - window, window * 3 // 4), length - window} for length in shape[-spatial_dims:]]
    for start in product(*axes):
        index = tuple(slice(first, first + window) for first in start)
        total[index] += weights * pattern
        weight_sum[index] += weights
    np.testing.assert_allclose(actual[:, 0], values + total / weight_sum, atol=1e-5)
    assert sum(pixels.numel() for pixels in inputs) == pytest.approx(inferer.count_evaluations(shape) * 128**2)


def test_aggregation_ignores_voxels_outside_field_of_view():
    pixels = np.full((64, 64), 230, np.uint8)
    model, dark_center = ttafit.load_model(NETWORK, **toys.KEYS, size=64), t.View((t.Contrast(0.1), t.Zoom(2.0)))
    mask = ttafit.predict(model, pixels, Policy(views=(t.View(), dark_center, dark_center)))
    assert (mask[18:46, 18:46] == 0).all() and (mask[:14] == 2).all()
    assert (ttafit.predict(model, pixels, Policy(views=(t.View((t.Zoom(2.0),)),))) == 2).all()


@pytest.mark.parametrize("transform", [t.Flip(1, 0), t.Flip(0, 1), t.Flip(1, 1), t.Rotate(180)], ids=str)
def test_mirror_pairs_swap_only_where_left_and_right_are_reversed(transform):
    def label_by_side(batch):
        return np.broadcast_to(np.where(np.arange(batch.shape[3]) < batch.shape[3] // 2, 1, 2), batch[:, 0].shape)

    model, pixels = ttafit.load_model(label_by_side, labels=[0, 1, 2], mirror_pairs=[[1, 2]]), toys.create_scan(0)[0]
    actual = ttafit.predict(model, pixels, Policy(views=(t.View((transform,)),)))
    np.testing.assert_array_equal(actual, ttafit.predict(model, pixels))


@given(st.integers(1, 9), st.integers(0, 99), st.sampled_from([0.2, 0.5, 0.7]))
def test_aggregation_modes_match_their_definitions(view_count, seed, threshold):
    probabilities = np.random.default_rng(seed).random((view_count, 200))
    votes = (probabilities > threshold).sum(0)
    expected = {
        "vote50": 2 * votes >= view_count,
        "vote75": 4 * votes >= 3 * view_count,
        "vote100": votes == view_count,
        "maximum": votes >= 1,
        "average": probabilities.mean(0) > threshold,
    }
    for mode, mask in expected.items():
        aggregator = ClassAggregator(mode, threshold / (1 - threshold))
        for row in torch.tensor(probabilities).float():
            aggregator.add_prediction(ViewPrediction(torch.stack([1 - row, row])[None, :, None]))
        np.testing.assert_array_equal(aggregator.decode_labels()[0, 0], mask, mode)


def test_foreground_classes_pool_their_votes():
    aggregator = ClassAggregator("vote75", 1.0)
    for index in (0, 1, 2, 2):
        aggregator.add_prediction(ViewPrediction(torch.eye(3)[index].reshape(1, 3, 1, 1)))
    assert aggregator.decode_labels().item() == 2


def test_random_views_depend_only_on_seed_and_case(model):
    first, second, options = (
        toys.create_scan(0)[0],
        toys.create_scan(1)[0],
        {"tta": "random", "views": 4, "merge": "maximum"},
    )
    _, mask = ttafit.predict(model, [second, first], **options)
    np.testing.assert_array_equal(mask, ttafit.predict(model, first, **options))
    assert (mask != ttafit.predict(model, first, **options, seed=1)).any()


def test_random_views_never_flip_a_volume():
    slopes = []

    def record_slopes(batch):
        slopes.append((np.diff(batch[0, 0], axis=0).mean(), np.diff(batch[0, 0], axis=1).mean()))
        return batch

    model = ttafit.load_model(record_slopes, size=32, batch=2, output="probabilities", labels=[0, 1])
    ttafit.predict(model, np.stack([np.add.outer(np.arange(32), np.arange(32)) / 64] * 2), tta="random")
    assert len(slopes) == 16 and np.min(slopes) > -1e-3


def test_most_confident_view_has_the_largest_weight(model):
    pixels, label = toys.create_scan(3)
    views = (t.View((t.ContrastStretch(0.1), t.Brightness(0.05))),) * 3 + (t.View(),)
    uniform, weighted = (
        ttafit.evaluate(ttafit.predict(model, pixels, Policy(views=views, temperature=temperature)), label).mean["dice"]
        for temperature in (None, 0.025)
    )
    assert uniform < 0.6 and weighted > 0.85


def test_large_case_costs_at_most_four_passes():
    pixels, pixel_counts = create_mosaic(12, 12), []
    views = (t.View(), *(t.View((t.Zoom(factor),)) for factor in (1.3, 1.35, 1.4)))
    ttafit.predict(load_counting_model(pixel_counts), pixels, Policy(views=views, temperature=0.025))
    assert 1 < sum(pixel_counts) / pixels.size <= 4


def test_small_component_is_kept_only_if_it_is_the_largest_of_a_class():
    labels = torch.zeros(1, 20, 40, dtype=torch.uint8)
    labels[0, :10, :10], labels[0, :9, 20:29], labels[0, 15, 5], labels[0, 15, 30] = 1, 1, 1, 2
    expected = labels.clone()
    expected[0, 15, 5] = 0
    actual = SmallComponentFilter(min_fraction=0.3).process_labels(labels, torch.full_like(labels, 255), 3)
    np.testing.assert_array_equal(actual, expected)


def test_smoothing_fills_a_missed_slice():
    labels = torch.zeros(9, 30, 30, dtype=torch.uint8)
    labels[[2, 3, 5, 6], 8:22, 8:22] = 1
    smoothed = MaskSmoother(sigmas=(1.0, 1.0)).process_labels(labels, labels, 2)
    assert smoothed[4, 10:20, 10:20].all() and not smoothed[0].any()


def test_listed_postprocessor_is_applied_and_an_unknown_one_is_rejected(model):
    voxels, record = toys.create_volume(0)[0], MaskSmoother(sigmas=(2.0, 2.0)).to_record()
    actual = ttafit.predict(model, voxels, Policy(postprocessors=[record]))
    np.testing.assert_array_equal(actual, ttafit.predict(model, voxels, Policy(smoothing=(2, 2))))
    assert (actual != ttafit.predict(model, voxels)).any()
    with pytest.raises(ttafit.InputError, match=r"unknown post-processor 'os\.system'"):
        ttafit.predict(model, voxels, Policy(postprocessors=[{"postprocessor": "os.system"}]))


@pytest.mark.parametrize("size", [None, (4, 32, 32)])
def test_3d_model_matches_a_direct_call(size):
    voxels, network = toys.create_volume(0, slices=12)[0], toys.create_network(3)
    expected = network(torch.from_numpy(voxels / 255).float()[None, None]).argmax(1)[0].numpy()
    actual = ttafit.predict(ttafit.load_model(network, **toys.KEYS, size=size), voxels)
    assert (actual != expected).mean() <= (0.003 if size else 0)


@pytest.mark.parametrize(
    ("transform", "input_shape"),
    [(t.TargetSpacing(1, 1, 2), (21, 21, 41)), (t.FlipSlices(1), (11, 21, 21)), (t.Rotate3d(pitch=90), (6, 41, 21))],
    ids=str,
)
def test_3d_views_are_in_millimetres(transform, input_shape):
    shapes, keys = [], {"dimensions": 3, "output": "probabilities", "labels": [0, 1], "multiple_of": 1}
    model = ttafit.load_model(lambda batch: shapes.append(batch.shape[2:]) or batch, **keys)
    voxels = np.zeros((11, 21, 21), np.float32)
    voxels[3:7, 7:14, 8:12] = 1
    mask = ttafit.predict(
        model, ttafit.Image.from_array(voxels, spacing=(4, 1, 2)), Policy(views=(t.View((transform,)),))
    )
    assert shapes == [input_shape] and ttafit.evaluate(mask, voxels).mean["dice"] > (
        0.85 if transform.tag == "rotate_3d" else 0.9999
    )


def test_uncertainty_is_high_where_views_disagree(model):
    pixels, label = toys.create_scan(0)
    agreeing = ttafit.predict_case(model, pixels, Policy(views=(t.View(),) * 2))
    split = ttafit.predict_case(model, pixels, Policy(views=(t.View(), t.View((t.Contrast(0.1),)))))
    uncertainty = split.uncertainty.mask_array()
    assert agreeing.uncertainty.mask_array().max() == 0
    assert np.median(uncertainty[label == 2]) > 245 and np.median(uncertainty[label == 0]) < 5
    assert split.quality < 0.8 < agreeing.quality


def test_model_with_100_classes():
    values = (np.arange(3 * 40 * 40).reshape(3, 40, 40) // 48).astype(np.uint8)
    model = ttafit.load_model(lambda batch: np.rint(batch * 255).astype(int), labels=[7 * n for n in range(100)])
    np.testing.assert_array_equal(ttafit.predict(model, values, tta="flips"), 7 * values.astype(int))


def test_model_is_immutable_and_overrides_take_effect():
    model = ttafit.load_model(lambda batch: {"ink": 1 - batch, "paper": batch})
    image, card = np.float32([[0.1, 0.9]]), model.card
    assert ttafit.predict(model, image).tolist() == [[1, 0]] and model.card == card and card.labels is None
    assert ttafit.predict(ttafit.load_model(model, output_name="paper"), image).tolist() == [[0, 1]]
    with pytest.raises(AttributeError):
        model.name = "other"


@pytest.mark.parametrize(
    ("spatial_dims", "keys"),
    [(2, {}), (2, {"size": 32}), (3, {"size": (8, 32, 32)}), (2, {"size": 48, "other_sizes": "resize"})],
    ids=str,
)
@pytest.mark.parametrize("tta", ["flips", "d4"])
def test_deferred_views_skip_work_and_keep_the_mask(spatial_dims, keys, tta):
    voxels = np.pad(toys.create_volume(0)[0] * (toys.create_volume(0)[1] > 0), ((12, 0), (0, 40), (0, 0)))
    function, masks, pixel_counts = toys.wrap_as_function(toys.create_network(spatial_dims)), [], []
    for exact in (True, False):
        sizes = []
        model = ttafit.load_model(
            lambda batch, sizes=sizes: sizes.append(batch.size) or function(batch), **toys.KEYS | keys, exact=exact
        )
        masks.append(ttafit.predict(model, voxels, tta=tta))
        pixel_counts.append(sum(sizes))
    assert masks[0].any() and np.array_equal(*masks) and pixel_counts[1] < 0.8 * pixel_counts[0]


@pytest.mark.parametrize(("column", "expected_count"), [(20, 2), (49, 2), (56, 4)])
def test_deferred_views_skip_windows_of_negligible_weight(column, expected_count):
    """The two windows overlap in columns 48 to 63. The last call holds those of the two deferred views."""
    image, counts = np.zeros((64, 112), np.uint8), []
    image[30, column] = 255
    keys = {"channels": 1, "size": (64, 64), "output": "logits", "labels": [0, 1], "normalize": "dtype"}
    model = ttafit.load_model(lambda batch: counts.append(len(batch)) or 40 * batch - 20, **keys)
    ttafit.predict(model, image)
    counts.clear()
    mask = ttafit.predict(model, image, tta="flips")
    assert np.array_equal(mask, image > 0) and counts[-1] == expected_count


@pytest.mark.parametrize("window", [96, 128, 160])
def test_large_volume_is_split_into_bounded_regions_without_extra_windows(window):
    keys = {"channels": 1, "size": (window,) * 3, "output": "logits", "labels": [0, 1], "normalize": "dtype"}
    predictor = ViewPredictor(ttafit.load_model(lambda batch: batch, **keys))
    case = prepare_case(ttafit.Image.from_array(np.broadcast_to(np.uint8(1), (300, 512, 512))), predictor.model)
    regions = split_regions(case, [], predictor.inferer, 2)
    assert max(region.voxel_count for region in regions) < 1.2 * 2**23
    cost = predictor.count_evaluations(ViewRequest(case, region, t.View()) for region in regions)
    assert cost == predictor.count_evaluations([ViewRequest(case, case.box, t.View())])
