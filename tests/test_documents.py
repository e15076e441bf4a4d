"""`binarize` and `train` through their files and options."""

import tracemalloc
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageSequence
from skimage.filters import threshold_otsu
from synthetic_pages import create_page

import ttafit
from ttafit.core.card import BUNDLED_CARD_PATHS
from ttafit.documents.auto_encoder import AutoEncoder
from ttafit.metrics.documents import compute_f_measure

DEGRADATIONS = ("show-through", "shadow")
VERSION_1_FIXTURES = Path(__file__).parent / "fixtures" / "version1"


def test_bundled_weights_are_small_and_beat_otsu():
    page = create_page(2, DEGRADATIONS)
    otsu_score = compute_f_measure(page.image <= threshold_otsu(page.image), page.ink)
    assert compute_f_measure(~ttafit.binarize(page.image), page.ink) > max(80, otsu_score)
    assert sum(path.stat().st_size for path in BUNDLED_CARD_PATHS["pages"].parent.glob("*.safetensors")) <= 5e6


def test_output_is_one_bit_and_keeps_the_resolution(cli, tmp_path):
    page = create_page(4)
    image = PIL.Image.fromarray(page.image)
    image.save(tmp_path / "a.jpg", dpi=(300, 300), quality=95)
    image.save(tmp_path / "b.tif", dpi=(600, 600), save_all=True, append_images=[image.crop((0, 0, 520, 100))])

    cli("binarize", tmp_path, "--out", tmp_path / "clean")

    png = PIL.Image.open(tmp_path / "clean" / "a.png")
    assert png.mode == "1" and png.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert compute_f_measure(~np.asarray(png), page.ink) > 80
    frames = [
        (frame.mode, frame.height, frame.info["compression"], frame.info["dpi"])
        for frame in ImageSequence.Iterator(PIL.Image.open(tmp_path / "clean" / "b.tif"))
    ]
    assert frames == [("1", height, "group4", (600, 600)) for height in (300, 100)]


def test_pdf_is_binarized_in_order_with_its_uncertainty_maps(tmp_path):
    pdfium = pytest.importorskip("pypdfium2")
    pages = [create_page(seed, shape=(200 + 100 * index, 400)) for index, seed in enumerate((2, 4, 7))]
    first_image, *other_images = (PIL.Image.fromarray(page.image) for page in pages)
    first_image.save(tmp_path / "book.pdf", resolution=288, save_all=True, append_images=other_images, quality=95)

    ttafit.binarize(tmp_path / "book.pdf", out=tmp_path / "clean", uncertainty=True)

    for output_page, page in zip(pdfium.PdfDocument(tmp_path / "clean" / "book.pdf"), pages, strict=True):
        assert output_page.get_size() == (100, len(page.image) / 4)
        assert compute_f_measure(output_page.render(4, grayscale=True).to_numpy() < 128, page.ink) > 85
    assert len(pdfium.PdfDocument(tmp_path / "clean" / "uncertainty" / "book.pdf")) == 3


def test_memory_does_not_grow_with_the_page_count(tmp_path):
    pytest.importorskip("pypdfium2")
    image = PIL.Image.fromarray(create_page(2, shape=(600, 600)).image)
    model = ttafit.load_model(lambda batch: 0.5 - batch, channels=1, normalize="dtype", output="logits")

    def measure_peak_bytes(page_count):
        image.save(path := tmp_path / f"{page_count}.pdf", save_all=True, append_images=[image] * (page_count - 1))
        tracemalloc.start()
        ttafit.binarize(path, model=model, out=tmp_path / str(page_count))
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(2)  # Imports the PDF libraries.
    assert measure_peak_bytes(24) - measure_peak_bytes(4) < 20 * 600 * 600 / 4


def test_policy_adapts_to_faint_pages_and_keeps_graphics_and_blank_pages():
    pages = [create_page(seed) for seed in (2, 7)]
    labeled_image, test_image = (np.rint(200 + 0.06 * page.image).astype(np.uint8) for page in pages)

    policy = ttafit.fit("pages", labeled_image, pages[0].get_label(), budget=300)

    baseline_score, score = (
        compute_f_measure(~ttafit.binarize(test_image, policy=candidate), pages[1].ink) for candidate in (None, policy)
    )
    assert score > baseline_score + 3
    blank_page = np.full((400, 400), 212, np.uint8)
    assert ttafit.binarize(blank_page, policy=policy).all()
    blank_page[100:300, 100:300] = 20
    assert not ttafit.binarize(blank_page, policy=policy)[100:300, 100:300].any()


def test_version_1_policy_is_applied_without_page_analysis(tmp_path):
    page = np.pad(np.full((200, 200), 20, np.uint8), 100, constant_values=220)
    ttafit.Policy.load(VERSION_1_FIXTURES / "pages.json").save(tmp_path / "saved_again.json")
    for policy in (VERSION_1_FIXTURES / "pages.json", tmp_path / "saved_again.json"):
        np.testing.assert_array_equal(
            ttafit.binarize(page, policy=policy), ttafit.predict("pages", page, policy) == 255
        )


def test_dropout_has_probability_one_fifth_and_keeps_the_mean():
    torch.manual_seed(0)
    dropout, ones = AutoEncoder().down[0][-1], torch.ones(2, 32, 64, 64)
    output = dropout.train()(ones)
    np.testing.assert_allclose((output == 0).float().mean((0, 2, 3)), 0.2, atol=0.02)
    assert output.mean() == pytest.approx(1, abs=0.005) and torch.equal(dropout.eval()(ones), ones)


def test_training_from_one_patch_starts_from_the_meta_learned_weights(cli, tmp_path):
    page, test_page = create_page(2, DEGRADATIONS), create_page(4, DEGRADATIONS)
    PIL.Image.fromarray(page.image).save(tmp_path / "page.png")
    PIL.Image.fromarray(page.get_label()).save(tmp_path / "label.png")
    command = ("train", "--images", tmp_path / "page.png", "--labels", tmp_path / "label.png", "--patches", 1)

    def train_and_score(name, *options):
        assert "Trained on 1 patch" in cli(*command, "--out", tmp_path / name, *options).out
        paper = ttafit.binarize(test_page.image, model=tmp_path / name / "model.toml", tta="random", views=2)
        return compute_f_measure(~paper, test_page.ink)

    assert train_and_score("meta", "--steps", 25) > max(
        80, train_and_score("random", "--steps", 25, "--init", "random")
    )
    assert train_and_score("resumed", "--steps", 1, "--init", tmp_path / "meta" / "model.safetensors") > 80
    error = cli(*command, "--out", tmp_path / "bad", "--init", tmp_path / "page.png", status=2).err
    assert "page.png: cannot be loaded" in error
    (tmp_path / "meta" / "model.toml").write_text("model = 'mine.onnx'")
    assert "--force" in cli(*command, "--out", tmp_path / "meta", status=2).err
