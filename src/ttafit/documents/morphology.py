"""Morphology of boolean and uint8 arrays (H, W) by rectangles. On whole pages it is many times faster than SciPy's."""

import numpy as np

from ttafit.core.image import Array

type Radius = int | tuple[int, int]


def dilate_array(array: Array, radius: Radius) -> Array:
    """Return the maximum within `radius` pixels along each axis."""
    for axis, axis_radius in enumerate(np.broadcast_to(radius, 2).tolist()):
        array = np.pad(array.swapaxes(0, axis), [(axis_radius, axis_radius), (0, 0)])
        covered_length, window_length = 1, 2 * axis_radius + 1
        while step := min(covered_length, window_length - covered_length):
            array, covered_length = np.maximum(array[step:], array[:-step]), covered_length + step
        array = array.swapaxes(0, axis)
    return array


def erode_array(array: Array, radius: Radius) -> Array:
    """Return the minimum within `radius` pixels along each axis."""
    return ~dilate_array(~array, radius)


def open_array(array: Array, radius: Radius) -> Array:
    return dilate_array(erode_array(array, radius), radius)
