"""A directory of predictions that never overwrites a user's file, and records which cases are complete."""

import glob
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.io import dicom_seg, slicer
from ttafit.io.atomic import check_writable, make_write_error, write_atomically
from ttafit.io.formats import OUTPUT_SUFFIX_BY_TAG, encode, get_mask_suffix, is_dicom
from ttafit.io.sources import ImageSource

MANIFEST_NAME = ".ttafit-written"
UNCERTAINTY_DIRECTORY_NAME = "uncertainty"
QUALITY_TABLE_PATH = Path(UNCERTAINTY_DIRECTORY_NAME, "quality.csv")
_LOCK_NAME = ".ttafit-lock"
_PARTIAL_NAME = ".ttafit-partial"


@contextmanager
def lock_output_directory(directory: Path) -> Iterator[None]:
    """Reserve `directory` for this run. Raises `InputError` if it is not writable, or if another run holds it.

    The operating system releases the lock of a killed run. Directories that this creates are removed if left empty.
    """
    import filelock

    check_writable(directory / MANIFEST_NAME)
    with ExitStack() as stack:
        for path in reversed(
            list(itertools.takewhile(lambda path: not path.exists(), (directory, *directory.parents)))
        ):
            stack.callback(_remove_ignoring_errors, path.rmdir)
        try:
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(directory / _LOCK_NAME, blocking=False))
        except filelock.Timeout as error:
            raise InputError(
                f"{directory}: another ttafit run is writing to this directory. Wait for it, or pass another --out."
            ) from error
        except OSError as error:
            raise make_write_error(directory, error) from error
        # filelock rejects a lock on a deleted file, so deleting it before the release is safe.
        stack.callback(_remove_ignoring_errors, (directory / _LOCK_NAME).unlink)
        yield


def _remove_ignoring_errors(remove: Callable[[], None]) -> None:
    with suppress(OSError):
        remove()


class OutputDirectory:
    """The output paths of a run. Create and use it inside `lock_output_directory`.

    The manifest has a line for each written file: its digest, the digest of its inputs and configuration, and a note.
    """

    def __init__(
        self,
        directory: Path,
        sources: Sequence[ImageSource],
        *,
        uncertainty: bool = False,
        force: bool = False,
        output_format: str | None = None,
        multilabel: bool = False,
    ) -> None:
        """Name and check every output. Raises `InputError` if one is not writable, not unique or a user's file.

        With `uncertainty`, each case also has a map. `output_format` is a key of `OUTPUT_SUFFIX_BY_TAG`, or
        None for the format of each image. With `force`, files other than the inputs may be overwritten.
        """
        if output_format not in (None, *OUTPUT_SUFFIX_BY_TAG):
            raise InputError(f"format={output_format!r} is not valid. Pass one of {', '.join(OUTPUT_SUFFIX_BY_TAG)}.")
        self.path, self._force = directory, force
        self.requires_segments = output_format in (slicer.TAG, dicom_seg.TAG)
        self._input_paths = {path.resolve() for source in sources for path in source.file_paths}
        manifest_path = directory / MANIFEST_NAME
        lines = manifest_path.read_text("ascii", "replace").splitlines() if manifest_path.is_file() else []
        self._notes = {(row[0], row[1]): row[2] for line in lines if len(row := line.split(" ")) == 4}
        self._written_digests = {digest for digest, _ in self._notes}
        self._paths = {
            source: self._name_outputs(source, output_format, multilabel)[: 1 + uncertainty] for source in sources
        }
        source_by_path: dict[str, ImageSource] = {}
        for source, paths in self._paths.items():
            for path in paths:
                if (other_source := source_by_path.setdefault(str(path).casefold(), source)) is not source:
                    raise InputError(
                        f"{other_source.source_name} and {source.source_name} would both be written to {path}. "
                        "Rename one."
                    )
                self.check_overwrite(path)
        if uncertainty:
            self.check_overwrite(directory / QUALITY_TABLE_PATH)
        for path in {path.parent: path for paths in self._paths.values() for path in paths}.values():
            check_writable(path)

    def _name_outputs(self, source: ImageSource, output_format: str | None, multilabel: bool) -> list[Path]:
        if not source.paths:
            raise InputError(f"{source.name}: an array has no file name. Omit `out` to get its mask as an array.")
        try:
            default_suffix = get_mask_suffix(source.paths[0], multilabel=multilabel)
        except InputError:
            return []  # Reading fails with the same error, for this case only.
        if output_format == dicom_seg.TAG and not is_dicom(source.paths[0]):
            raise InputError(
                f"{source.source_name}: a DICOM SEG refers to DICOM images, and this is not DICOM. "
                "Pass another --format, or the original series."
            )
        suffix = OUTPUT_SUFFIX_BY_TAG[output_format] if output_format else default_suffix
        return [
            self.path / (source.case_name + suffix),
            self.path / UNCERTAINTY_DIRECTORY_NAME / (source.case_name + default_suffix),
        ]

    def check_overwrite(self, path: Path) -> None:
        """Raise `InputError` if writing `path` would overwrite an input, or a file that ttafit did not write."""
        if path.resolve() in self._input_paths:
            raise InputError(f"{path}: the prediction would replace this input. Pass another output directory.")
        if path.is_dir():
            raise InputError(f"{path}: this is a directory, so the prediction cannot be written. Pass another --out.")
        if path.is_file() and not self._force and _compute_digest(path.read_bytes()) not in self._written_digests:
            raise InputError(
                f"{path}: ttafit did not write this file, or it was edited since, and it would be replaced. "
                "Pass another output directory, or --force to overwrite it."
            )

    def get_mask_path(self, source: ImageSource) -> Path:
        return self._paths[source][0]

    def find_completion_note(self, source: ImageSource, configuration_hash: str) -> str | None:
        """Return the note of an earlier run that wrote all files of `source` with the same inputs and configuration."""
        paths = self._paths[source]
        if not paths or not all(path.is_file() for path in (*paths, *source.file_paths)):
            return None
        input_digest = _compute_input_digest(source, configuration_hash)
        notes = [self._notes.get((_compute_digest(path.read_bytes()), input_digest)) for path in paths]
        return None if None in notes else notes[0]

    def write_case(
        self, source: ImageSource, files: Iterable[Iterable[Image]], configuration_hash: str, note: str
    ) -> bool:
        """Write the pages of the mask and of the uncertainty map. Return true if all files had that content already."""
        input_digest, paths = _compute_input_digest(source, configuration_hash), self._paths[source]
        contents = [encode(pages, path) for path, pages in zip(paths, files, strict=True)]
        were_unchanged = [
            self.write(path, content, input_digest, note) for path, content in zip(paths, contents, strict=True)
        ]
        return all(were_unchanged)

    def write(self, path: Path, content: bytes, input_digest: str = "-", note: str = "-") -> bool:
        """Write `content` to `path`, and return true if the file had that content already."""
        previous_content = path.read_bytes() if path.is_file() else None
        try:  # The manifest is first, so that a killed run leaves no unlisted file. The full stop ends a whole line.
            self.path.mkdir(parents=True, exist_ok=True)
            with (self.path / MANIFEST_NAME).open("a", encoding="ascii") as manifest:
                manifest.write(f"\n{_compute_digest(content)} {input_digest} {note} .")
        except OSError as error:
            raise make_write_error(path, error) from error
        if previous_content == content:
            return True
        write_atomically(path, content, partial_name=_PARTIAL_NAME)
        is_segmentation = previous_content and path.name.endswith(dicom_seg.SUFFIXES)
        return bool(is_segmentation and dicom_seg.has_same_instance_uid(previous_content or b"", content))


def _compute_input_digest(source: ImageSource, configuration_hash: str) -> str:
    paths = [data_path for path in source.file_paths for data_path in _list_data_files(path)]
    signatures = [(str(path.resolve()), (status := path.stat()).st_size, status.st_mtime_ns) for path in paths]
    return _compute_digest(ascii((configuration_hash, signatures)).encode())


def _list_data_files(path: Path) -> list[Path]:
    has_detached_data = path.suffix.lower() in (".mhd", ".nhdr")
    return sorted(path.parent.glob(glob.escape(path.stem) + ".*")) if has_detached_data else [path]


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
