import re
import shutil

import numpy as np
import pytest
import toys
from playwright.sync_api import sync_playwright
from scipy import stats

import ttafit
from ttafit.inference.case import prepare_case
from ttafit.io.formats import read_pages
from ttafit.reporting import figures, montage
from ttafit.reporting.overlays import render_slices
from ttafit.reporting.summary import compute_verdict

MARKUP_NAME = '<img src=x onerror="alert(1)">$a_$'
BROWSER_ARGUMENTS = ["--disable-quic", "--disable-background-networking", "--disable-component-update"]


def read_section(path, section_id):
    """Return the text of a section of the report, without tags."""
    markup = re.search(rf'<section id="{section_id}".*?</section>', path.read_text(encoding="utf-8"), re.DOTALL)[0]
    return " ".join(re.sub(r"<[^>]*>", " ", markup).split())


def test_statistics_exclude_the_fitted_case_under_any_name(card, cohort, tmp_path):
    for role in ("images", "labels"):
        (shutil.copytree(getattr(cohort, role), tmp_path / role) / "case0.png").rename(tmp_path / role / "renamed.png")
    result = ttafit.report(card, cohort.policy, tmp_path / "images", tmp_path / "labels", out=tmp_path / "report.html")
    before, after = (
        ttafit.evaluate(ttafit.predict(card, cohort.images, policy)[1:], cohort.labels)
        for policy in (None, cohort.policy)
    )
    dice_before, dice_after = ([case.scores["dice"] for case in scores.cases] for scores in (before, after))

    assert [case.name for case in result.cases if case.is_fitted] == ["renamed"]
    assert "renamed" not in [item.name for item in result.review_items]
    paired = result.get_paired_scores()
    assert paired.means == pytest.approx((np.mean(dice_before), np.mean(dice_after)))
    changes = np.subtract(dice_after, dice_before)
    assert paired.confidence_interval == pytest.approx(stats.t.interval(0.95, 3, changes.mean(), stats.sem(changes)))
    for metric in ("dice", "hd95", "surface_dice", "precision", "recall", "volume_error_percent"):
        expected = (before.class_means[2][metric], after.class_means[2][metric])
        assert result.get_paired_scores(metric, 2).means == pytest.approx(expected)
    assert "The policy improves the masks." in read_section(tmp_path / "report.html", "verdict")
    methods = read_section(tmp_path / "report.html", "methods")
    assert f"ttafit {ttafit.__version__}" in methods and "seed 0" in methods and "on 4 labelled cases" in methods
    assert "renamed" in [label.get_text() for label in figures.scores_figure(result).axes[0].get_yticklabels()]
    assert figures.steps_figure(result).axes[0].get_title() == "original"
    assert len(figures.before_and_after(result).axes) == 3 * 4


def test_bland_altman_plot_shows_the_differences_in_milliliters(card, cohort):
    pairs = [toys.create_volume(seed, dark=True, slices=5) for seed in range(3)]
    images = [ttafit.Image.from_array(voxels, spacing=(5, 2, 2)) for voxels, _ in pairs]
    labels = [label for _, label in pairs]
    labels[2] = np.where(np.arange(5)[:, None, None] < 2, 9, labels[2])  # A partial label has no volume.
    masks = ttafit.predict(card, images, cohort.policy)
    predicted, expected = (0.02 * np.array([(mask == 1).sum() for mask in group[:2]]) for group in (masks, labels))
    differences = predicted - expected

    (axes,) = figures.plot_volumes(ttafit.report(card, cohort.policy, images, labels, ignore_label=9), 1).axes

    np.testing.assert_allclose(axes.collections[1].get_offsets(), np.c_[(predicted + expected) / 2, differences])
    expected_lines = differences.mean() + np.array([0, -1.96, 1.96]) * differences.std(ddof=1)
    assert [line.get_ydata()[0] for line in axes.lines[-3:]] == pytest.approx(expected_lines)
    assert "mL" in axes.get_ylabel()


def test_harmful_policy_is_reported_with_the_cases_that_got_worse(model, tmp_path):
    images, labels = zip(*(toys.create_scan(seed) for seed in range(4)), strict=True)
    ttafit.report(model, ttafit.Policy(threshold=0.999), images, labels, out=tmp_path / "report.html")
    assert "The policy makes the masks worse." in read_section(tmp_path / "report.html", "verdict")
    assert "smaller than the labels" in read_section(tmp_path / "report.html", "verdict")
    changes = [float(text) for text in re.findall(r"-0\.\d+", read_section(tmp_path / "report.html", "worsened"))]
    assert len(changes) == 4 and changes == sorted(changes)


def test_verdict_claims_no_gain_without_evidence(model, card, cohort):
    single_case = ttafit.report(card, cohort.policy, cohort.images / "case1.png", cohort.labels / "case1.png")
    assert single_case.get_paired_scores().mean_change > 0.1 and compute_verdict(single_case).status == "neutral"
    baseline = ttafit.report(model, ttafit.Policy(), cohort.images, cohort.labels)
    assert "unchanged" in compute_verdict(baseline).headline
    assert baseline.get_paired_scores().confidence_interval == (0, 0)
    exact = ttafit.report(card, cohort.policy, cohort.images, ttafit.predict(card, cohort.images, cohort.policy))
    assert compute_verdict(exact).details == ()


def test_failed_fit_and_out_of_range_cases_are_reported(card, cohort):
    policy = ttafit.Policy.load(cohort.policy)
    failed_fit = policy.fit.model_copy(update={"verdict": "failed", "notes": ("The label is inverted.",)})
    result = ttafit.report(card, policy.replace(fit=failed_fit, min_agreement=1.0), cohort.images)
    assert compute_verdict(result).status == "negative" and "inverted" in str(compute_verdict(result))
    assert "outside the range" in result.review_items[0].describe()


def test_report_without_labels_lists_cases_to_review_and_failures(cli, card, cohort, tmp_path):
    blank_path = toys.write_image(np.zeros((64, 64), np.uint8), tmp_path / "zz blank.png")
    (tmp_path / "damaged.png").write_bytes(b"not an image")
    images, report_path = (cohort.images, blank_path, tmp_path / "damaged.png"), tmp_path / "report.html"
    output = cli(
        "report", "--model", card, "--policy", cohort.policy, "--images", *images, "--out", report_path, status=1
    )
    assert "not measured" in output.out and "damaged.png" in read_section(report_path, "failures")
    assert re.search(
        r"--resume-from \. zz blank : Estimated quality 0\.00\. The mask is empty\.",
        read_section(report_path, "review"),
    )
    assert "n = 6" in read_section(report_path, "volumes")


def test_volumes_are_rendered_in_radiological_orientation_and_physical_proportions(model, tmp_path):
    voxels = np.zeros((2, 20, 30), np.uint8)
    voxels[:, :5, :5] = 255  # Left and posterior, because the file's axes point right and anterior.
    (image,) = read_pages(toys.write_volume(voxels, tmp_path / "case.nii", np.diag([1, 3, 5, 1])))
    preview = render_slices(
        prepare_case(image, model), {"after": image.replace_pixels_with_mask(voxels // 255)}, 120, 4
    )
    assert preview.edge_labels == ("R", "A") and preview.images[0].size == (60, 120)
    assert preview.images[0].getpixel((57, 117)) == 255 and preview.masks["after"][0].getpixel((57, 117)) == 1


def test_montages_of_500_cases_fit_the_size_limit(model, monkeypatch):
    case_count, scale = 5, 100
    monkeypatch.setattr(montage, "MONTAGE_BYTE_LIMIT", montage.MONTAGE_BYTE_LIMIT // scale)
    images = [
        np.random.default_rng(seed).integers(256, size=(12, 48, 48), dtype=np.uint8) for seed in range(case_count)
    ]
    result = ttafit.report(model, ttafit.Policy(), images, [image % 3 for image in images])
    assert sum(case.montage.byte_count for case in result.cases) * scale * 4 / 3 < 17e6


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_works_offline_in_a_browser(card, cohort, tmp_path):
    for seed, name in enumerate(("regular", MARKUP_NAME)):
        for role, voxels in zip(("images", "labels"), toys.create_volume(seed, dark=True), strict=True):
            toys.write_volume(voxels, tmp_path / role / f"{name}.nii")
    model, report_path = ttafit.load_model(card, class_names=["air", "wall", MARKUP_NAME]), tmp_path / "report.html"
    ttafit.report(model, cohort.policy, tmp_path / "images", tmp_path / "labels", out=report_path, title=MARKUP_NAME)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_ARGUMENTS)
        page, errors, urls = browser.new_page(), [], []
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(report_path.as_uri())
        for width, height in ((1366, 768), (360, 700)):
            page.set_viewport_size({"width": width, "height": height})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.locator("#verdict img").first.bounding_box()["y"] < height
        assert page.locator("#verdict .class-name").all_inner_texts() == ["wall", MARKUP_NAME]
        page.locator("#review").get_by_role("link", name=MARKUP_NAME).click()
        assert page.inner_text("#case-name") == MARKUP_NAME
        page.get_by_role("button", name="regular").click()
        assert page.inner_text("#case-name") == "regular"
        screenshots = []
        for position in ("0", "4"):
            page.fill("#slider", position)
            screenshots.append(page.locator("#after").screenshot())
        assert screenshots[0] != screenshots[1] and page.inner_text("#position") == "5 of 8"
    assert not errors and [url for url in urls if not url.startswith("data:")] == [report_path.as_uri()]
