"""Matching of labels with images, by DICOM reference or by name."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.io.sources import ImageSource, zip_pages

type Pairs = list[tuple[ImageSource, ImageSource]]
type Tokens = tuple[str, ...]
type Names = dict[ImageSource, Tokens]

_WORD_PATTERN = re.compile(r"[^\W_]+")
_LETTERS_OR_DIGITS_PATTERN = re.compile(r"\d+|[^\W\d_]+")
_FIRST_CHANNEL_TOKEN = "0000"


def match_labels(images: Sequence[ImageSource], labels: Sequence[ImageSource]) -> Pairs:
    """Return each of `images` that has a label, in order, with that label.

    Arrays, and a single image with a single label, are paired in order. Raises `InputError` if a match is ambiguous.
    """
    if len(images) == len(labels) == 1 or not all(source.has_name for source in (*images, *labels)):
        if len(images) != len(labels):
            raise InputError(f"Arrays are paired in order: expected {len(images)} labels, and got {len(labels)}.")
        return list(zip(images, labels, strict=True))
    # Where labels lie among the images, each has its own name, which must not take precedence over its image's.
    label_paths = {label.paths[0].absolute() for label in labels if label.paths}
    other_images = [image for image in images if not image.paths or image.paths[0].absolute() not in label_paths]
    pairs = _match_names(other_images, labels) if 0 < len(other_images) < len(images) else []
    return pairs or _match_names(images, labels)


def _match_names(images: Sequence[ImageSource], labels: Sequence[ImageSource]) -> Pairs:
    label_by_image: dict[ImageSource, ImageSource] = {}
    for candidates in _generate_candidates(images, labels):
        used_labels = set(label_by_image.values())
        pairs = [
            (image, label) for image, label in candidates if image not in label_by_image and label not in used_labels
        ]
        _check_unique(pairs)
        label_by_image.update(pairs)
        if len(label_by_image) == min(len(images), len(labels)):
            break
    if not label_by_image and len(images) == len(labels) and not all(source.paths for source in (*images, *labels)):
        return list(zip(images, labels, strict=True))  # Results of `predict`, whose names match no label.
    return [(image, label_by_image[image]) for image in images if image in label_by_image]


def _generate_candidates(images: Sequence[ImageSource], labels: Sequence[ImageSource]) -> Iterator[Pairs]:
    """Yield the pairs that each rule proposes, strictest first, so that a looser rule never takes a matched file."""
    references = _join_on_key(images, labels, lambda source: source.series_uid or source)
    # One series can be several cases, such as the views of a mammogram, and one series can have several labels.
    yield _drop_ambiguous(references)
    yield _join_on_key(images, labels, _get_name)
    yield _join_on_key(images, labels, lambda source: _get_name(source).casefold())
    words, parts = (partial(_tokenize, pattern=pattern) for pattern in (_WORD_PATTERN, _LETTERS_OR_DIGITS_PATTERN))
    yield _match_constant_affixes(words(images), words(labels))
    yield _match_extended_names(words(images), words(labels))
    yield _match_constant_affixes(parts(images), parts(labels))
    yield references
    image_names, label_names = words(images, base_name=True), words(labels, base_name=True)
    yield _drop_ambiguous(_match_constant_affixes(image_names, label_names))
    yield _drop_ambiguous(_match_extended_names(image_names, label_names))
    # Sibling directories of a data set, such as training/ and test/, can have different affixes.
    label_directories = _group_by_directory(label_names)
    yield [
        pair
        for directory, names in _group_by_directory(image_names).items()
        if directory in label_directories and len(names) > 1
        for pair in _match_constant_affixes(names, label_directories[directory])
    ]


def _get_name(source: ImageSource) -> str:
    return unicodedata.normalize("NFC", source.case_name)


def _tokenize(sources: Sequence[ImageSource], pattern: re.Pattern[str], base_name: bool = False) -> Names:
    names = (_get_name(source).casefold() for source in sources)
    tokens = (tuple(pattern.findall(name.rpartition("/")[2] if base_name else name)) for name in names)
    return dict(zip(sources, tokens, strict=True))


def _group_by_directory(names: Names) -> dict[object, Names]:
    groups: dict[object, Names] = defaultdict(dict)
    for source, tokens in names.items():
        groups[source.name.parent][source] = tokens
    return groups


def _join_on_key(
    images: Iterable[ImageSource],
    labels: Iterable[ImageSource],
    get_image_key: Callable[[ImageSource], Hashable],
    get_label_key: Callable[[ImageSource], Hashable] | None = None,
) -> Pairs:
    labels_by_key = defaultdict(list)
    for label in labels:
        labels_by_key[(get_label_key or get_image_key)(label)].append(label)
    return [(image, label) for image in images for label in labels_by_key.get(get_image_key(image), ())]


def _match_constant_affixes(image_names: Names, label_names: Names) -> Pairs:
    """Return the most pairs that result from removing one prefix and suffix from all images, and one from all labels.

    Among equally many pairs, the shortest affixes win. If those are not unique, there is no match.
    """
    best_score, best_pairs = (0, 0), set[frozenset[tuple[ImageSource, ImageSource]]]()
    for (image_affixes, image_keys), (label_affixes, label_keys) in itertools.product(
        _strip_affixes(image_names), _strip_affixes(label_names)
    ):
        common_keys = set(image_keys.values()) & set(label_keys.values())
        if not common_keys or any(map(_differ_in_number_only, image_affixes, label_affixes)):
            continue
        score = (len(common_keys), sum(len(token) for key in common_keys for token in key))
        if score >= best_score:
            pairs = frozenset(_join_on_key(image_keys, label_keys, image_keys.__getitem__, label_keys.__getitem__))
            best_score, best_pairs = score, (best_pairs if score == best_score else set()) | {pairs}
    return list(best_pairs.pop()) if len(best_pairs) == 1 else []


def _strip_affixes(names: Names) -> list[tuple[tuple[Tokens, Tokens], Names]]:
    """Return each (prefix, suffix) that all `names` share, with the non-empty remainders."""
    all_tokens, shortest = list(names.values()), min(names.values(), key=len)
    prefix_length, suffix_length = (_count_common_tokens([tokens[::step] for tokens in all_tokens]) for step in (1, -1))
    return [
        (
            (shortest[:start], shortest[len(shortest) - end :]),
            {source: tokens[start : len(tokens) - end] for source, tokens in names.items()},
        )
        for start, end in itertools.product(range(prefix_length + 1), range(suffix_length + 1))
        if start + end < len(shortest)
    ]


def _count_common_tokens(names: Sequence[Tokens]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*names, strict=False)))


def _differ_in_number_only(first_affix: Tokens, second_affix: Tokens) -> bool:
    """Return true for `patient1` and `patient2_gt`: such affixes identify different cases, not different roles."""
    first_parts, second_parts = (
        _LETTERS_OR_DIGITS_PATTERN.findall(" ".join(affix)) for affix in (first_affix, second_affix)
    )
    differences = (pair for pair in zip(first_parts, second_parts, strict=False) if pair[0] != pair[1])
    return all(part.isdigit() for part in next(differences, ("",)))


def _match_extended_names(image_names: Names, label_names: Names) -> Pairs:
    """Return the pairs in which one name is the other plus words that are not numbers, such as `x` and `x_mask`."""
    image_names = {
        source: tokens[:-1] if tokens[1:][-1:] == (_FIRST_CHANNEL_TOKEN,) else tokens
        for source, tokens in image_names.items()
    }
    pairs = [(image, label) for label, image in _find_longest_stems(label_names, image_names)]
    return pairs + [pair for pair in _find_longest_stems(image_names, label_names) if pair not in set(pairs)]


def _find_longest_stems(names: Names, stems: Names) -> Pairs:
    sources_by_stem = defaultdict(list)
    for source, tokens in stems.items():
        sources_by_stem[tokens].append(source)
    pairs = []
    for source, tokens in names.items():
        while len(tokens) > 1 and tokens not in sources_by_stem and not tokens[-1].isdigit():
            tokens = tokens[:-1]
        pairs += [(source, stem_source) for stem_source in sources_by_stem.get(tokens, ())]
    return pairs


def _group_matches(pairs: Pairs) -> dict[tuple[int, ImageSource], list[ImageSource]]:
    partners = defaultdict(list)
    for image, label in pairs:
        partners[0, image].append(label)
        partners[1, label].append(image)
    return partners


def _drop_ambiguous(pairs: Pairs) -> Pairs:
    partners = _group_matches(pairs)
    return [(image, label) for image, label in pairs if len(partners[0, image]) == len(partners[1, label]) == 1]


def _check_unique(pairs: Pairs) -> None:
    for (_, source), partners in _group_matches(pairs).items():
        if len(partners) > 1:
            names = " and ".join(sorted(partner.source_name for partner in partners))
            raise InputError(f"{source.source_name} matches {names}, so it cannot be paired. Pass only one of them.")


def read_labeled_pages(
    image: ImageSource,
    label: ImageSource,
    *,
    as_mask: bool = False,
    channels: int | None = None,
    as_volume: bool = False,
) -> Iterator[tuple[str, Image, Image]]:
    """Yield the name of each page of `image`, the page, and its label on the same grid.

    The keywords apply to `image`, and are those of `ImageSource.read_pages`. Raises `InputError` if the grids differ.
    """
    pages = image.read_pages(as_mask=as_mask, channels=channels, as_volume=as_volume)
    first_page = next(pages)
    masks = label.read_pages(as_mask=True, as_volume=first_page.shape[0] > 1, reference=first_page)
    first_mask = next(masks)
    if first_mask.shape[0] > 1 and not first_page.is_volume:  # Only the label declares the stack to be a volume.
        first_page = next(pages := image.read_pages(as_mask=as_mask, channels=channels, as_volume=True))
    readers = [itertools.chain([first_page], pages), itertools.chain([first_mask], masks)]
    for number, (page, mask) in enumerate(zip_pages(readers, [image.source_name, label.source_name]), 1):
        if as_mask and page.segments:
            page = _pad_to_cover(page, mask)
        yield image.get_page_name(number), page, mask.align_to_grid(page, allow_subgrid=True)


def _pad_to_cover(prediction: Image, label: Image) -> Image:
    """Restore the empty slices that a DICOM SEG or a cropped segmentation omits, as far as `label` extends."""
    label = label.reorient(prediction.axes)
    if prediction.affine is None or label.affine is None or (start := label.find_start_index(prediction)) is None:
        return prediction
    return prediction.pad(np.maximum(-start, 0), np.maximum(start + label.shape - prediction.shape, 0))
