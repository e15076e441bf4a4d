"""`binarize`: `predict` with the bundled page model and 1-bit output."""

import os
from typing import Unpack, overload

from ttafit.api.predict import Masks, PredictOptions, predict
from ttafit.inference.cohort import CohortResult
from ttafit.io.sources import Images
from ttafit.models.loading import ModelSource
from ttafit.policy.policy import PolicySource


@overload
def binarize(
    pages: Images,
    *,
    model: ModelSource = ...,
    policy: PolicySource | None = ...,
    out: str | os.PathLike[str],
    **options: Unpack[PredictOptions],
) -> CohortResult: ...
@overload
def binarize(
    pages: Images,
    *,
    model: ModelSource = ...,
    policy: PolicySource | None = ...,
    out: None = ...,
    **options: Unpack[PredictOptions],
) -> Masks: ...
def binarize(
    pages: Images,
    *,
    model: ModelSource = "pages",
    policy: PolicySource | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Unpack[PredictOptions],
) -> CohortResult | Masks:
    """Convert scanned pages to black ink on white.

    Args:
        pages: Image files, PDF files, directories, or arrays of (H, W) or (H, W, 3).
        model: A model whose second class is the ink. The bundled model adapts to each page's resolution, polarity
            and layout.
        policy: A policy that was fitted for `model`, or its file.
        out: The directory for the 1-bit PNG, TIFF and PDF files.
        **options: The other keywords of `predict`.

    Returns:
        With `out`, a `CohortResult`. Without, boolean (H, W) arrays that are false for ink, nested as in `predict`.

    Raises:
        InputError: An input or option is invalid, or `model` has more than two classes.
        ModelError: The model failed.
    """
    options["one_bit"] = True
    return predict(model, pages, policy, out=out, **options)
