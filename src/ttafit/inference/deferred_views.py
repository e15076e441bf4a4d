"""Views that are predicted only where the earlier views leave the label undecided.

Once views with half of the weight agree on the background, the others cannot outvote them.
"""

from collections.abc import Sequence

from ttafit.transforms import Flip, FlipSlices, Rotate90, View


def count_initial_views(views: Sequence[View], weights: Sequence[float], background_weight: float) -> int:
    """Return how many of the first `views` are predicted everywhere.

    A deferred view must not interpolate, so that it can map the mask of undecided voxels exactly.
    """
    for count in range(1, len(views)):
        transforms = (transform for view in views[count:] for transform in view.spatial_transforms)
        is_exact = all(isinstance(transform, Flip | FlipSlices | Rotate90) for transform in transforms)
        if is_exact and background_weight * sum(weights[:count]) >= sum(weights[count:]):
            return count
    return len(views)
