"""The conversions that all tabular results share."""

import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from ttafit.core.extras import import_extra
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.io.csv_writer import encode_csv


class TabularResult(ABC):
    """A result that converts to rows, a DataFrame and a CSV file."""

    csv_signature: ClassVar[bytes]
    """Part of the header, which identifies an earlier file of the same type."""

    @abstractmethod
    def to_rows(self) -> list[dict[str, Any]]:
        """Return one dictionary per row."""

    def to_dataframe(self) -> Any:
        """Return the rows as a `pandas.DataFrame`.

        Raises:
            InputError: pandas is not installed.
        """
        return import_extra("pandas", "pandas", "to_dataframe").DataFrame(self.to_rows())

    def to_csv(self, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Write the rows to `path`.

        Raises:
            InputError: `path` is not writable, or is a file of another type and `force` is False.
        """
        self.check_csv_path(path, force=force)
        write_atomically(Path(path), encode_csv(self.to_rows()))

    @classmethod
    def check_csv_path(cls, path: str | os.PathLike[str], *, force: bool = False) -> None:
        """Raise the `InputError` that `to_csv` would raise for an existing `path`, before any work is done."""
        check_output_path(Path(path), cls.csv_signature, "table", force=force)
