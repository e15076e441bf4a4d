"""The class of each image: from a CSV file, from one directory per class, or from Python values."""

import csv
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ttafit.core.errors import InputError
from ttafit.core.messages import format_exception, suggest_close_match
from ttafit.io.csv_writer import unescape_formula
from ttafit.io.formats import split_suffix
from ttafit.io.sources import ImageSource, collect_sources

type ClassLabels = Any
"""A CSV file with the columns `name` and `label`, a directory with one subdirectory per class, a mapping from names
to classes, or a sequence with one class per image. A class is a name or a label value. An empty one is no label."""


@dataclass(frozen=True)
class LabelMatch:
    """`classes` has the class index of each labelled image, by its index. `unmatched` names labels without an image."""

    classes: dict[int, int]
    unmatched: list[str]


def read_csv_rows(path: Path) -> list[dict[str, str]]:
    """Return the rows of a file with the columns `name` and `label`. Raise `InputError` for any other file."""
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = [[unescape_formula(cell) for cell in row] for row in csv.reader(file) if any(row)]
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(
            f"{path}: cannot be read as CSV ({format_exception(error)}). Pass a UTF-8 file with the columns name,label."
        ) from error
    header = [title.strip() for title in header]
    if not {"name", "label"} <= set(header):
        raise InputError(f"{path}: its first row is {','.join(header)[:80]!r}. It requires the columns name,label.")
    if malformed := next((row for row in rows if len(row) != len(header)), None):
        raise InputError(
            f"{path}: the row of {malformed[0]!r} has {len(malformed)} values, not {len(header)}. "
            "Quote values that contain a comma."
        )
    return [dict(zip(header, row, strict=True)) for row in rows]


def match_class_labels(
    names: Sequence[str], labels: ClassLabels, class_names: Sequence[str], values: Sequence[int] | None = None
) -> LabelMatch:
    """Pair `labels` with the image `names`. A class is one of `class_names`, or of `values`, by default 0, 1, 2...

    Raises:
        InputError: `labels` cannot be read, has an unknown class, or is ambiguous or contradictory for an image.
    """
    is_path = isinstance(labels, str | os.PathLike)
    if isinstance(labels, list | tuple) and labels and all(_is_label_path(value, class_names) for value in labels):
        source_name, entries = str(labels[0]), [entry for path in labels for entry in _read_labels(Path(path))]
    elif is_path or isinstance(labels, Mapping):
        source_name = str(labels) if is_path else "labels"
        entries = _read_labels(Path(labels)) if is_path else [(str(name), label) for name, label in labels.items()]
    elif len(labels) == len(names):
        source_name, entries = "labels", list(zip(names, labels, strict=True))
    else:
        raise InputError(
            f"There are {len(labels)} labels for {len(names)} images. Pass one each, or None for no label."
        )
    index_by_class = {str(value): index for index, value in enumerate(values or range(len(class_names)))}
    index_by_class |= {name: index for index, name in enumerate(class_names)}
    name_index, match = _NameIndex(names), LabelMatch({}, [])
    for name, label in entries:
        if not (text := "" if label is None else str(label.item() if hasattr(label, "item") else label).strip()):
            continue
        if (class_index := index_by_class.get(text)) is None:
            raise InputError(
                f"{source_name}: {name} has the class {text!r}, which the model lacks"
                f"{suggest_close_match(text, class_names)}. Correct it, or the card's `class_names`."
            )
        if len(indices := name_index.find_images(name)) > 1:
            first, second = (names[index] for index in indices[:2])
            raise InputError(f"{source_name}: {name} matches both {first} and {second}. Use the path below --images.")
        if not indices:
            match.unmatched.append(name)
        elif match.classes.setdefault(indices[0], class_index) != class_index:
            raise InputError(f"{source_name}: {names[indices[0]]} has two different classes. Remove one.")
    return match


def get_directory_classes(sources: Sequence[ImageSource], class_names: Sequence[str]) -> list[str | None]:
    """Return for each image the class that its directory is named after, or None if it is not in such a directory."""
    directories = [
        (*source.name.parts[:-1], *(path.absolute().parent.name for path in source.paths)) for source in sources
    ]
    classes = [next((name for name in reversed(names) if name in class_names), None) for names in directories]
    if not any(classes):
        return classes
    # Beside class directories, any other directory is probably a misspelt class, which must not pass unnoticed.
    return [name or next(iter(source.name.parts[:-1]), None) for name, source in zip(classes, sources, strict=True)]


def _is_label_path(value: object, class_names: Sequence[str]) -> bool:
    if isinstance(value, str) and value not in class_names:
        return value.lower().endswith(".csv") or "/" in value or (bool(value) and Path(value).exists())
    return isinstance(value, os.PathLike)


def _read_labels(path: Path) -> list[tuple[str, Any]]:
    if not path.is_dir():
        return [(row["name"], row["label"]) for row in read_csv_rows(path)]
    sources = collect_sources(path)
    return [(source.name.as_posix(), source.name.parent.name) for source in sources]


class _NameIndex:
    """Finds images by their name, without its suffix, or by a path that differs only in its leading directories."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            for variant in {name, split_suffix(name)[0]}:
                self._by_name[variant].append(index)
                for ending in _list_path_suffixes(variant):
                    self._by_ending[ending].append(index)

    def find_images(self, name: str) -> list[int]:
        if name in self._by_name:
            return self._by_name[name]
        full_name, *endings = _list_path_suffixes(name.strip().replace("\\", "/")) or [""]
        candidates = [self._by_ending.get(full_name), *map(self._by_name.get, endings)]
        return next(filter(None, candidates), [])


def _list_path_suffixes(name: str) -> list[str]:
    parts = PurePosixPath(name).parts
    return ["/".join(parts[start:]) for start in range(len(parts))]
