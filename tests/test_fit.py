import json

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st

import ttafit
from ttafit import InputError, Policy
from ttafit import transforms as t
from ttafit.transforms.base import TRANSFORMS

DARK_IMAGE, LABEL = toys.create_scan(0, dark=True)


def evaluate_policy(model, policy, seeds=(5, 6, 7), create_case=toys.create_scan):
    images, labels = zip(*(create_case(seed, dark=True) for seed in seeds), strict=True)
    return ttafit.evaluate(ttafit.predict(model, images, policy), labels)


def test_fit_predict_evaluate_on_the_command_line(cli, card, cohort, tmp_path):
    policy = tmp_path / "policy.json"
    output = cli(
        "fit",
        "--model",
        card,
        "--images",
        cohort.images / "case0.png",
        "--labels",
        cohort.labels / "case0.png",
        "--unlabelled",
        cohort.images,
        "--budget",
        300,
        "--out",
        policy,
    )
    assert "Fitting" in output.err and all(
        text in output.out for text in ("View 2", "before", "after", "evaluations", "overstates")
    )
    assert policy.read_bytes() == cohort.policy.read_bytes()  # The same seed, so the same file.
    scores = []
    for arguments in ((), ("--policy", policy)):
        cli("predict", "--model", card, "--images", cohort.images, "--out", tmp_path / "out", *arguments)
        scores.append(
            json.loads(cli("evaluate", "--predictions", tmp_path / "out", "--labels", cohort.labels, "--json").out)
        )
    assert scores[0]["mean"]["dice"] < 0.3 and scores[1]["mean"]["dice"] > 0.85
    (recorded,) = Policy.load(policy).fit.cases
    assert [recorded.before, recorded.after] == pytest.approx([entry["cases"][0]["dice"] for entry in scores], abs=1e-4)


@pytest.mark.parametrize("budget", [8, 25, 70, 200])
@pytest.mark.parametrize("repeats", [1, 12], ids=["small", "large"])
def test_evaluation_count_matches_the_models_and_is_within_budget(budget, repeats):
    pixels = []

    def count_pixels(batch):
        pixels.append(batch[:, 0].size)
        return toys.create_function()(batch)

    image, label = (np.tile(values, (repeats, repeats)) for values in (DARK_IMAGE, LABEL))
    record = ttafit.fit(
        ttafit.load_model(count_pixels, **toys.KEYS), image, label, unlabelled=[image[::-1]], budget=budget
    ).fit
    assert record.evaluations == np.ceil(sum(pixels) / 128**2) <= budget
    assert record.cases[0].after >= record.cases[0].before and (repeats == 1 or record.cases[0].share < 1)


def test_too_small_budget_is_rejected(model):
    with pytest.raises(InputError, match="too small"):
        ttafit.fit(model, DARK_IMAGE, LABEL, budget=1)


def test_policy_is_independent_of_the_thread_count(two_threads, model):
    policies = [ttafit.fit(model, DARK_IMAGE, LABEL, budget=60)]
    torch.set_num_threads(1)
    policies.append(ttafit.fit(model, DARK_IMAGE, LABEL, budget=60))
    assert (
        policies[0]
        == policies[1]
        != ttafit.fit(model, DARK_IMAGE, LABEL, budget=60, seed=1).replace(fit=policies[0].fit)
    )


def test_search_finds_a_required_flip():
    def segment_upper_half(batch):
        return toys.create_function()(batch * (np.arange(64) < 32)[:, None].astype(np.float32))

    pixels, label = (np.pad(values[::2, ::2], ((32, 0), (16, 16))) for values in toys.create_scan(0))
    (scores,) = ttafit.fit(
        ttafit.load_model(segment_upper_half, **toys.KEYS, size=64, scale=1), pixels, label, budget=300
    ).fit.cases
    assert scores.before == 0 and scores.after > 0.75


def test_fit_returns_the_baseline_if_no_step_validates(model):
    pixels = toys.create_scan(0)[0]
    policy = ttafit.fit(
        model,
        pixels,
        ttafit.predict(model, pixels),
        unlabelled=[toys.create_scan(seed)[0] for seed in (1, 2)],
        budget=150,
    )
    assert policy.fit.verdict == "unchanged" and policy.is_baseline and "The baseline" in str(policy)


def test_fit_supports_a_model_of_labels():
    model = ttafit.load_model(lambda batch: toys.create_function()(batch).argmax(1), **toys.KEYS | {"output": "labels"})
    assert evaluate_policy(model, ttafit.fit(model, DARK_IMAGE, LABEL, budget=300)).mean["dice"] > 0.8


def test_atypical_labelled_case_does_not_degrade_the_cohort_of_a_model_of_labels():
    model = ttafit.load_model(lambda batch: toys.create_function()(batch).argmax(1), **toys.KEYS | {"output": "labels"})
    pixels, label = toys.create_scan(0)
    faint, images = (pixels * 0.6).astype(np.uint8), [toys.create_scan(seed)[0] for seed in range(1, 5)]
    policy = ttafit.fit(model, faint, label, unlabelled=images, budget=400)
    assert ttafit.evaluate(ttafit.predict(model, faint, policy), label).mean["dice"] > policy.fit.cases[0].before + 0.3
    typical_images, labels = zip(*map(toys.create_scan, (5, 6, 7)), strict=True)
    before, after = (
        ttafit.evaluate(ttafit.predict(model, typical_images, entry), labels).mean["dice"] for entry in (None, policy)
    )
    assert after > before - 0.005


def test_custom_score_replaces_dice(model):
    def count_core_errors(prediction, label):
        return -np.count_nonzero((prediction == 2) != (label > 0))

    pixels, label = toys.create_scan(0)
    policy = ttafit.fit(model, pixels, label, score=count_core_errors, budget=300)
    assert policy.fit.measure == "count_core_errors"
    assert (
        policy.fit.cases[0].after
        == count_core_errors(ttafit.predict(model, pixels, policy), label)
        > policy.fit.cases[0].before / 3
    )


def test_partly_labelled_volume_requires_ignore_label(model):
    voxels, label = toys.create_volume(0, dark=True)
    is_labeled = np.isin(np.arange(8), (2, 4))[:, None, None]
    with pytest.raises(InputError, match=r"looks partial.*2 of its 8 slices.*--ignore-label"):
        ttafit.fit(model, voxels, label * is_labeled)
    policy = ttafit.fit(model, voxels, np.where(is_labeled, label, 9), ignore_label=9, budget=300)
    assert evaluate_policy(model, policy, create_case=toys.create_volume).mean["dice"] > 0.8


def test_partly_labelled_page_requires_complete():
    ink = np.zeros((300, 200), bool)
    ink[(np.arange(300) % 20 < 8)[:, None] & (np.arange(200) % 9 < 3)] = True
    page, paragraph = np.where(ink, 60, 210).astype(np.uint8), ink & (np.arange(300) < 90)[:, None]
    model = ttafit.load_model(lambda batch: 1 - batch, output="probabilities")
    with pytest.raises(InputError, match="looks partial"):
        ttafit.fit(model, page, paragraph)
    for image, is_complete in ((page, True), (np.where(paragraph, 60, 210).astype(np.uint8), False)):
        assert ttafit.fit(model, image, paragraph, complete=is_complete, budget=20).fit.cases


def test_class_without_labels_keeps_its_dice(model):
    pixels, label = toys.create_scan(0)
    faint = np.where(label > 0, np.minimum(pixels, 118), pixels)
    images, labels = zip(*map(toys.create_scan, range(1, 5)), strict=True)
    policy = ttafit.fit(model, faint, label.clip(0, 1), unlabelled=images, budget=400)
    before, after = (
        ttafit.evaluate(ttafit.predict(model, images, candidate), labels).class_means[2]["dice"]
        for candidate in (None, policy)
    )
    assert after > before - 0.05


def test_policy_from_one_lesion_keeps_further_lesions(model):
    def create_case(radii, seed):
        y, x = np.mgrid[:64, :64]
        label = sum(np.hypot(y - 32, x - at) < radius for at, radius in zip((18, 50), radii, strict=True))
        return (45 + 55 * label + np.random.default_rng(seed).normal(0, 3, label.shape)).astype(np.uint8), label

    images, labels = zip(*(create_case((13, 6), seed) for seed in range(1, 4)), strict=True)
    masks = ttafit.predict(model, images, ttafit.fit(model, *create_case((13, 0), 0), unlabelled=images, budget=200))
    assert all(mask[:, 40:][label[:, 40:] > 0].mean() > 0.6 for mask, label in zip(masks, labels, strict=True))


def test_empty_label_and_label_without_image_are_rejected(cli, model, card, cohort, tmp_path):
    with pytest.raises(InputError, match="nothing to learn"):
        ttafit.fit(model, DARK_IMAGE, 0 * LABEL)
    output = cli(
        "fit",
        "--model",
        card,
        "--images",
        cohort.images / "case0.png",
        "--labels",
        cohort.labels,
        "--out",
        tmp_path / "p.json",
        status=2,
    )
    assert "case1.png: no image" in output.err and not list(tmp_path.iterdir())


def test_policy_rejects_another_model(cohort, card):
    updated = toys.create_network()
    updated[2].bias.data[1] += 1
    with pytest.raises(InputError, match=r"another model.*--any-model"):
        ttafit.predict(updated, DARK_IMAGE, cohort.policy)
    assert ttafit.predict(updated, DARK_IMAGE, cohort.policy, any_model=True).any()
    with pytest.raises(InputError, match="fitted with normalize = dtype"):
        ttafit.predict(ttafit.load_model(card, normalize="minmax"), DARK_IMAGE, cohort.policy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "Upgrade ttafit"),
        ({"format": "other"}, "not a ttafit policy"),
        ({"views": [[{"transform": "os.system"}]]}, "unknown transform"),
        ({"views": [[{"transform": "gamma", "exponent": 50}]]}, "from 0.2 to 5"),
        ({"views": [[{"transform": "class_bias", "log_odds": [1, 2, 3]}]]}, "is for 4 classes"),
        ({"treshold": 0.4}, "did you mean `threshold`"),
    ],
)
def test_invalid_policy_error_names_the_cause(model, cohort, tmp_path, change, message):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(cohort.policy.read_text()) | change))
    with pytest.raises(InputError, match=message):
        ttafit.predict(model, DARK_IMAGE, tmp_path / "p.json")


def build_transform_strategy(transform_class):
    def build_value_strategy(name, low, high):
        default = getattr(transform_class(), name)
        number = st.integers(low, high) if isinstance(default, int) else st.floats(low, high)
        return st.tuples(*[number] * (len(default) or 2)) if isinstance(default, tuple) else number

    return st.builds(
        transform_class,
        **{name: build_value_strategy(name, *limits) for name, limits in transform_class.get_ranges().items()},
    )


@given(
    st.lists(
        st.lists(st.one_of(*map(build_transform_strategy, TRANSFORMS.values())), max_size=4), min_size=1, max_size=3
    ),
    st.floats(0.01, 0.99),
)
def test_any_policy_round_trips_and_runs(tmp_path_factory, views, threshold):
    policy = Policy(
        views=[t.View(tuple(steps)) for steps in views], threshold=threshold, temperature=0.03, growth=9, islands=0.3
    )
    policy.save(path := tmp_path_factory.mktemp("policies") / "policy.json")
    assert Policy.load(path) == policy and "View 1" in policy._repr_html_()
    assert ttafit.predict(toys.create_network(), DARK_IMAGE[:20, :24], path).shape == (20, 24)
