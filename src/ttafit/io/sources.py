"""Files, directories and arrays as one list of named cases, each read on demand."""

import mimetypes
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePath
from typing import Any, Literal

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.core.mask_array import MaskArray
from ttafit.io import dicom_index
from ttafit.io.base import ReadOptions
from ttafit.io.dicom_index import DicomInstance
from ttafit.io.formats import is_dicom, read_pages, split_suffix

type Images = Any
"""A file, a directory, an array, a tensor or an `Image`, or a list of them."""

# Unsupported image files are listed too, so that each is rejected by name and none is skipped silently.
_UNSUPPORTED_SUFFIXES = (
    *(".djvu", ".heic", ".heif", ".jxl", ".exr", ".dng", ".psd", ".img", ".img.gz", ".mgh", ".mgz", ".mnc"),
    *(".gipl", ".vtk", ".par", ".mrc", ".czi", ".lif", ".lsm", ".nd2", ".oib", ".ims", ".svs", ".ndpi", ".mrxs"),
)
_CHANNEL_PATTERN = re.compile(r"(.+)_(\d{4})")


@dataclass(frozen=True, eq=False)
class ImageSource:
    """One case: an `array`, or one entry of `paths` per channel.

    Attributes:
        name: The path of the case below the directory that the user passed.
        slice_paths: For each entry of `paths`, the files of its DICOM series. Empty for other formats.
        series_uid: The DICOM series of an image, or the series that a SEG or RTSTRUCT refers to.
    """

    name: PurePath
    paths: tuple[Path, ...] = ()
    array: Any = None
    slice_paths: tuple[tuple[Path, ...], ...] = ()
    series_uid: str = ""

    @property
    def source_name(self) -> str:
        return str(self.paths[0] if self.paths else self.name)

    @property
    def case_name(self) -> str:
        return split_suffix(self.name.as_posix())[0]

    @property
    def has_name(self) -> bool:
        """Whether `name` comes from a file, and not from the position of an array in a list."""
        return bool(self.paths or _get_predicted_name(self.array))

    @property
    def file_paths(self) -> list[Path]:
        return [path for paths in self.slice_paths for path in paths] or list(self.paths)

    @property
    def size_in_bytes(self) -> int:
        array = self.array.pixels if isinstance(self.array, Image) else self.array
        return sum(path.stat().st_size for path in self.file_paths if path.exists()) + getattr(array, "nbytes", 0)

    def get_page_name(self, number: int) -> str:
        return self.case_name + (f" page {number}" if number > 1 else "")

    def make_absolute(self) -> "ImageSource":
        """Return this case with absolute paths, for a process that has another working directory."""
        slice_paths = tuple(tuple(map(Path.absolute, paths)) for paths in self.slice_paths)
        return replace(self, paths=tuple(map(Path.absolute, self.paths)), slice_paths=slice_paths)

    def read_pages(
        self,
        *,
        as_mask: bool = False,
        channels: int | None = None,
        as_volume: bool = False,
        reference: Image | None = None,
    ) -> Iterator[Image]:
        """Yield the image, or each page of a multi-page file. The parameters are the fields of `ReadOptions`."""
        if isinstance(self.array, Image):
            yield self.array
            return
        if masks := _list_predicted_pages(self.array):
            yield from (mask.to_image() for mask in masks)
            return
        if not self.paths:
            yield Image.from_array(self.array, channels=channels, name=str(self.name))
            return
        options = ReadOptions(as_mask, channels if len(self.paths) == 1 else 1, as_volume, reference)
        slice_paths = self.slice_paths or [()] * len(self.paths)
        readers = [read_pages(path, options, paths) for path, paths in zip(self.paths, slice_paths, strict=True)]
        for page, *other_pages in zip_pages(readers, self.paths):
            if other_pages:
                planes = [page.pixels, *(other_page.align_to_grid(page).pixels for other_page in other_pages)]
                page = replace(page, pixels=np.concatenate(planes, 1), independent_channels=True)
            if page.independent_channels and (page.channel_count, channels) == (3, 1):
                raise InputError(
                    f"{page.source_name}: it has 3 channels that are not RGB, and the model takes 1. "
                    "Save the channel that the model was trained on as a separate file."
                )
            yield page


def _list_predicted_pages(array: object) -> list[MaskArray]:
    """Return the pages of one result of `predict`, or nothing if `array` is any other value."""
    pages: list[Any] = array if isinstance(array, list) else [array]
    return pages if all(isinstance(page, MaskArray) and page.has_grid for page in pages) else []


def _get_predicted_name(array: object) -> str | None:
    return next((page.case_name for page in _list_predicted_pages(array)), None)


def zip_pages(readers: Sequence[Iterator[Image]], source_names: Sequence[object]) -> Iterator[list[Image]]:
    """Yield the corresponding pages of several files. Raises `InputError` if their page counts differ."""
    while pages := [page for reader in readers if (page := next(reader, None))]:
        if len(pages) < len(readers):
            names = " and ".join(map(str, source_names))
            raise InputError(f"{names} have different numbers of pages. Save them with the same pages.")
        yield pages


def is_single_image(images: Images) -> bool:
    return not Path(images).is_dir() if isinstance(images, str | os.PathLike) else not isinstance(images, list | tuple)


def collect_sources(
    images: Images, *, role: str = "image", channels: int | None = None, skip: Path | None = None
) -> list[ImageSource]:
    """Return the cases in `images` in argument order, with each directory searched recursively and sorted by name.

    `role` names the input in messages; any role but "image" selects DICOM SEG and RTSTRUCT files, if there are any.
    `channels` is the model's channel count, and `skip` a directory to exclude. Raises `InputError` if there is no case.
    """
    finder = _SourceFinder(role, skip and skip.resolve())
    items = images if isinstance(images, list | tuple) else [images]
    sources: dict[object, ImageSource] = {}  # Keyed by file, so that a repeated file or a glob of slices counts once.
    for number, item in enumerate(items, 1):
        if isinstance(item, str | os.PathLike):
            for source in finder.find_sources(Path(item)):
                sources.setdefault(source.file_paths[0].absolute(), source)
        elif isinstance(item, ImageSource):
            sources[number] = item
        else:
            sources[number] = ImageSource(PurePath(_get_predicted_name(item) or f"{role} {number}"), array=item)
    if not sources and items:
        raise InputError(f"{items[0]}: this DICOM file contains no {role}. Pass the directory of the series.")
    if not sources:
        raise InputError(f"No {role}s were passed. Pass at least one file, directory or array.")
    return _join_channels(_disambiguate_names(list(sources.values())), channels or 1)


type _SourceType = Literal["file", "dicom_image", "dicom_label"]


class _SourceFinder:
    """Lists the cases at a path. It reads the DICOM headers of each directory once."""

    def __init__(self, role: str, skipped_directory: Path | None) -> None:
        self._role, self._skipped_directory = role, skipped_directory
        self._list_dicom_images: Callable[[Path], list[ImageSource]] = cache(
            lambda directory: _create_image_sources(directory, dicom_index.index_directory(directory))
        )

    def find_sources(self, path: Path) -> list[ImageSource]:
        if not path.exists():
            raise InputError(f"{path}: no such file or directory. Check the path of the {self._role}.")
        if not path.is_dir():
            return [replace(source, name=_get_base_name(source.name)) for source in self._find_file_sources(path)]
        sources_by_kind: dict[_SourceType, list[ImageSource]] = defaultdict(list)
        for kind, source in self._walk_directory(path):
            sources_by_kind[kind].append(source)
        dicom_sources = sources_by_kind["dicom_image"]
        if self._role != "image" and sources_by_kind["dicom_label"]:
            dicom_sources = _name_after_series(sources_by_kind["dicom_label"], dicom_sources)
        if not (sources := sorted(sources_by_kind["file"] + dicom_sources, key=lambda source: source.name)):
            raise InputError(f"{path}: this directory contains no {self._role}s. docs/files.md lists the formats.")
        return [
            replace(source, name=_get_base_name(path) if source.name == path else source.name.relative_to(path))
            for source in sources
        ]

    def _find_file_sources(self, path: Path) -> list[ImageSource]:
        if not is_dicom(path):
            return [ImageSource(path, (path,))]
        instance = dicom_index.read_instance(path)
        if instance.is_label and self._role != "image":
            return [_create_label_source(instance)]
        if instance.is_label or instance.content == "other":
            return []
        if instance.orientation is None and instance.content != "damaged":
            return [ImageSource(path, (path,), series_uid=instance.series_uid)]
        return [source for source in self._list_dicom_images(path.parent) if path in source.file_paths]

    def _walk_directory(self, directory: Path) -> Iterator[tuple[_SourceType, ImageSource]]:
        instances = []
        for path in sorted(directory.iterdir()):
            if path.name.startswith("."):
                continue
            if path.is_dir():
                target = path.resolve()
                is_cycle = directory.resolve().is_relative_to(target)
                yield from () if is_cycle or target == self._skipped_directory else self._walk_directory(path)
            elif is_dicom(path):
                instances.append(dicom_index.read_instance(path))
            elif _has_image_suffix(path):
                yield "file", ImageSource(path, (path,))
        yield from (("dicom_image", source) for source in _create_image_sources(directory, instances))
        yield from (("dicom_label", _create_label_source(instance)) for instance in instances if instance.is_label)


def _has_image_suffix(path: Path) -> bool:
    if split_suffix(path.name)[1] or path.name.lower().endswith(_UNSUPPORTED_SUFFIXES):
        return True
    return (mimetypes.guess_type("file" + path.suffix)[0] or "").startswith("image/")


def _get_base_name(path: PurePath) -> PurePath:
    return PurePath(path.name if path.name not in ("", "..") else Path(path).resolve().name)


def _create_image_sources(directory: Path, instances: Sequence[DicomInstance]) -> list[ImageSource]:
    """Name the only volume after `directory`, each of several series after itself, and a single file after itself."""
    cases = dicom_index.group_images(instances)
    volumes = list(filter(dicom_index.is_volume, cases))
    sources, name_counts = [], Counter[str]()
    for case in cases:
        name = path = case[0].path
        if volumes == [case]:
            name = path = directory
        elif len(case) > 1:
            name_counts[series_name := case[0].series_name] += 1
            name = directory / (series_name + (f"_{name_counts[series_name]}" if name_counts[series_name] > 1 else ""))
        slice_paths = (tuple(instance.path for instance in case),)
        sources.append(ImageSource(name, (path,), slice_paths=slice_paths, series_uid=case[0].series_uid))
    return sources


def _create_label_source(instance: DicomInstance) -> ImageSource:
    return ImageSource(instance.path, (instance.path,), series_uid=instance.referenced_series_uid)


def _name_after_series(labels: list[ImageSource], images: list[ImageSource]) -> list[ImageSource]:
    """A label that is exported with its series gets the name of that series, as the prediction does."""
    counts = Counter(image.series_uid for image in images)
    names = {image.series_uid: image.name for image in images if image.series_uid and counts[image.series_uid] == 1}
    return [replace(label, name=names.get(label.series_uid, label.name)) for label in labels]


def _disambiguate_names(sources: list[ImageSource]) -> list[ImageSource]:
    """Files of one name, as from the glob `*/scan.nii`, are named by their paths below the common directory."""
    if (
        len({source.name for source in sources}) != 1
        or len(sources) == 1
        or not all(source.paths for source in sources)
    ):
        return sources
    root = os.path.commonpath([source.paths[0].absolute() for source in sources])
    return [replace(source, name=source.paths[0].absolute().relative_to(root)) for source in sources]


def _join_channels(sources: list[ImageSource], channel_count: int) -> list[ImageSource]:
    """Join `case_0000`, `case_0001`... if there are exactly `channel_count` of them, and each has one channel."""
    if channel_count == 1:
        return sources
    groups: dict[object, dict[int, ImageSource]] = defaultdict(dict)
    for source in sources:
        match = _CHANNEL_PATTERN.fullmatch(source.case_name) if len(source.paths) == 1 else None
        key = (match[1], split_suffix(source.name.name)[1], source.paths[0].parent) if match else source
        groups[key][int(match[2]) if match else 0] = source
    joined_sources = []
    for group in groups.values():
        if sorted(group) == list(range(channel_count)) and _has_one_channel(group[0]):
            members = [group[index] for index in range(channel_count)]
            name = PurePath(group[0].case_name.removesuffix("_0000") + split_suffix(group[0].name.name)[1])
            paths = tuple(member.paths[0] for member in members)
            slice_paths = tuple(paths for member in members for paths in member.slice_paths)
            joined_sources.append(replace(group[0], name=name, paths=paths, slice_paths=slice_paths))
        else:
            joined_sources += group.values()
    return joined_sources


def _has_one_channel(source: ImageSource) -> bool:
    image = read_first_image([source])
    return image is None or image.channel_count == 1


def read_first_image(sources: Sequence[ImageSource]) -> Image | None:
    """Return the first page of the first readable case. Unreadable cases are reported when they are processed."""
    for source in sources:
        with suppress(InputError):
            return next(source.read_pages())
    return None
