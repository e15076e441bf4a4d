"""The colours and the orientation in which cases are displayed."""

CLASS_COLORS = ("#56B4E9", "#E69F00", "#009E73", "#CC79A7", "#F0E442", "#0072B2", "#D55E00")
"""The Okabe-Ito palette, which suits common colour vision deficiencies. Blue is first, because tissue is often red."""


def get_class_color(class_index: int) -> str:
    """Return the colour of a foreground class, whose `class_index` is 1 or more."""
    return CLASS_COLORS[(class_index - 1) % len(CLASS_COLORS)]


def get_display_axes(axes: str | None) -> str | None:
    """Return the axis codes that keep the slice axis of `axes`, and show each slice in the radiological convention."""
    return axes and axes[0] + ("PL" if axes[0] in "SI" else "IL" if axes[0] in "AP" else "IP")
