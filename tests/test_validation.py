"""What a default fit accepts, rejects and reports, and what its policy does to unusual cases."""

import numpy as np
import pytest
import toys
from scipy import ndimage

import ttafit
from ttafit import Policy
from ttafit import transforms as t
from ttafit.metrics.overlap import compute_dice
from ttafit.postprocessing import LowConfidenceFilter

BINARY_KEYS = {"channels": 1, "normalize": "dtype", "output": "logits", "labels": [0, 1]}


def create_threshold_model(level=0.5, gain=20):
    def compute_logits(batch):
        return gain * (ndimage.gaussian_filter(batch, (0, 0, 0.7, 0.7)) - level)

    return ttafit.load_model(compute_logits, **BINARY_KEYS)


def create_disc(row, column, radius):
    rows, columns = np.ogrid[:64, :64]
    return np.hypot(rows - row, columns - column) < radius


def render_image(contrast, seed=0, background=60):
    return (background + contrast + np.random.default_rng(seed).normal(0, 3, contrast.shape)).astype(np.uint8)


LESION = create_disc(30, 28, 12)


def test_fit_on_a_shifted_case_is_improved_and_records_each_step(cohort):
    fit = Policy.load(cohort.policy).fit
    assert fit.verdict == "improved"
    (views,) = (record for record in fit.steps if record.step == "views")
    assert views.accepted and views.gain > 0.3


@pytest.mark.parametrize(
    ("label", "cause"), [(~LESION, "inverted"), (create_disc(54, 54, 7), "another case")], ids=["inverted", "displaced"]
)
def test_wrong_label_fails_with_its_cause(label, cause):
    policy = ttafit.fit(create_threshold_model(), render_image(130 * LESION), label, budget=100)
    assert policy.fit.verdict == "failed" and cause in policy.fit.notes[0] and "failed:" in str(policy)


def test_failed_fit_exits_with_status_1_and_writes_its_policy(cli, card, tmp_path):
    image = toys.write_image(render_image(70 * LESION, background=40), tmp_path / "images" / "case.png")
    label = toys.write_image(create_disc(54, 54, 7).astype(np.uint8), tmp_path / "labels" / "case.png")
    policy_path = tmp_path / "policy.json"
    output = cli(
        "fit", "--model", card, "--images", image, "--labels", label, "--budget", 60, "--out", policy_path, status=1
    )
    assert "The fit failed" in output.err and Policy.load(policy_path).fit.verdict == "failed"
    assert ttafit.predict_case(card, image, policy_path).quality < 0.3


def test_component_filter_removes_by_confidence_and_not_by_size():
    small, faint = create_disc(8, 54, 4), create_disc(54, 50, 8)
    image = render_image(130 * (LESION | small) + 75 * faint)
    model, policy = (
        create_threshold_model(),
        Policy(postprocessors=[LowConfidenceFilter(min_fraction=0.85).to_record()]),
    )
    baseline, filtered = ttafit.predict(model, image), ttafit.predict(model, image, policy)
    assert baseline[faint].mean() > 0.5 and not filtered[faint].any()
    assert np.array_equal(filtered[~faint], baseline[~faint]) and filtered[small].mean() > 0.8


def test_case_on_which_the_views_disagree_is_flagged_and_gets_the_baseline_mask():
    model, views = create_threshold_model(), [t.View((t.Brightness(offset),)) for offset in (0.0, 0.05, 0.2)]
    unguarded = Policy(views=views, temperature=0.03, threshold=0.3)
    guarded = unguarded.replace(min_agreement=0.5)
    normal, blank = render_image(150 * LESION, background=20), render_image(40 * LESION, background=65)
    assert np.array_equal(ttafit.predict(model, normal, guarded), ttafit.predict(model, normal, unguarded))
    assert not ttafit.predict_case(model, normal, guarded).is_out_of_range
    assert ttafit.predict(model, blank, unguarded).any() and not ttafit.predict(model, blank, guarded).any()
    assert ttafit.predict_case(model, blank, guarded).is_out_of_range


def test_volume_of_small_lesions_is_not_inflated():
    model, small = create_threshold_model(), create_disc(20, 40, 5)
    cohort = [render_image(90 * create_disc(30 + seed, 30, 11), seed) for seed in range(1, 4)]
    policy = ttafit.fit(model, render_image(90 * LESION), LESION, unlabelled=cohort, budget=200)
    assert 0.8 < ttafit.predict(model, render_image(90 * small, 9), policy).sum() / small.sum() < 1.1


def test_easy_labelled_case_is_reported_with_the_next_case_to_label(tmp_path):
    for seed in range(4):
        toys.write_image(
            render_image(ndimage.gaussian_filter(130.0 * create_disc(30, 30, 6), 4), seed), tmp_path / f"{seed}.png"
        )
    model, image = create_threshold_model(), render_image(150 * LESION)
    policy = ttafit.fit(model, image, ttafit.predict(model, image), unlabelled=tmp_path, budget=60)
    assert "much easier" in policy.fit.notes[0] and str(tmp_path) in policy.fit.notes[0]


def test_search_finds_a_view_from_dice_zero():
    """The model responds only to a narrow band of intensities, far from the lesion's."""
    model = ttafit.load_model(lambda batch: 6 - 150 * np.abs(batch - 0.93), **BINARY_KEYS)
    small = create_disc(30, 30, 6)
    image = render_image(25 * small, background=30)
    # The distant candidates are random, and about one seed in five misses the band.
    fits = (ttafit.fit(model, image, small, budget=600, seed=seed).fit for seed in range(3))
    assert any(fit.cases[0].before == 0 and fit.cases[0].after > 0.7 for fit in fits)


def test_quality_estimate_is_low_for_saturated_logits_of_raw_intensities():
    model, image = create_threshold_model(), render_image(130 * LESION)
    raw = ttafit.predict_case(ttafit.load_model(model, normalize="none"), image)
    assert compute_dice(raw.mask.mask_array() > 0, LESION) < 0.3 and raw.quality < 0.5
    assert ttafit.predict_case(model, image).quality > 0.9


def test_suggest_ranks_the_least_stable_case_first(cli, card, tmp_path):
    for seed in range(5):
        toys.write_image(toys.create_scan(seed, dark=seed == 3)[0], tmp_path / f"{seed}.png")
    output = cli("suggest", "--model", card, "--images", tmp_path)
    assert len(output.out.splitlines()) == 5 and output.out.splitlines()[0].endswith("3.png")
    assert "need review" in output.err and "3.png" not in output.err


@pytest.mark.parametrize("noise", [0, 4])
def test_scan_without_the_organ_stays_empty_under_a_fitted_policy(card, cohort, noise):
    pixels, label = toys.create_scan(7, dark=True)
    tissue = np.median(pixels[label == 0]) + np.random.default_rng(0).normal(0, noise, pixels.shape)
    for policy in (None, cohort.policy):
        assert not ttafit.predict(card, tissue.astype(np.uint8), policy).any()


def create_ball_with_dropped_slices(seed):
    """A ball, of which the threshold model misses every third slice."""
    slices, rows, columns = np.ogrid[:18, :32, :32]
    label = np.hypot(np.hypot(rows - 16, columns - 15 - seed), 1.4 * (slices - 9)) < 10
    return render_image(130 * label * (slices % 3 != seed % 3), seed), label


def test_smoothing_fills_slices_that_the_model_misses():
    model, (image, label) = create_threshold_model(), create_ball_with_dropped_slices(1)
    policy = ttafit.fit(model, *create_ball_with_dropped_slices(0), budget=300, complete=True)
    baseline, adapted = (ttafit.predict(model, image, entry) > 0 for entry in (None, policy))
    assert compute_dice(baseline, label) < 0.82 and compute_dice(adapted, label) > 0.9
    assert 0.85 < adapted.sum() / label.sum() < 1.15


def test_steps_without_a_gain_of_their_own_are_rejected():
    model, image = create_threshold_model(), render_image(150 * LESION)
    policy = ttafit.fit(model, image, ttafit.predict(model, image), budget=20, options={"corrector_steps": 30})
    assert policy.fit.steps[-1].step == "corrector" and not policy.postprocessors
