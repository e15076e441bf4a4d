"""Listing of predicted masks, and error handling per case."""

from collections.abc import Callable, Iterable, Sequence

from ttafit.core.errors import TtafitError
from ttafit.io.output_directory import UNCERTAINTY_DIRECTORY_NAME
from ttafit.io.sources import Images, ImageSource, collect_sources


def collect_predictions(predictions: Images) -> list[ImageSource]:
    """List the masks in `predictions`, without the uncertainty maps that `predict` writes beside them."""
    sources = collect_sources(predictions, role="prediction")
    return [source for source in sources if UNCERTAINTY_DIRECTORY_NAME not in source.name.parts[:-1]] or sources


def process_cases[Item, Result](
    process: Callable[[Item], Iterable[Result]], items: Sequence[Item]
) -> tuple[list[Result], list[str]]:
    """Return the results of `process` for all `items`, and one message per item that failed.

    Raises:
        TtafitError: there is no result at all. It is the error of the first item.
    """
    results: list[Result] = []
    errors = []
    for item in items:
        try:
            results.extend(process(item))
        except TtafitError as error:
            errors.append(error.with_traceback(None))  # A traceback would keep the case's arrays in memory.
    if errors and not results:
        raise errors[0]
    return results, [str(error) for error in errors]
