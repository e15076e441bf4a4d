"""The package as a user installs and imports it."""

import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import toys
from hatchling.builders.wheel import WheelBuilder

from ttafit.cli import create_parser

ROOT = Path(__file__).parents[1]


def run_python(*arguments, **options):
    process = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process


def test_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    (wheel_path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel_path) as wheel:
        wheel.extractall(tmp_path / "site")
        data_files = [path for path in (ROOT / "src").rglob("*.*") if path.suffix != ".pyc"]
        assert {path.relative_to(ROOT / "src").as_posix() for path in data_files} <= set(wheel.namelist())
    process = run_python("-m", "ttafit", "demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    before, after = map(float, re.search(r"other 8 scans: ([\d.]+) before, ([\d.]+) after", process.stdout).groups())
    assert "synthetic" in process.stdout and before < 0.7 and after > 0.85
    assert all(line.endswith("%") for line in process.stderr.splitlines())
    assert toys.read_image(tmp_path / "ttafit-demo" / "demo.png").std() > 20
    assert (tmp_path / "ttafit-demo" / "report.html").exists()


def test_demo_rejects_a_directory_with_other_files(cli, tmp_path):
    (tmp_path / "policy.json").write_text("mine")
    assert "not written by the demo" in cli("demo", "--out", tmp_path, status=2).err


def test_importing_changes_no_process_state():
    code = """
import gc, logging, os, warnings
import matplotlib, numpy, PIL.Image, torch

def get_state():
    return (
        dict(os.environ), gc.get_threshold(), logging.root.handlers[:], PIL.Image.MAX_IMAGE_PIXELS, numpy.geterr(),
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_rng_state().tolist(), repr(matplotlib.rcParams),
    )

before = get_state()
from ttafit import *
assert fit and get_state() == before
"""
    run_python("-c", code)


@pytest.mark.parametrize("code", ["ttafit.cli.create_parser()", "ttafit.evaluate, ttafit.measure"])
def test_commands_without_a_model_do_not_import_pytorch(code):
    run_python("-c", f"import sys, ttafit.cli; {code}; assert 'torch' not in sys.modules")


def test_every_option_has_help_text():
    commands = create_parser()._subparsers._group_actions[0].choices
    actions = [(name, action) for name, parser in commands.items() for action in parser._actions]
    assert len(actions) > 100 and not [(name, action.dest) for name, action in actions if not action.help]
