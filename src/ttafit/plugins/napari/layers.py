"""The napari layers that show the current case."""

from typing import Any

import numpy as np
from napari.utils.colormaps import DirectLabelColormap

from ttafit.core.image import Array, Image
from ttafit.plugins.napari.session import CaseData
from ttafit.reporting.display import get_class_color

MASK_NAMES = ("before", "after", "correction")
_CONTRAST_PERCENTILES = (0.5, 99.5)


class CaseLayers:
    """One image layer per channel, and one labels layer per entry of `MASK_NAMES`. Only the correction is editable."""

    def __init__(self, viewer: Any) -> None:
        self._viewer = viewer
        self._layers: dict[str, Any] = {}
        self._layout: object = None
        self._is_volume = False

    @property
    def correction_layer(self) -> Any:
        return self._layers["correction"]

    @property
    def slice_axis(self) -> int:
        """The axis of (slices, rows, columns) along which the viewer's slider moves."""
        return max(0, self._viewer.dims.order[-3] - self._viewer.dims.ndim + 3) if self._is_volume else 0

    def show_case(self, case: CaseData, class_count: int) -> None:
        """Display `case`. Adding a layer is slow, so the read-only layers of the previous case are reused."""
        self._is_volume = case.image.shape[0] > 1
        channels = _split_channels(case.image)
        layout = (
            self._is_volume,
            [(name, pixels.ndim, pixels.dtype) for name, pixels in channels.items()],
            class_count,
        )
        brush = {key: getattr(self.correction_layer, key) for key in ("brush_size", "mode")} if self._layers else {}
        is_reusable = layout == self._layout and all(layer in self._viewer.layers for layer in self._layers.values())
        self.remove_layers(["correction"] if is_reusable else None)  # A new layer has an empty undo history.
        self._layout = layout

        selector = np.s_[:] if self._is_volume else 0
        scale = (case.image.spacing or (1.0, 1.0, 1.0))[0 if self._is_volume else 1 :]
        masks = {name: getattr(case, name).astype(np.min_scalar_type(class_count)) for name in MASK_NAMES}
        colors = {None: "red", 0: "transparent"} | {index: get_class_color(index) for index in range(1, class_count)}
        for name, data in (channels | masks).items():
            if name in self._layers:
                self._layers[name].data, self._layers[name].scale = data[selector], scale
            elif name in masks:
                colormap = DirectLabelColormap(color_dict=colors)
                self._layers[name] = self._viewer.add_labels(
                    data[selector], name=name, scale=scale, opacity=0.45, colormap=colormap
                )
            else:
                self._layers[name] = self._viewer.add_image(data[selector], name=name, scale=scale, rgb=data.ndim == 4)
            if name in masks:
                self._layers[name].editable = name == "correction"
            elif data.ndim == 3:
                _set_contrast_limits(self._layers[name])
        for key, value in brush.items():
            setattr(self.correction_layer, key, value)
        if self._is_volume and case.correction.any():
            self._viewer.dims.set_point(-3, np.count_nonzero(case.correction, (1, 2)).argmax() * scale[0])
        self._viewer.reset_view()

    def get_correction(self) -> Array:
        """Return the class indices of the editable layer, as (slices, rows, columns)."""
        data = np.asarray(self.correction_layer.data)
        return data if self._is_volume else data[None]

    def show_mask(self, visible_name: str) -> None:
        for name in MASK_NAMES:
            self._layers[name].visible = name == visible_name
        if self._layers[visible_name] in self._viewer.layers:
            self._viewer.layers.selection.active = self._layers[visible_name]

    def remove_layers(self, names: list[str] | None = None) -> None:
        """Remove the layers with these `names`, or all of them."""
        for name in names or list(self._layers):
            if (layer := self._layers.pop(name, None)) is not None and layer in self._viewer.layers:
                self._viewer.layers.remove(layer)


def _split_channels(image: Image) -> dict[str, Array]:
    """Return the data of the image layers, with the first channel last, so that it is on top."""
    channel_count = image.pixels.shape[1]
    if channel_count == 3 and image.pixels.dtype == np.uint8 and not image.independent_channels:
        return {"image": np.moveaxis(image.pixels, 1, -1)}
    return {
        f"channel {index + 1}" if index else "image": image.pixels[:, index] for index in range(channel_count)[::-1]
    }


def _set_contrast_limits(layer: Any) -> None:
    sample = layer.data[..., ::4, ::4].astype(np.float32)
    minimum, low, high, maximum = np.nanpercentile(sample, (0, *_CONTRAST_PERCENTILES, 100))
    if minimum < maximum:
        layer.contrast_limits_range = (minimum, maximum)
        layer.contrast_limits = (low, high) if low < high else (minimum, maximum)
