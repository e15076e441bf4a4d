"""The learned corrector: its training, its storage and its inference."""

import numpy as np
import pytest
import torch
import toys

import ttafit
from ttafit import InputError, Policy
from ttafit import transforms as t
from ttafit.inference import regions
from ttafit.metrics.overlap import compute_dice
from ttafit.postprocessing import LowConfidenceFilter
from ttafit.postprocessing.learned_corrector import CorrectorNetwork, LearnedCorrector


def create_random_corrector(class_count=3):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = CorrectorNetwork(1, class_count)
        torch.nn.init.normal_(network.unet.head.weight, std=4)
    return LearnedCorrector.from_network(network, 1, class_count).to_record()


def create_case(seed):
    """Bright squares and bright lines, of which only the squares are labelled."""
    rng, label = np.random.default_rng(seed), np.zeros((96, 96), bool)
    for row, column in rng.integers(4, 76, (7, 2)):
        label[row : row + 14, column : column + 14] = True
    is_bright = label.copy()
    is_bright[rng.integers(96, size=12)] = is_bright[:, rng.integers(96, size=12)] = True
    return (60 + 130 * is_bright + rng.normal(0, 4, label.shape)).astype(np.uint8), label


def test_corrector_learns_a_labelling_convention_and_is_stored(tmp_path):
    model = ttafit.load_model(lambda batch: 12 * (batch - 0.5), normalize="dtype", output="logits", labels=[0, 1])
    cohort, (image, label) = [create_case(seed)[0] for seed in (1, 2)], create_case(9)
    arguments = {"unlabelled": cohort, "budget": 12, "complete": True, "options": {"corrector_steps": 70}}
    policy = ttafit.fit(model, *create_case(0), out=tmp_path / "policy.json", **arguments)
    views_only = ttafit.fit(model, *create_case(0), views_only=True, **arguments)
    assert "Corrector: kept" in str(policy) and not views_only.postprocessors
    mask = ttafit.predict(model, image, tmp_path / "policy.json")
    assert compute_dice(mask > 0, label) > compute_dice(ttafit.predict(model, image, views_only) > 0, label) + 0.1
    assert np.array_equal(mask, ttafit.predict(model, image, policy))


def test_same_seed_gives_the_same_weights(model):
    arguments = {"budget": 8, "options": {"corrector_steps": 3}}
    state = torch.get_rng_state()
    first, second = (ttafit.fit(model, *toys.create_scan(0, dark=True), **arguments) for _ in range(2))
    assert first == second and first.fit.steps[-1].step == "corrector"
    assert torch.equal(state, torch.get_rng_state())


def test_region_borders_do_not_show(model, monkeypatch):
    image, policy = (
        np.tile(toys.create_scan(0)[0], (5, 5))[:317, :303],
        Policy(postprocessors=[create_random_corrector()]),
    )
    expected = ttafit.predict(model, image, policy)
    monkeypatch.setattr(regions, "_MAX_SIDE", 256)
    assert np.mean(expected != ttafit.predict(model, image)) > 0.005
    assert np.mean(ttafit.predict(model, image, policy) != expected) < 0.001


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"weights": "AAAA"}, "corrupt"), ({"classes": 5}, "do not match")],
    ids=["weights", "classes"],
)
def test_invalid_weights_are_rejected(model, changes, message):
    with pytest.raises(InputError, match=message):
        ttafit.predict(
            model, toys.create_scan(0)[0], Policy(postprocessors=[create_random_corrector().model_dump() | changes])
        )


def test_exported_policy_matches_predict_in_and_out_of_range(model, tmp_path):
    steps = [create_random_corrector(), LowConfidenceFilter(min_fraction=0.85).to_record()]
    views = [t.View(), t.View((t.Brightness(0.06),))]
    policy = Policy(views=views, threshold=0.3, min_agreement=0.6, postprocessors=steps)
    images = [toys.create_scan(1)[0][3:, :51], np.full((40, 48), 100, np.uint8)]
    assert [ttafit.predict_case(model, image, policy).is_out_of_range for image in images] == [False, True]
    card = ttafit.export(model, policy, tmp_path / "adapted.onnx")
    for actual, expected in zip(ttafit.predict(card, images), ttafit.predict(model, images, policy), strict=True):
        assert np.mean(actual != expected) < 0.001
