"""The examples and links in the docs, and the examples in the docs of version 0.1.0."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import toys

from ttafit.transforms.base import TRANSFORMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/fixtures/version1/examples/*.md"))


def format_page_id(path):
    return str(path.relative_to(ROOT))


def list_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=format_page_id)
def test_links_resolve(path):
    for name, anchor in re.findall(r"\]\(([^)#: ]*)#?([^): ]*)\)", path.read_text()):
        target = path.parent / name if name else path
        assert target.exists() and (not anchor or anchor in list_anchors(target)), f"{name}#{anchor}"


@pytest.mark.parametrize("path", PAGES + RELEASED_PAGES, ids=format_page_id)
def test_examples_run(path, cli, card, cohort, tmp_path, monkeypatch):
    """Code blocks run on the files that the docs describe, with a small budget and one exported view."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(TRANSFORMS, "_entries", dict(TRANSFORMS._entries))  # An example registers a transform.
    monkeypatch.setattr("ttafit.fitting.SearchMethod.default_budget", 30)
    monkeypatch.setattr("ttafit.fitting.SearchMethod.resumed_budget", 30)
    for name, source in {"scans": cohort.images, "truth": cohort.labels}.items():
        shutil.copytree(source, name)
    shutil.copytree(cohort.labels, "labels", ignore=lambda _, names: set(names) - {"case0.png"})
    shutil.copy(card.with_name("toy.onnx"), "model.onnx")
    shutil.copy(cohort.policy, "policy.json")
    toys.write_card("model.toml", model="model.onnx", **toys.KEYS)
    torch.manual_seed(0)  # The examples create networks with random weights.
    namespace = {"network": toys.create_network()}
    for language, file_name, code in re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", path.read_text(), re.S | re.M):
        if file_name:
            Path(file_name).write_text(code)
        elif language == "python":
            exec(code, namespace)
        elif language == "console":
            for line in re.findall(r"^\$ ttafit (.*)", code.replace("\\\n", ""), re.MULTILINE):
                cli(*shlex.split(line, comments=True), *["--views", "1"] * line.startswith("export"))


def test_api_reference_is_current():
    expected = runpy.run_path(ROOT / "docs" / "generate_api.py")["render_reference"]()
    assert (ROOT / "docs" / "api.md").read_text() == expected, "Run `make docs`."
