"""Renders a `ComparisonResult` as one HTML file without external resources.

Each section is a template in `templates/sections/`, which `templates/report.html` includes.
"""

import base64
import io
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import jinja2
import PIL.Image

from ttafit.evaluation.measurement import QUANTITY_TITLES, format_size
from ttafit.policy.description import describe_policy
from ttafit.reporting.display import get_class_color
from ttafit.reporting.figures import encode_png, plot_volumes, scores_figure
from ttafit.reporting.montage import EncodedMontage
from ttafit.reporting.results import MIN_DICE_LOSS, ComparisonResult, compute_agreement
from ttafit.reporting.summary import compute_verdict, describe_methods

REPORT_SIGNATURE = b'name="generator" content="ttafit"'
_MAX_VOLUME_PLOTS = 6


def render_template(template_name: str, **context: Any) -> bytes:
    """Render a template of this package with escaping, and with the filters `png_url`, `jpeg_url` and `size`."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "png_url": lambda figure: _encode_data_url(encode_png(figure), "png"),
        "jpeg_url": _encode_jpeg_url,
        "size": format_size,
    }
    return environment.get_template(template_name).render(context).encode(errors="xmlcharrefreplace")


def render_report(result: ComparisonResult, title: str) -> bytes:
    review_order = {item.name: index for index, item in enumerate(result.review_items)}
    cases = sorted(result.cases, key=lambda case: review_order.get(case.name, len(review_order)))
    class_sizes = {label: result.get_sizes(label) for label in result.label_values[1:]}
    largest_labels = sorted(class_sizes, key=lambda label: -sum(map(sum, class_sizes[label].values())))
    return render_template(
        "report.html",
        title=title,
        result=result,
        model_name=Path(result.model_name).name,
        verdict=compute_verdict(result),
        legend={label: get_class_color(index) for index, label in enumerate(result.label_values) if index},
        median_files=_encode_files(result.median_case.key_slice),
        scores_figure=scores_figure(result) if result.labeled_cases else None,
        min_dice_loss=MIN_DICE_LOSS,
        quantity_title=QUANTITY_TITLES[result.quantity],
        class_sizes=class_sizes,
        volume_figures={label: plot_volumes(result, label) for label in sorted(largest_labels[:_MAX_VOLUME_PLOTS])},
        cases=cases,
        cases_by_name={case.name: case for case in cases},
        flagged_names={item.name for item in result.review_items if item.reasons},
        viewer_data=[
            asdict(case.montage) | {"files": _encode_files(case.montage), "name": case.name, "dice": case.dice}
            for case in cases
        ],
        policy_sections=describe_policy(result.policy),
        methods=describe_methods(result),
        compute_median=median,
        compute_agreement=compute_agreement,
    )


def _encode_files(montage: EncodedMontage) -> dict[str, str]:
    return {key: _encode_data_url(data, "jpeg" if key == "image" else "png") for key, data in montage.files.items()}


def _encode_jpeg_url(image: PIL.Image.Image) -> str:
    buffer = io.BytesIO()
    image.convert("RGB").save(buffer, "JPEG", quality=85, subsampling=0)
    return _encode_data_url(buffer.getvalue(), "jpeg")


def _encode_data_url(content: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
