"""`predict` and `predict_case`."""

import os
from functools import partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, overload

from ttafit.api.classification import predict_classes, reject_options
from ttafit.api.predictor_factory import Preset, create_predictor
from ttafit.core.errors import InputError, TtafitError
from ttafit.core.image import Array
from ttafit.core.mask_array import MaskArray
from ttafit.core.progress import ProgressCallback, ignore_progress
from ttafit.evaluation.classification import ClassificationResult
from ttafit.inference.cluster import open_cluster
from ttafit.inference.cohort import CohortResult, predict_sources, run_cohort
from ttafit.inference.compatibility import check_mask_support
from ttafit.inference.predictor import CasePrediction
from ttafit.io.output_directory import OutputDirectory, lock_output_directory
from ttafit.io.sources import Images, collect_sources, is_single_image, read_first_image
from ttafit.models.loading import ModelSource, load_model
from ttafit.policy.policy import PolicySource
from ttafit.policy.schema import AggregationMode

type Masks = Array | list[Array] | list[Array | list[Array]]


class PredictOptions(TypedDict, total=False):
    """The keywords of `predict`, other than `out`."""

    format: str | None
    tta: Preset | None
    merge: AggregationMode | None
    views: int | None
    seed: int
    workers: int | None
    scheduler: str | None
    uncertainty: bool
    exploit: int | None
    any_model: bool
    one_bit: bool
    force: bool
    progress: ProgressCallback


@overload
def predict(
    model: ModelSource,
    images: Images,
    policy: PolicySource | None = None,
    *,
    out: str | os.PathLike[str],
    **options: Unpack[PredictOptions],
) -> CohortResult | Any: ...
@overload
def predict(
    model: ModelSource,
    images: Images,
    policy: PolicySource | None = None,
    *,
    out: None = None,
    **options: Unpack[PredictOptions],
) -> Masks | Any: ...
def predict(
    model: ModelSource,
    images: Images,
    policy: PolicySource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    format: str | None = None,
    tta: Preset | None = None,
    merge: AggregationMode | None = None,
    views: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    scheduler: str | None = None,
    uncertainty: bool = False,
    exploit: int | None = None,
    any_model: bool = False,
    one_bit: bool = False,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> CohortResult | Masks | ClassificationResult:
    """Segment images with the model alone, with a fitted policy, or with fixed augmentation.

    Args:
        model: A loaded model, or anything that `load_model` takes.
        images: Files, directories, or arrays of (H, W), (H, W, 3), (slices, H, W) or (slices, C, H, W).
        policy: A policy or its file.
        out: The directory to write masks to. A second run skips the cases that are complete.
        format: "nifti", "seg-nrrd" or "dicom-seg", in place of each image's own format. Requires `out`.
        tta: Augmentation that needs no policy.
        merge: How views are aggregated, in place of the policy's mode.
        views: Use only the first `views` views. For `tta="random"`, their number; 16 by default.
        seed: The seed of random views.
        workers: The number of local worker processes. Requires `out`.
        scheduler: The address of a Dask scheduler. Requires `out`.
        uncertainty: Also write uncertainty maps and quality.csv. Requires `out`.
        exploit: The optimization steps per image of an OptTTA or SaGTTA policy; 0 turns them off.
        any_model: Accept a policy that was fitted for another model.
        one_bit: Make boolean masks that are true for the background, as `binarize` does.
        force: Overwrite files that ttafit did not write.
        progress: Called with the stage and the completed fraction.

    Returns:
        With `out`, a `CohortResult`, which lists any case that failed. Without, an array of label values for one
        image, and a list of them for a list or a directory. The arrays keep their case names and spacing for
        `evaluate` and `measure`. For a classifier, a `ClassificationResult` with `names`, `labels` and
        `probabilities`, which `out` receives as predictions.csv.

    Raises:
        InputError: An input or option is invalid, or `policy` belongs to another model.
        ModelError: The model failed.
    """
    if out is None and (format or uncertainty or workers or scheduler):
        raise InputError("`format`, `uncertainty`, `workers` and `scheduler` require `out`. Or call `predict_case`.")
    loaded = load_model(model)
    sources = collect_sources(images, channels=loaded.channels, skip=Path(out) if out else None)
    build_predictor = partial(
        create_predictor,
        loaded,
        policy,
        read_reference=lambda: read_first_image(sources),
        tta=tta,
        merge=merge,
        views=views,
        seed=seed,
        exploit=exploit,
        any_model=any_model,
        uncertainty=uncertainty,
        one_bit=one_bit,
    )
    if loaded.card.task == "classification":
        reject_options(format=format, uncertainty=uncertainty, binarize=one_bit)
        path = None if out is None else Path(out)
        return predict_classes(
            build_predictor, sources, path, workers=workers, scheduler=scheduler, force=force, progress=progress
        )
    if out is not None:
        with lock_output_directory(Path(out)):
            is_multilabel = loaded.card.task == "multilabel"
            directory = OutputDirectory(
                Path(out), sources, uncertainty=uncertainty, force=force, output_format=format, multilabel=is_multilabel
            )
            predictor = build_predictor()
            with open_cluster(workers, scheduler) as cluster:
                return run_cohort(predictor, sources, directory, cluster, progress)
    masks: list[Array | list[Array]] = []
    for source, result in zip(sources, predict_sources(build_predictor(), sources), strict=True):
        if isinstance(result, TtafitError):
            raise result
        case_name = source.case_name if source.has_name else None
        pages: list[Array] = [MaskArray.from_image(mask, case_name) for mask in result.masks]
        masks.append(pages[0] if len(pages) == 1 else pages)
        progress("Predicting", len(masks) / len(sources))
    return masks[0] if is_single_image(images) else masks


def predict_case(
    model: ModelSource,
    image: Images,
    policy: PolicySource | None = None,
    *,
    tta: Preset | None = None,
    merge: AggregationMode | None = None,
    views: int | None = None,
    seed: int = 0,
    exploit: int | None = None,
    any_model: bool = False,
) -> CasePrediction:
    """Return one image's `mask`, `quality` estimate and `uncertainty` map. The parameters are those of `predict`.

    Raises:
        InputError: `image` is not exactly one image, or as in `predict`.
        ModelError: The model failed.
    """
    loaded = load_model(model)
    check_mask_support(loaded, "`predict_case`")
    sources = collect_sources(image, channels=loaded.channels)
    pages = [
        page
        for source in sources
        for page in source.read_pages(channels=loaded.channels, as_volume=loaded.spatial_dims == 3)
    ]
    if len(pages) != 1:
        raise InputError(f"`predict_case` takes one image, not {len(pages)}. Call `predict` for more.")
    predictor = create_predictor(
        loaded,
        policy,
        read_reference=lambda: pages[0],
        tta=tta,
        merge=merge,
        views=views,
        seed=seed,
        exploit=exploit,
        any_model=any_model,
        uncertainty=True,
    )
    return predictor.predict_images([predictor.prepare_image(pages[0])])[0]
