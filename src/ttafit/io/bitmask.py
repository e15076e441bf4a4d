"""Overlapping structures as one integer per voxel, whose bit k is set inside structure k."""

import numpy as np

from ttafit.core.image import Array
from ttafit.io.labels import IGNORE_INDEX


def pack_channels(targets: Array) -> Array:
    """Return the combinations of (slices, K, H, W) `targets`, with `IGNORE_INDEX` where any channel has it."""
    combinations = np.zeros(targets[:, 0].shape, np.int16 if targets.shape[1] < 16 else np.int64)
    for bit in range(targets.shape[1]):
        combinations |= (targets[:, bit] > 0).astype(combinations.dtype) << bit
    combinations[(targets == IGNORE_INDEX).any(1)] = IGNORE_INDEX
    return combinations


def select_structure(combinations: Array, bit: int) -> Array:
    """Return the boolean mask of structure `bit`."""
    return (combinations > 0) & (combinations >> bit & 1 > 0)


def flatten_bitmask(combinations: Array) -> Array:
    """Return for display the number, from 1, of the smallest structure at each voxel."""
    masks = [select_structure(combinations, bit) for bit in range(int(combinations.max()).bit_length())]
    indices = np.minimum(combinations, 0)
    for number, mask in sorted(enumerate(masks, 1), key=lambda entry: -np.count_nonzero(entry[1])):
        indices[mask] = number
    return indices
