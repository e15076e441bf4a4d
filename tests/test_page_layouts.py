"""`binarize` on pages that contests do not contain."""

import numpy as np
import PIL.Image
import pytest
import skimage.data
from binarization_figure import create_example_page
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from matplotlib.cbook import get_sample_data
from PIL import ImageDraw, ImageFont
from scipy import ndimage
from synthetic_pages import DEGRADATIONS, FONT_DIRECTORY, create_page

import ttafit
from ttafit.documents.layout import find_layout_regions
from ttafit.documents.morphology import dilate_array, erode_array
from ttafit.documents.page_statistics import estimate_text_size, is_negative, select_zoom
from ttafit.metrics.documents import compute_f_measure

PAPER, INK = 225, 30


def draw_text(shape, text, font_size, position=(30, 20), font_name="DejaVuSans-Bold.ttf"):
    page = PIL.Image.new("1", shape[::-1])
    ImageDraw.Draw(page).text(position, text, 1, ImageFont.truetype(FONT_DIRECTORY / font_name, font_size))
    return np.array(page)


def simulate_scan(page):
    levels = np.where(page, INK, PAPER) if page.dtype == bool else page
    noise = np.random.default_rng(0).normal(0, 3, page.shape)
    return (ndimage.gaussian_filter(1.0 * levels, 0.7) + noise).clip(0, 255).astype(np.uint8)


def predict_ink(image, **options):
    return ~ttafit.binarize(image, **options)


@pytest.mark.parametrize("dpi", [150, 300, 600, 1200])
@pytest.mark.parametrize("is_inverted", [False, True])
def test_text_is_black_on_white_at_any_resolution_and_polarity(dpi, is_inverted):
    page = create_page(2, ("shadow",), (dpi * 2 // 3, dpi * 4 // 3), font_size=dpi // 6)
    assert compute_f_measure(predict_ink(255 - page.image if is_inverted else page.image), page.ink) > 85


@pytest.mark.parametrize("font_size", [100, 160, 420])
def test_headline_is_solid_and_the_small_print_is_kept(font_size):
    headline = draw_text((600, 800), "Bold", font_size, (30, 0))
    small_print = draw_text(
        (600, 800), "Printed for the proprietors at the office\n" * 3, 30, (30, 460), "DejaVuSans.ttf"
    )

    ink = predict_ink(simulate_scan(headline | small_print))

    assert compute_f_measure(ink[:450], headline[:450]) > 95
    assert compute_f_measure(ink[450:], small_print[450:]) > 82


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("block", [np.s_[60:170, 15:620], np.s_[60:115, :]], ids=["block", "full-bleed bar"])
def test_reverse_video_text_becomes_black_on_white(block, is_inverted):
    text = np.zeros((440, 640), bool)
    for top in range(12, 400, 55):
        text |= draw_text(text.shape, "Departures for the island", 38, (30, top), "DejaVuSans.ttf")
    page = text.copy()
    page[block] = ~text[block]

    ink = predict_ink(simulate_scan(page ^ is_inverted))

    assert compute_f_measure(ink[block], text[block]) > 85 and compute_f_measure(ink, text) > 85


@pytest.mark.parametrize("border", [[(60, 0), (45, 110)], [(12, 12), (12, 12)], [(0, 0), (0, 500)]])
def test_graphics_are_kept_and_borders_are_not(border):
    page = draw_text((480, 640), "The arms of the borough", 36, font_name="DejaVuSerif.ttf")
    rows, columns = np.ogrid[:480, :640]
    graphics = np.hypot(rows - 240, columns - 150) < 110
    graphics[120:360, 320:590] = graphics[400:420, 40:600] = graphics[440:446, 40:600] = True

    ink = predict_ink(simulate_scan(np.pad(page | graphics, border, constant_values=True)))

    assert ink[np.pad(graphics, border)].mean() > 0.99
    assert ink[np.pad(np.zeros_like(page), border, constant_values=True)].mean() < 0.02


def test_border_with_a_white_margin_outside_is_not_a_graphic():
    page = create_page(4, shape=(600, 600)).image
    page[8:-8, 6:26] = INK
    assert find_layout_regions(page) == []


@pytest.mark.parametrize("name", ["grace_hopper", "camera", "astronaut", "coffee", "chelsea"])
def test_photograph_keeps_its_shadows_and_highlights(name):
    source = (
        PIL.Image.open(get_sample_data(f"{name}.jpg"))
        if name == "grace_hopper"
        else PIL.Image.fromarray(getattr(skimage.data, name)())
    )
    photograph = np.asarray(source.convert("L").resize((300, 300))) * (PAPER / 255)
    page = np.where(draw_text((520, 560), "Plate the first", 36, (30, 440), "DejaVuSerif.ttf"), 1.0 * INK, PAPER)
    page[60:360, 120:420] = photograph

    ink = predict_ink(simulate_scan(page))[60:360, 120:420]

    low, high = np.percentile(photograph, [15, 85])
    assert ink[photograph < low].mean() > 0.95 and ink[photograph > high].mean() < 0.1


@pytest.mark.parametrize("level", [0, 20, 128, 200, 255])
@pytest.mark.parametrize("noise_std", [0, 4])
def test_blank_page_stays_blank(level, noise_std):
    page = np.random.default_rng(0).normal(level, noise_std, (300, 330)).clip(0, 255).astype(np.uint8)
    assert not predict_ink(page).any()


@pytest.mark.parametrize("bed_level", [10, 255])
def test_blank_page_on_a_scanner_bed_stays_blank(bed_level):
    assert predict_ink(simulate_scan(np.pad(np.full((260, 200), 190), 130, constant_values=bed_level))).mean() < 0.002


@pytest.mark.parametrize("shape", [(1, 1), (3, 200), (31, 17)])
def test_page_smaller_than_a_tile(shape):
    assert ttafit.binarize(np.random.default_rng(0).integers(0, 256, shape, np.uint8)).shape == shape


@pytest.mark.parametrize("seed", range(10))
def test_degraded_text_is_not_rescaled_inverted_or_taken_for_graphics(seed):
    image = create_page(seed, DEGRADATIONS[seed % 3 :], (400, 700)).image
    assert not is_negative(image) and select_zoom(image) == 1
    assert find_layout_regions(image) == []


def test_degraded_small_print_below_a_headline_is_not_reduced():
    assert select_zoom(create_example_page()) == 1


@pytest.mark.parametrize("width", [3, 8, 20])
def test_text_size_of_rings(width):
    rows, columns = np.ogrid[:512, :512]
    radii = np.hypot(rows % 128 - 64, columns % 128 - 64)
    assert estimate_text_size(simulate_scan(np.abs(radii - 40) < width / 2)) == pytest.approx(
        (width, 80 + width), abs=1.5
    )


@given(
    arrays(st.sampled_from([np.uint8, bool]), array_shapes(min_dims=2, max_dims=2, max_side=20)),
    st.tuples(st.integers(0, 12), st.integers(0, 12)),
)
def test_morphology_matches_scipy(array, radius):
    size = 2 * np.array(radius) + 1
    np.testing.assert_array_equal(dilate_array(array, radius), ndimage.maximum_filter(array, size, mode="nearest"))
    np.testing.assert_array_equal(erode_array(array, radius), ndimage.minimum_filter(array, size, mode="nearest"))
