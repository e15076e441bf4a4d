"""Policies, cards and trained models that a release stored must open whole and reproduce their masks."""

import json
from pathlib import Path

import pytest

import ttafit

FIXTURES = Path(__file__).parent / "fixtures" / "version1"
MANIFEST = json.loads((FIXTURES / "manifest.json").read_text())
POLICY_FILES = sorted({entry["policy"] for entry in MANIFEST} - {None})
VERSION_1_TAGS = """
    blur brightness class_bias colour contrast curve equalise gamma invert keep_frame mirror pixel_size quarter_turn
    resize_crop rotate shading sharpen shift standardise stretch zoom
"""


@pytest.mark.parametrize("entry", MANIFEST, ids=lambda entry: Path(entry["expected"]).name)
def test_version_1_files_reproduce_their_masks(entry, tmp_path):
    card = entry["card"] if entry["card"] == "pages" else FIXTURES / entry["card"]
    policy = entry["policy"] and FIXTURES / entry["policy"]

    ttafit.predict(card, FIXTURES / entry["image"], policy, out=tmp_path)

    (case,) = ttafit.evaluate(tmp_path, FIXTURES / entry["expected"], model=card).cases
    # The tolerance allows for rounding that differs between CPUs.
    assert case.classes and min(scores["dice"] for scores in case.classes.values()) > 0.998


def test_fixtures_cover_every_version_1_tag_and_field():
    policies = [json.loads((FIXTURES / name).read_text()) for name in POLICY_FILES]
    tags = {transform["transform"] for policy in policies for view in policy["views"] for transform in view}
    assert tags == set(VERSION_1_TAGS.split())
    assert {key for policy in policies for key, value in policy.items() if value} == set(policies[0])
