"""OSATTA, OptTTA and SaGTTA."""

import math

import numpy as np
import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import ttafit
from ttafit import InputError, ModelError
from ttafit.core.grid import Grid
from ttafit.fitting.published import exploration, losses
from ttafit.fitting.published.batch_norm import compute_batch_norm_loss, record_moments
from ttafit.fitting.published.batches import BatchSampler, resample_separable
from ttafit.fitting.published.operations import (
    OPERATIONS,
    create_view,
    enumerate_sub_policies,
    pack_parameters,
    sample_noise,
)
from ttafit.fitting.published.optimizer import SubPolicyOptimizer
from ttafit.fitting.published.schedule import GradientMethodOptions, create_published_schedule, limit_schedule
from ttafit.inference.case import prepare_case
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.backends.torch import TorchBackend
from ttafit.policy.schema import SubPolicy
from ttafit.transforms.affine import create_affine, create_translation, invert_affine
from ttafit.transforms.resampling import resample

_RNG = np.random.default_rng(0)
PROBABILITIES = torch.from_numpy(_RNG.dirichlet([1, 1, 1], (2, 8, 8))).movedim(-1, 1)
ONE_HOT = torch.eye(3)[_RNG.integers(3, size=(2, 8, 8))].movedim(-1, 1).double()
DARK_IMAGE, LABEL = toys.create_scan(0, dark=True)
QUICK_OPTIONS = {"operations": 8, "steps": 4, "batch": 2, "samples": 2, "learning_rate": 0.05}
METHODS = ["osatta", "opttta", "sagtta"]
ALL_OPERATIONS = SubPolicy(
    parameters=dict.fromkeys(OPERATIONS, ())
    | {
        "gamma": (-0.1, 0.2),
        "blur": (0.8,),
        "contrast": (0.1, 0.05),
        "brightness": (0.03, 0.02),
        "resize_crop": (0.13, -0.21),
    }
)


def create_optimizer(model, method, pixels=DARK_IMAGE, label=LABEL, batch_size=2, learning_rate=0.02):
    case = prepare_case(ttafit.Image.from_array(pixels), model)
    sampler = BatchSampler(model, [case], [label.reshape(case.shape).astype(np.int8)] if method == "osatta" else [])
    return SubPolicyOptimizer(ViewPredictor(model), method, sampler, 0, batch_size, learning_rate)


@pytest.fixture
def evaluations(monkeypatch):
    """The cost of each batch that a PyTorch model receives."""
    costs, run_batches = [], TorchBackend.run_batches

    def record_batches(backend, batches):
        costs.extend(batch.pixels[:, 0].numel() / 128**2 for batch in batches)
        return run_batches(backend, batches)

    monkeypatch.setattr(TorchBackend, "run_batches", record_batches)
    return costs


def test_dice_loss_matches_monai():
    # From MONAI 1.6.2: DiceLoss(smooth_nr=1e-6, smooth_dr=1e-6) with and without `batch`, summed over the classes.
    assert losses.compute_dice_loss(PROBABILITIES, ONE_HOT).tolist() == pytest.approx([1.98757711])
    assert losses.compute_dice_loss(PROBABILITIES, ONE_HOT, 2).tolist() == pytest.approx([1.95581354, 2.01950581])


def test_entropy_class_marginal_and_nuclear_norm_match_scipy_and_numpy():
    values = PROBABILITIES.numpy()
    entropy, marginal = stats.entropy(values, axis=1).mean((1, 2)), -stats.entropy(values.mean((2, 3)), axis=1)
    np.testing.assert_allclose(losses.compute_entropy(PROBABILITIES), entropy, atol=1e-4)
    np.testing.assert_allclose(losses.compute_class_marginal(PROBABILITIES), marginal, atol=1e-4)
    pooled = values.reshape(2, 3, 2, 4, 2, 4).max((3, 5)).reshape(2, 3, 4)
    expected = np.linalg.norm(pooled, "nuc", (1, 2)) * 256 / 8
    np.testing.assert_allclose(losses.compute_nuclear_norm(PROBABILITIES), expected)


def test_nuclear_norm_has_finite_gradient_for_absent_classes():
    probabilities = torch.eye(3)[0].reshape(1, 3, 1, 1).repeat(1, 1, 8, 8).requires_grad_()
    assert torch.autograd.grad(losses.compute_nuclear_norm(probabilities), probabilities)[0].isfinite().all()


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_batch_norm_loss_and_gradient_match_the_definition(batch_size):
    layer = torch.nn.BatchNorm2d(3).eval()
    layer.running_mean, layer.running_var = torch.tensor([0.1, -2, 1]), torch.tensor([0.5, 1, 3])
    features = (2 * torch.randn(4, 3, 5, 6, generator=torch.Generator().manual_seed(0)) + 1).requires_grad_()
    with record_moments(layer, 4) as moments:
        layer(features)
    actual = compute_batch_norm_loss([moments], 4, batch_size)

    variance, mean = torch.var_mean(features.unflatten(0, (-1, batch_size)), (1, 3, 4))
    expected = ((mean - layer.running_mean) ** 2 + (variance - layer.running_var) ** 2).mean(1)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), features) for loss in (actual, expected)))


def test_saliency_term_is_the_cosine_of_integrated_gradients():
    # The class sums are z1² + z2² and z2 + z3, so their integrated gradients are exactly (1, 4, 0) and (0, 2, 3).
    def run_network(z):
        return torch.cat([z * 0, z**2 * torch.tensor([0, 1.0, 1, 0]), z * torch.tensor([0, 0, 1.0, 1])], 1)

    similarity = losses.compute_saliency_similarity(torch.tensor([0.0, 1, 2, 3]).reshape(1, 1, 1, 4), run_network, 3)
    assert similarity.item() == pytest.approx(8 / math.sqrt(17 * 13))


@settings(max_examples=15)
@given(st.integers(9, 24), st.integers(9, 24), st.integers(0, 99), st.sampled_from(["dtype", "zscore"]))
def test_batched_views_equal_single_views(height, width, seed, normalize):
    model, rng = (
        ttafit.load_model(toys.create_network(), **toys.KEYS | {"normalize": normalize}),
        np.random.default_rng(seed),
    )
    case = prepare_case(ttafit.Image.from_array(rng.integers(256, size=(height, width), dtype=np.uint8)), model)
    sampler, parameters, noise = BatchSampler(model, [case]), pack_parameters([ALL_OPERATIONS]), sample_noise(3, rng)

    batch, _ = sampler.sample_batch(OPERATIONS, parameters, noise[None], rng)

    for actual, row in zip(batch, noise, strict=True):
        view = create_view(OPERATIONS, parameters[0], row).round_parameters()
        matrix, grid = view.compute_affine(Grid.create(case.shape))
        offset = create_translation(torch.tensor(np.subtract(grid.shape, sampler.patch_size) // 2).double())
        values = case.apply_intensity_transforms(case.box, view)
        expected = resample(values, invert_affine(matrix) @ offset, sampler.patch_size)
        torch.testing.assert_close(actual, expected[0], atol=5e-3, rtol=0)


def test_separable_resampling_has_the_gradients_of_grid_sample():
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, 2, 7, 9, generator=generator, dtype=torch.float64).requires_grad_()
    values = torch.tensor([0.83, -0.91, 0.77, -0.95, -1.37, 8.21], dtype=torch.float64).requires_grad_()
    entries = {(1, 1): values[0], (2, 2): values[1], (1, 2): 0.0, (2, 1): 0.0, (1, 3): values[4], (2, 3): values[5]}
    transposed = entries | {(1, 1): 0.0, (2, 2): 0.0, (1, 2): values[2], (2, 1): values[3]}
    to_source = torch.cat([create_affine(entries), create_affine(transposed)])
    outputs = resample_separable(images, to_source, (8, 10)), resample(images, to_source, (1, 8, 10))
    gradients = [torch.autograd.grad(output.square().sum(), (images, values), retain_graph=True) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)


def test_labels_follow_their_images_across_cases_and_swap_mirror_pairs():
    model, rng = ttafit.load_model(toys.create_network(), **toys.KEYS, mirror_pairs=[[1, 2]]), np.random.default_rng(0)
    labels = [rng.integers(3, size=(1, *shape)).astype(np.int8) for shape in ((12, 12), (9, 14))]
    cases = [prepare_case(ttafit.Image.from_array((100 * label[0]).astype(np.uint8)), model) for label in labels]
    noise = torch.tensor([1.0, -1.0]).reshape(2, 1, 1, 1).expand(2, 8, len(OPERATIONS), 2)

    pixels, one_hot = BatchSampler(model, cases, labels).sample_batch(
        ["horizontal_flip"], torch.zeros(2, len(OPERATIONS), 2), noise, rng
    )

    classes = (pixels[:, 0] * 2.55).round().long()
    assert torch.equal(one_hot.argmax(1), torch.cat([torch.tensor([0, 2, 1])[classes[:8]], classes[8:]]))


@pytest.mark.parametrize("method", METHODS)
def test_sub_policies_in_one_batch_are_independent(model, method):
    optimizer, pool = create_optimizer(model, method), enumerate_sub_policies(3, group_orientations=True)[::9]
    for sub_policy, (actual, actual_losses) in zip(pool, optimizer.run_steps(pool, 3), strict=True):
        ((expected, expected_losses),) = optimizer.run_steps([sub_policy], 3)
        assert actual_losses == pytest.approx(expected_losses, rel=1e-3)
        torch.testing.assert_close(pack_parameters([actual]), pack_parameters([expected]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", METHODS)
def test_loss_is_independent_of_the_fixed_batch_size_of_the_card(model, method):
    free, fixed = (
        create_optimizer(candidate, method, batch_size=3).run_steps([ALL_OPERATIONS], 2)[0][1]
        for candidate in (model, ttafit.load_model(toys.create_network(), **toys.KEYS, batch=2))
    )
    assert fixed == pytest.approx(free, rel=1e-4)


@pytest.mark.parametrize("method", ["osatta", "opttta"])
def test_gradients_match_finite_differences(model, method):
    optimizer, parameters = create_optimizer(model, method), pack_parameters([ALL_OPERATIONS]).requires_grad_()

    def compute_loss(values):
        return optimizer.compute_loss([ALL_OPERATIONS], values, 0)

    (gradient,) = torch.autograd.grad(compute_loss(parameters), parameters)
    steps = 1e-3 * torch.eye(parameters.numel()).reshape(-1, *parameters.shape)[:8]  # The intensity parameters.
    expected = [(compute_loss(parameters + step) - compute_loss(parameters - step)).item() / 2e-3 for step in steps]
    np.testing.assert_allclose(gradient.flatten()[:8], expected, rtol=0.03, atol=2e-3)


def test_osatta_recovers_a_known_gamma_and_brightness():
    network = toys.create_network()
    network[2].bias.data[2] = -40 * (0.44 + 0.93)  # Distant thresholds distinguish gamma from brightness.
    for weights in network[2].parameters():
        weights.data *= 5  # With soft edges, the Dice loss would be lowest at a slightly higher contrast.
    model, intensities = ttafit.load_model(network, **toys.KEYS), np.linspace(0.3, 1, 32 * 32).reshape(32, 32)
    shifted, label = (intensities - 0.1) ** (1 / 0.7), np.asarray(ttafit.predict(model, intensities))
    initial = SubPolicy(parameters={"gamma": (0, 0.001), "brightness": (0, 0.001)})

    ((fitted, _),) = create_optimizer(model, "osatta", shifted, label, 1, 0.005).run_steps([initial], 300)

    assert (1 + fitted.parameters["gamma"][0], fitted.parameters["brightness"][0]) == pytest.approx(
        (0.7, 0.1), abs=0.04
    )


def test_group_is_split_if_it_exceeds_the_memory(model, monkeypatch):
    optimizer, pool = create_optimizer(model, "osatta"), enumerate_sub_policies(8, group_orientations=False)[:3]
    expected, run_batches = [optimizer.run_steps([entry], 2)[0] for entry in pool], TorchBackend.run_batches

    def run_small_batches(backend, batches):
        if len(batches[0].pixels) > 2:
            raise torch.OutOfMemoryError
        return run_batches(backend, batches)

    monkeypatch.setattr(TorchBackend, "run_batches", run_small_batches)
    assert optimizer.run_steps(pool, 2) == expected
    with pytest.raises(ModelError, match=r"batch of 3 .* Lower --batch"):
        create_optimizer(model, "osatta", batch_size=3).run_steps(pool, 1)


def test_default_schedules_are_the_published_ones():
    sizes = [len(enumerate_sub_policies(5, group_orientations=is_grouped)) for is_grouped in (False, True)]
    schedules = [create_published_schedule(method, GradientMethodOptions(), 1) for method in METHODS]
    assert sizes == [126, 21]
    assert [(entry.total_step_count, entry.batch_size, entry.learning_rate) for entry in schedules] == [
        (3000, 12, 1e-3),
        (1000, 12, 1e-2),
        (1000, 12, 1e-3),
    ]


@given(st.integers(24, 10**7))
def test_limited_schedule_stays_within_the_budget(max_image_count):
    options = GradientMethodOptions()
    schedule = limit_schedule(create_published_schedule("osatta", options, 126), options, max_image_count)
    assert 0 < schedule.total_step_count * schedule.batch_size <= max_image_count
    assert schedule.rounds[0][0] == 126 or max_image_count < 126 * 24


@pytest.mark.parametrize("method", METHODS)
def test_fit_respects_the_budget_and_leaves_the_model_unchanged(method, evaluations):
    network = toys.create_network().train()
    expected_state = {name: value.clone() for name, value in network.state_dict().items()}
    model, label = ttafit.load_model(network, **toys.KEYS), LABEL if method == "osatta" else None

    policy = ttafit.fit(model, DARK_IMAGE, label, method=method, budget=150, options={"exploit": 2, "batch": 2})

    assert math.ceil(sum(evaluations)) == policy.fit.evaluations <= 150 and len(policy.views) == 384
    mask = ttafit.predict(model, toys.create_scan(1, dark=True)[0], policy, views=6)
    for module in (network, model.backend.module, model.backend.network()):
        assert all(torch.equal(expected_state[name], value) for name, value in module.state_dict().items())
    assert method != "osatta" or ttafit.evaluate(mask, toys.create_scan(1)[1]).mean["dice"] > 0.7


def test_exploitation_optimizes_on_each_image_unless_disabled(two_threads, model, evaluations, tmp_path):
    policy = ttafit.fit(model, DARK_IMAGE, method="opttta", options=QUICK_OPTIONS | {"operations": 6, "exploit": 3})
    costs = []
    for exploit in (None, 0):
        evaluations.clear()
        ttafit.predict(model, toys.create_scan(1, dark=True)[0], policy, exploit=exploit)
        costs.append(sum(evaluations))
    assert costs[0] - costs[1] == 3 * 3 * 2 / 4  # Sub-policies, steps, batch size, and the cost of 64 × 64 pixels.
    with pytest.raises(InputError, match="cannot be exported"):
        ttafit.export(model, policy, tmp_path / "model.onnx")


def test_interrupted_fit_resumes_to_the_same_policy(model, evaluations, tmp_path, monkeypatch):
    monkeypatch.setattr(exploration, "_CHECKPOINT_INTERVAL_SECONDS", 0)
    stages, path = [], tmp_path / "policy.json"

    def interrupt_fit(stage, fraction):
        stages.append(stage)
        if fraction > 0.5:
            raise KeyboardInterrupt

    def fit_policy(**keywords):
        evaluations.clear()
        policy = ttafit.fit(model, DARK_IMAGE, LABEL, method="osatta", options=QUICK_OPTIONS, **keywords)
        return policy, sum(evaluations)

    with pytest.raises(KeyboardInterrupt):
        fit_policy(out=path, progress=interrupt_fit)
    assert "will take about" in stages[-1] and list(tmp_path.iterdir()) == [tmp_path / "policy.json.checkpoint"]
    (resumed, remaining_cost), (expected, total_cost) = fit_policy(out=path), fit_policy()
    assert resumed == expected and remaining_cost <= total_cost - 9 and list(tmp_path.iterdir()) == [path]


def test_policy_is_independent_of_the_worker_count(model):
    serial, parallel = (
        ttafit.fit(model, DARK_IMAGE, LABEL, method="osatta", options=QUICK_OPTIONS, workers=workers)
        for workers in (None, 2)
    )
    assert serial == parallel


def test_unsupported_model_is_rejected_before_files_are_read(card):
    with pytest.raises(InputError, match=r"requires gradients.*default method"):
        ttafit.fit(card, "missing.png", "missing-label.png", method="osatta")
    with pytest.raises(InputError, match=r"batch-norm.*default method"):
        ttafit.fit(torch.nn.Conv2d(1, 2, 1), "missing.png", method="sagtta")


@pytest.mark.parametrize("method", METHODS)
def test_steps_lower_the_loss_of_a_3d_model(method):
    image, label = (values[:, 20:44, 16:40] for values in toys.create_volume(0, dark=True, slices=6))
    optimizer = create_optimizer(ttafit.load_model(toys.create_network(3), **toys.KEYS), method, image, label)

    ((fitted, history),) = optimizer.run_steps([ALL_OPERATIONS], 3)

    assert optimizer.compute_loss([fitted], pack_parameters([fitted]), 0).item() < history[0]
