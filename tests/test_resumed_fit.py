"""Resuming a fit: after an interruption, and from an earlier policy."""

import numpy as np
import pytest
import toys

import ttafit
from ttafit import InputError

IMAGES, LABELS = zip(*(toys.create_scan(seed, dark=True) for seed in range(6)), strict=True)


def create_counting_model(pixel_counts, max_pixel_count=np.inf):
    function = toys.create_function()

    def predict_batch(batch):
        if sum(pixel_counts) > max_pixel_count:
            raise KeyboardInterrupt
        pixel_counts.append(batch.size)
        return function(batch)

    return ttafit.load_model(predict_batch, **toys.KEYS)


def compute_test_dice(model, policy):
    return ttafit.evaluate(ttafit.predict(model, IMAGES[3:], policy), LABELS[3:]).mean["dice"]


def test_interrupted_fit_resumes_to_the_same_policy(tmp_path):
    arguments = {"images": IMAGES[0], "labels": LABELS[0], "unlabelled": IMAGES[1:3], "budget": 150}
    fresh_counts, resumed_counts, path = [], [], tmp_path / "policy.json"
    expected = ttafit.fit(create_counting_model(fresh_counts), **arguments)
    with pytest.raises(KeyboardInterrupt):
        ttafit.fit(create_counting_model([], 0.75 * sum(fresh_counts)), out=path, **arguments)
    assert [file.name for file in tmp_path.iterdir()] == ["policy.json.checkpoint"]
    assert ttafit.fit(create_counting_model(resumed_counts), out=path, **arguments) == expected
    assert sum(resumed_counts) < 0.55 * sum(fresh_counts) and list(tmp_path.iterdir()) == [path]


def test_checkpoint_of_another_label_is_not_replayed(model, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ttafit.fit(create_counting_model([], 40 * 128**2), IMAGES[0], LABELS[0], budget=60, out=tmp_path / "p.json")
    arguments = create_counting_model([]), IMAGES[0], LABELS[0].clip(0, 1)
    assert ttafit.fit(*arguments, budget=60, out=tmp_path / "p.json") == ttafit.fit(*arguments, budget=60)


def test_resumed_search_keeps_its_gain_and_holds_out_new_scribbles(model):
    first = ttafit.fit(model, IMAGES[0], LABELS[0], budget=250)
    scribbles = np.where(np.arange(64)[:, None] % 8 == 0, LABELS[1], 9)
    arguments = {"images": IMAGES[:2], "labels": [LABELS[0], scribbles], "ignore_label": 9, "budget": 40}
    resumed, fresh = ttafit.fit(model, resume_from=first, **arguments), ttafit.fit(model, **arguments)
    assert compute_test_dice(model, resumed) > max(
        compute_test_dice(model, first) - 0.03, compute_test_dice(model, fresh)
    )
    assert [case.name for case in resumed.fit.cross_validation.cases] == ["image 2"]


def test_two_cases_give_a_cross_validated_interval(model):
    policy = ttafit.fit(model, IMAGES[:2], LABELS[:2], budget=300)
    folds = policy.fit.cross_validation
    assert {case.name for case in folds.cases} == {"image 1", "image 2"} and "95% interval" in str(policy)
    assert folds.low < folds.mean < folds.high and folds.mean == pytest.approx(
        compute_test_dice(model, policy), abs=0.15
    )


def test_policy_of_another_model_is_rejected(cohort):
    network = toys.create_network()
    network[2].bias.data[1] += 1
    with pytest.raises(InputError, match=r"--resume-from.*another model"):
        ttafit.fit(ttafit.load_model(network, **toys.KEYS), IMAGES[0], LABELS[0], resume_from=cohort.policy)
