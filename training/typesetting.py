"""Random pages of text, rules, shapes and stamps, as 8-bit ink coverage."""

import math
import random
import string
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
from fontTools.ttLib import TTFont
from numpy.typing import NDArray
from PIL import ImageDraw, ImageFont

PAGE_SIZE = 1024
_LATIN_LETTERS = "eeeeeetttttaaaaoooiiiinnnnssssrrrhhhllddccuummfpgwybvkxjqzéüç"
_SCRIPT_RANGES = ((0x430, 0x450), (0x3B1, 0x3CA), (0x5D0, 0x5EB), (0x627, 0x63B), (0x915, 0x93A))


class TypesetPages(NamedTuple):
    text_pages: list[NDArray[np.uint8]]
    stamps: list[NDArray[np.uint8]]


@cache
def read_code_points(font_path: Path) -> frozenset[int]:
    with TTFont(font_path, lazy=True) as font:
        return frozenset(font.getBestCmap())


def select_alphabet(font_path: Path, rng: random.Random) -> str:
    """Return the Latin letters of the font, or the letters of another script that it covers."""
    code_points = read_code_points(font_path)
    scripts = ["".join(map(chr, range(*bounds))) for bounds in _SCRIPT_RANGES if bounds[0] in code_points]
    latin = "".join(letter for letter in _LATIN_LETTERS if ord(letter) in code_points)
    return rng.choice(scripts) if scripts and (not latin or rng.random() < 0.2) else latin


def generate_line(alphabet: str, character_count: int, rng: random.Random) -> str:
    words: list[str] = []
    while sum(map(len, words)) < character_count:
        word = "".join(rng.choices(string.digits if rng.random() < 0.06 else alphabet, k=rng.randint(1, 9)))
        words.append((word.title() if rng.random() < 0.2 else word) + rng.choice([""] * 30 + [*",,,...;:-!?')"]))
    return " ".join(words)


def draw_shape(draw: ImageDraw.ImageDraw, top: int, rng: random.Random) -> int:
    """Draw a rule, a table, a frame or a small solid shape at row `top`, and return its height."""
    left, line_width, height = rng.randint(0, 500), rng.randint(2, 7), rng.randint(20, 110)
    right = left + rng.randint(250, 1000)
    match rng.randrange(4):
        case 0:
            draw.line([left, top + 8, right, top + 8], 255, line_width)
            return 16
        case 1:
            for column in range(left, right, cell_width := rng.randint(90, 300)):
                draw.rectangle([column, top, column + cell_width, top + height], outline=255, width=line_width // 2 + 1)
        case 2:
            draw.ellipse([left, top, left + rng.randint(20, 300), top + height], outline=255, width=line_width)
        case _:
            for column in range(left, right, 3 * height):
                draw.regular_polygon((column, top + height // 2, height // 2), rng.choice([3, 4, 5, 40]), fill=255)
    return height


def render_text_page(font_paths: Sequence[Path], seed: int) -> NDArray[np.uint8]:
    """Render paragraphs of 14 to 90 pixels per em, headlines of up to 420, and shapes."""
    rng, page = random.Random(seed), PIL.Image.new("L", (PAGE_SIZE, PAGE_SIZE))
    draw, top = ImageDraw.Draw(page), 0
    bold_paths = [path for path in font_paths if "Bold" in path.name or "Black" in path.name]
    while top < PAGE_SIZE:
        is_headline = rng.random() < 0.2
        font_size = round(math.exp(rng.uniform(*map(math.log, (90, 420) if is_headline else (16, 90)))))
        font_path = rng.choice(bold_paths if is_headline and rng.random() < 0.6 else font_paths)
        font, alphabet = ImageFont.truetype(font_path, font_size), select_alphabet(font_path, rng)
        line_height = round(font_size * (rng.uniform(0.95, 1.2) if is_headline else rng.uniform(1.05, 1.7)))
        left, is_uppercase = rng.choice([-20, -20, rng.randint(0, 300)]), rng.random() < (0.6 if is_headline else 0.08)
        for _ in range(1 if is_headline else rng.randint(2, 8)):
            line = generate_line(alphabet, round(rng.choice([1, 1, 1, rng.random()]) * 2200 / font_size) + 1, rng)
            draw.text((left, top), line.upper() if is_uppercase else line, 255, font)
            top += line_height
        top += rng.choice([5, 10, 30, 120])
        if rng.random() < 0.2:
            top += draw_shape(draw, top, rng) + 10
    return np.array(page)


def render_stamp(font_paths: Sequence[Path], seed: int) -> NDArray[np.uint8]:
    """Render an oval or rectangular frame around three lines of capitals."""
    rng, page = random.Random(seed), PIL.Image.new("L", (PAGE_SIZE // 2, PAGE_SIZE // 2))
    draw, font_path = ImageDraw.Draw(page), rng.choice(font_paths)
    lines = [generate_line(select_alphabet(font_path, rng), 6, rng)[:9].upper() for _ in range(3)]
    font = ImageFont.truetype(font_path, rng.randint(24, 40))
    draw.multiline_text((256, 256), "\n".join(lines), 255, font, anchor="mm", align="center")
    draw_frame = rng.choice([draw.ellipse, draw.rectangle])
    for inset in range(0, rng.choice([1, 15]), 14):
        draw_frame([90 + inset, 140 + inset, 422 - inset, 372 - inset], outline=255, width=rng.randint(3, 8))
    return np.array(page)


def typeset_pages(font_directory: Path, page_count: int) -> TypesetPages:
    """Render `page_count` text pages, and an eighth as many stamps, in the fonts below `font_directory`."""
    font_paths = sorted(font_directory.rglob("*.[ot]tf"))
    with ProcessPoolExecutor() as executor:
        return TypesetPages(
            list(executor.map(partial(render_text_page, font_paths), range(page_count))),
            list(executor.map(partial(render_stamp, font_paths), range(page_count // 8 + 1))),
        )
