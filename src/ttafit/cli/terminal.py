"""Progress and messages go to standard error, results to standard output."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ttafit.core.messages import format_count
from ttafit.core.progress import ProgressCallback

if TYPE_CHECKING:
    from ttafit.inference.cohort import CohortResult

_MAX_LISTED_CASES = 10


def print_message(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback that draws a bar on a terminal, and otherwise prints a line every 25%."""
    if not sys.stderr.isatty():
        printed_steps: set[tuple[str, int]] = set()

        def print_progress(stage: str, fraction: float) -> None:
            if (step := (stage, int(4 * fraction))) not in printed_steps:
                printed_steps.add(step)
                print_message(f"{stage}: {fraction:.0%}")

        yield print_progress
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as ProgressBar

    with ProgressBar(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("Starting", total=1)
        yield lambda stage, fraction: bar.update(task, description=escape(stage), completed=fraction)


def print_table(rows: Sequence[Mapping[str, str]]) -> None:
    """The first column is text, and the others are numbers."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        print(name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, others, strict=True)), sep="  ")


def print_cohort_result(result: CohortResult, output_directory: str) -> int:
    """Print the finished, low-quality and failed cases, and return the exit status."""
    skipped = sum(case.skipped for case in result.done)
    print(
        f"Done: {len(result.done)} of {format_count(len(result.cases), 'case')}, in {output_directory}"
        + (f"; {skipped} were up to date." if skipped else ".")
    )
    if low_quality_cases := result.low_quality:
        names = ", ".join(
            f"{case.name} ({f'{case.quality:.2f}' if case.quality else 'empty'})"
            for case in low_quality_cases[:_MAX_LISTED_CASES]
        )
        remainder = (
            f", and {len(low_quality_cases) - _MAX_LISTED_CASES} more"
            if len(low_quality_cases) > _MAX_LISTED_CASES
            else ""
        )
        print_message(f"Review these first (estimated quality): {names}{remainder}.")
    return print_failures([str(case.error) for case in result.failed])


def print_failures(failures: Sequence[str]) -> int:
    """Print each message to standard error, and return the exit status."""
    for failure in failures:
        print_message(f"failed: {failure}")
    return 1 if failures else 0
