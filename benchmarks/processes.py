"""Timing whole processes."""

import subprocess
import sys
from itertools import cycle, islice
from pathlib import Path

from protocol import Task

TTAFIT = (sys.executable, "-m", "ttafit")
# A child's peak memory starts at its parent's, so a small process in between starts it.
_LAUNCHER = """
import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
"""


def measure_process(*arguments: object) -> tuple[float, float]:
    """Return the seconds and the peak memory in gigabytes."""
    process = subprocess.run([sys.executable, "-c", _LAUNCHER, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    seconds, memory = map(float, process.stdout.split())
    return seconds, memory


def copy_cohort(task: Task, count: int, directory: Path) -> tuple[Path, Path]:
    """Return directories of `count` images and labels: the task's test cases, repeated if there are too few."""
    for kind in ("images", "labels"):
        (directory / kind).mkdir(parents=True)
        for index, path in enumerate(islice(cycle(task.list_files(kind)[3:]), count)):
            (directory / kind / f"case{index:03}{''.join(path.suffixes)}").write_bytes(path.read_bytes())
    return directory / "images", directory / "labels"
