"""The figures of a `ComparisonResult`, as Matplotlib figures."""

import io
import textwrap
import warnings
from typing import Any

import numpy as np
import PIL.Image
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ttafit.core.errors import InputError
from ttafit.evaluation.measurement import QUANTITY_TITLES
from ttafit.reporting.overlays import blend_mask
from ttafit.reporting.results import ComparisonResult, compute_agreement

_STYLES: dict[str, Any] = {"before": ("#8a8f98", "s"), "after": ("#0072B2", "o")}
"""The colour and the marker of each stage."""
_MAX_NAMED_CASES = 40
_MAX_NAME_LENGTH = 24


def scores_figure(study: ComparisonResult) -> Figure:
    """Plot each labelled case's Dice before and after. Cases that the policy was fitted on have hollow markers.

    Raises:
        InputError: No case has a label.
    """
    if not (cases := sorted(study.labeled_cases, key=lambda case: case.dice["before"])):
        raise InputError("No case has a label, so there are no scores to plot. Pass `labels` to `report`.")
    has_names, rows = len(cases) <= _MAX_NAMED_CASES, np.arange(len(cases))
    figure = Figure((5.2, 1.3 + 0.22 * len(cases) if has_names else 4.5), layout="constrained")
    axes, scores = figure.subplots(), {stage: [case.dice[stage] for case in cases] for stage in _STYLES}
    axes.hlines(rows, scores["before"], scores["after"], "#c9ced6", linewidth=1.5 if has_names else 0.4)
    paired = study.get_paired_scores()
    for index, (stage, (color, marker)) in enumerate(_STYLES.items()):
        face_colors = ["white" if case.is_fitted else color for case in cases]
        size = 36 if has_names else 9
        axes.scatter(scores[stage], rows, size, face_colors, marker=marker, edgecolors=color, zorder=3, clip_on=False)
        axes.plot([], [], marker, color=color, label=f"{stage} (mean {paired.means[index]:.3f})" if paired else stage)
        if paired:
            axes.axvline(paired.means[index], color=color, linestyle="--", linewidth=1)
    if any(case.is_fitted for case in cases):
        axes.plot([], [], "o", color=_STYLES["after"][0], markerfacecolor="white", label="fitted on")
    names = [_shorten_name(case.name) for case in cases] if has_names else []
    axes.set_yticks(rows if has_names else [], names, parse_math=False, fontsize=9)
    axes.set_xlim(max(0, min(scores["before"] + scores["after"]) - 0.1), 1)
    _finish_axes(axes, "Dice", "" if has_names else "cases, by their Dice before")
    return figure


def plot_volumes(study: ComparisonResult, label: int | None = None) -> Figure:
    """Plot the sizes of the class with the value `label`, by default the first foreground class.

    With held-out labels, this is a Bland-Altman plot: the solid lines are the biases, and the dashed ones the 95%
    limits of agreement after adaptation. Without them, it plots each case's size after against its size before.

    Raises:
        InputError: `label` is not a foreground class.
    """
    label = study.label_values[1] if label is None else label
    if label not in study.label_values[1:]:
        raise InputError(f"label={label} is not a foreground class. Pass one of {list(study.label_values[1:])}.")
    sizes, unit = study.get_sizes(label), QUANTITY_TITLES[study.quantity]
    figure = Figure((4.2, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.set_title(_shorten_name(study.get_class_name(label)), parse_math=False, fontsize=11)
    if "label" not in sizes:
        limit = 1.05 * max(sizes["before"] + sizes["after"]) or 1
        axes.plot([0, limit], [0, limit], color="#c9ced6", label="no change")
        axes.scatter(sizes["before"], sizes["after"], 22, _STYLES["after"][0], zorder=3, clip_on=False, label="case")
        axes.set(xlim=(0, limit), ylim=(0, limit))
        _finish_axes(axes, f"{unit} before", f"{unit} after")
        return figure
    axes.axhline(0, color="black", linewidth=0.6)
    for stage, (color, marker) in _STYLES.items():
        means, differences = np.add(sizes[stage], sizes["label"]) / 2, np.subtract(sizes[stage], sizes["label"])
        axes.scatter(means, differences, 22, color, marker=marker, zorder=3, label=stage)
        agreement = compute_agreement(sizes[stage], sizes["label"])
        axes.axhline(agreement.bias, color=color, linewidth=1.2)
        for limit in agreement.limits if agreement.limits and stage == "after" else ():
            axes.axhline(limit, color=color, linestyle="--", linewidth=1)
    _finish_axes(axes, f"mean of mask and label, {unit}", f"mask minus label, {unit}")
    return figure


def steps_figure(study: ComparisonResult, view: int | None = None) -> Figure:
    """Plot the model's input after each transform of a view, above its output. `view` is a view number, from 1.

    Raises:
        InputError: The steps of that view were not rendered.
    """
    if (steps := study.steps.get(view or min(study.steps, default=0))) is None:
        raise InputError(f"view={view}: the report has no steps for this view. It has those of {list(study.steps)}.")
    figure = Figure((1.7 * len(steps), 4.2), layout="constrained")
    for step, column in zip(steps, figure.subplots(2, len(steps), squeeze=False).T, strict=True):
        column[0].set_title(textwrap.fill(step.description, 22), fontsize=8)
        for axes, image in zip(column, (step.model_input, step.overlay), strict=True):
            axes.imshow(image.convert("RGB"))
            axes.axis("off")
    return figure


def before_and_after(study: ComparisonResult, count: int = 5) -> Figure:
    """Plot the baseline's mask, the policy's mask and the label of the first `count` cases that were not fitted on."""
    cases = ([case for case in study.cases if not case.is_fitted] or study.cases)[:count]
    stages = [stage for stage in ("before", "after", "label") if any(stage in case.key_slice.files for case in cases)]
    figure = Figure((1.9 * len(cases) + 0.4, 2.1 * len(stages)), layout="constrained")
    grid = figure.subplots(len(stages), len(cases), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    for stage, row in zip(stages, grid, strict=True):
        row[0].set_ylabel(stage, fontsize=12)
        for case, axes in zip(cases, row, strict=True):
            title = f"Dice {case.dice[stage]:.2f}" if stage in case.dice else _shorten_name(case.name)
            axes.set_title(title, fontsize=10, parse_math=False)
            if stage in (files := case.key_slice.files):
                axes.imshow(blend_mask(*(PIL.Image.open(io.BytesIO(files[key])) for key in ("image", stage))))
    return figure


def encode_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The report's tables have the full names.
        figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()


def _finish_axes(axes: Axes, x_title: str, y_title: str) -> None:
    axes.set(xlabel=x_title, ylabel=y_title)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(
        loc="outside lower center", ncols=3, frameon=False, fontsize=9, columnspacing=1, handletextpad=0.3
    )


def _shorten_name(name: str) -> str:
    printable = name.encode(errors="replace").decode()
    return printable if len(printable) <= _MAX_NAME_LENGTH else "…" + printable[1 - _MAX_NAME_LENGTH :]
