"""Prediction of a cohort into a directory. An invalid file fails alone, and an interrupted run resumes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path

from ttafit.core.errors import InputError, ModelError, TtafitError
from ttafit.core.execution import get_thread_count, iterate_parallel
from ttafit.core.progress import ProgressCallback
from ttafit.inference.cluster import Cluster, WorkerLostError
from ttafit.inference.page_results import PageResults
from ttafit.inference.predictor import Predictor, PreparedImage
from ttafit.io.csv_writer import encode_csv
from ttafit.io.output_directory import QUALITY_TABLE_PATH, OutputDirectory
from ttafit.io.segments import create_segments
from ttafit.io.sources import ImageSource
from ttafit.tasks.quality import compute_quality_threshold

_CASES_PER_COMMAND = 16
_MAX_CONSECUTIVE_MODEL_FAILURES = 3
_SMALL_FILE_BYTES, _LARGE_FILE_BYTES = 2**17, 2**24

type SourceResult = PageResults | TtafitError
"""The result of each page of a source, or the reason that it failed."""


@dataclass(frozen=True)
class CaseResult:
    """A case's mask file and quality estimate, or its `error`. It is `skipped` if an earlier run completed it."""

    name: str
    path: Path | None = None
    quality: float = 0.0
    skipped: bool = False
    error: TtafitError | None = None


@dataclass(frozen=True)
class CohortResult:
    """The `cases` of a run into a directory, each with its `name`, mask `path`, `quality` estimate or `error`."""

    cases: list[CaseResult]

    @property
    def done(self) -> list[CaseResult]:
        return [case for case in self.cases if not case.error]

    @property
    def failed(self) -> list[CaseResult]:
        return [case for case in self.cases if case.error]

    @property
    def low_quality(self) -> list[CaseResult]:
        """The cases to review first, lowest quality estimate first."""
        threshold = compute_quality_threshold([case.quality for case in self.done])
        return sorted((case for case in self.done if case.quality < threshold), key=lambda case: case.quality)


def _group_sources(predictor: Predictor, sources: Sequence[ImageSource]) -> list[tuple[ImageSource, ...]]:
    return list(batched(sources, _CASES_PER_COMMAND if predictor.model.backend.capabilities.requires_files else 1))


def predict_sources(predictor: Predictor, sources: Sequence[ImageSource]) -> Iterator[SourceResult]:
    """Yield each source's result in order, computed in this process."""
    capabilities, groups = predictor.model.backend.capabilities, _group_sources(predictor, sources)
    max_bytes = max((source.size_in_bytes for source in sources), default=0)
    prefetch_count = 0 if len(groups) < 2 or (max_bytes > _LARGE_FILE_BYTES and capabilities.device == "cpu") else 2
    if capabilities.is_thread_safe:
        prefetch_count = prefetch_count and (get_thread_count() if max_bytes < _SMALL_FILE_BYTES else prefetch_count)
        return chain.from_iterable(iterate_parallel(partial(_predict_group, predictor), groups, prefetch_count))
    # The model runs on the calling thread, while the pool reads the next cases.
    readers = iterate_parallel(partial(_prefetch_group, predictor), groups, prefetch_count)
    return chain.from_iterable(map(partial(_predict_group, predictor), groups, readers))


def _read_group(predictor: Predictor, group: Sequence[ImageSource]) -> list[Iterator[PreparedImage]]:
    channels, as_volume = predictor.model.channels, predictor.model.spatial_dims == 3
    return [map(predictor.prepare_image, source.read_pages(channels=channels, as_volume=as_volume)) for source in group]


def _prefetch_group(predictor: Predictor, group: Sequence[ImageSource]) -> list[Iterator[PreparedImage]] | None:
    """Read the first page of each source. An error recurs, and is reported, when the group is predicted."""
    with suppress(TtafitError, MemoryError):
        return [chain(list(islice(pages, 1)), pages) for pages in _read_group(predictor, group)]
    return None


def _predict_group(
    predictor: Predictor, group: Sequence[ImageSource], files: list[Iterator[PreparedImage]] | None = None
) -> list[SourceResult]:
    """The sources share the model's calls. After a failure the group is halved, so that the error names its case."""
    files = files or _read_group(predictor, group)
    try:
        if len(group) == 1:
            return [PageResults(predictor.predict_images([page])[0] for page in files[0])]
        pages = list(map(list, files))
        results = iter(predictor.predict_images(list(chain.from_iterable(pages))))
        return [PageResults(islice(results, len(file))) for file in pages]
    except TtafitError as error:
        if len(group) > 1:
            return [
                result for half in batched(group, (len(group) + 1) // 2) for result in _predict_group(predictor, half)
            ]
        return [ModelError(f"{group[0].source_name}: {error}") if isinstance(error, ModelError) else error]
    except MemoryError:
        return [InputError(f"{source.source_name}: it does not fit in memory. Crop or split it.") for source in group]


def _predict_on_cluster(
    predictor: Predictor, groups: Sequence[Sequence[ImageSource]], cluster: Cluster
) -> Iterator[tuple[ImageSource, SourceResult]]:
    """Yield each source with its result, in the order of completion."""
    absolute_groups = [[source.make_absolute() for source in group] for group in groups]
    suspect_sources: list[ImageSource] = []
    for index, results in cluster.iterate_completed(_predict_group, predictor, absolute_groups):
        group = groups[index]
        if isinstance(results, WorkerLostError) and len(group) > 1:
            suspect_sources += group
        elif isinstance(results, TtafitError):
            yield from ((source, type(results)(f"{source.source_name}: {results}")) for source in group)
        else:
            yield from zip(group, results, strict=True)
    if suspect_sources:
        yield from _predict_on_cluster(predictor, [[source] for source in suspect_sources], cluster)


def run_cohort(
    predictor: Predictor,
    sources: Sequence[ImageSource],
    directory: OutputDirectory,
    cluster: Cluster | None,
    progress: ProgressCallback,
) -> CohortResult:
    """Write a mask for each source that `directory` lacks. Raise the first error if no case is done."""
    results: dict[ImageSource, CaseResult] = {}

    def write_masks(pending: Sequence[ImageSource]) -> bool:
        """Return whether every file had the same content already."""
        all_unchanged, failure_count = True, 0
        predicted = (
            _predict_on_cluster(predictor, _group_sources(predictor, pending), cluster)
            if cluster
            else zip(pending, predict_sources(predictor, pending), strict=True)
        )
        # Masks are encoded on the pool while a GPU predicts the next case.
        for (source, result), (case_result, is_unchanged) in iterate_parallel(
            lambda pair: (pair, _write_case(predictor, *pair, directory)),
            predicted,
            2 * (predictor.model.device != "cpu"),
        ):
            results[source] = case_result
            all_unchanged &= is_unchanged
            is_model_failure = isinstance(result, ModelError) and not isinstance(result, WorkerLostError)
            failure_count = failure_count + 1 if is_model_failure else 0
            progress("Predicting", len(results) / len(sources))
            if failure_count >= _MAX_CONSECUTIVE_MODEL_FAILURES:
                raise ModelError(f"Stopped, as the model failed {failure_count} times in a row. {result}")
        return all_unchanged

    progress("Predicting", 0.0)
    notes = {source: directory.find_completion_note(source, predictor.configuration_hash) for source in sources}
    qualities = {source: float(note) for source, note in notes.items() if note}
    # A server or a function can change while its card stays the same, so one complete case is predicted again.
    verification_case = max(qualities, key=qualities.__getitem__, default=None)
    if (
        verification_case
        and qualities[verification_case]
        and write_masks([verification_case])
        and results[verification_case].quality == qualities[verification_case]
    ):
        for source, quality in qualities.items():
            results[source] = CaseResult(source.case_name, directory.get_mask_path(source), quality, skipped=True)
    write_masks([source for source in sources if source not in results])
    cohort = CohortResult([results[source] for source in sources])
    if not cohort.done:
        error = cohort.failed[0].error or InputError()
        raise type(error)(f"{error}{' All other cases failed too.' * (len(sources) > 1)}")
    if predictor.uncertainty:
        low_quality = set(cohort.low_quality)
        rows = [{"name": case.name, "quality": case.quality, "doubtful": case in low_quality} for case in cohort.done]
        directory.write(directory.path / QUALITY_TABLE_PATH, encode_csv(rows))
    return cohort


def _write_case(
    predictor: Predictor, source: ImageSource, result: SourceResult, directory: OutputDirectory
) -> tuple[CaseResult, bool]:
    """Return the case's result, and whether its files had the same content already."""
    try:
        if isinstance(result, TtafitError):
            raise result
        quality = round(min(filter(None, result.qualities), default=0.0), 4)
        masks, model = iter(result.masks), predictor.model
        if directory.requires_segments:
            is_multilabel = model.card.task == "multilabel"
            masks = (create_segments(mask, model.labels or (), model.card.class_names, is_multilabel) for mask in masks)
        files = [masks, iter(result.uncertainty_maps)] if result.uncertainty_maps else [masks]
        is_unchanged = directory.write_case(source, files, predictor.configuration_hash, str(quality))
        return CaseResult(source.case_name, directory.get_mask_path(source), quality), is_unchanged
    except TtafitError as error:
        return CaseResult(source.case_name, error=error), False
