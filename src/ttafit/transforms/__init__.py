"""Differentiable, batched transforms, and the views that compose them."""

from ttafit.transforms.adaptive_intensity import ContrastStretch, HistogramEqualization, IntensityStandardization
from ttafit.transforms.base import (
    AdaptiveIntensityTransform,
    IntensityTransform,
    OutputTransform,
    SpatialTransform,
    Transform,
    broadcast_parameter,
    define_parameter,
    register_transform,
)
from ttafit.transforms.class_bias import ClassBias
from ttafit.transforms.filters import Blur, Sharpen
from ttafit.transforms.illumination import BiasFieldCorrection
from ttafit.transforms.intensity import Brightness, ColorMatrix, Contrast, Gamma, IntensityCurve, Invert
from ttafit.transforms.spatial import (
    CropToInputSize,
    Flip,
    ResizeCrop,
    Rotate,
    Rotate90,
    TargetSpacing,
    Translate,
    Zoom,
)
from ttafit.transforms.spatial_3d import FlipSlices, Rotate3d
from ttafit.transforms.view import View

__all__ = [
    "AdaptiveIntensityTransform",
    "BiasFieldCorrection",
    "Blur",
    "Brightness",
    "ClassBias",
    "ColorMatrix",
    "Contrast",
    "ContrastStretch",
    "CropToInputSize",
    "Flip",
    "FlipSlices",
    "Gamma",
    "HistogramEqualization",
    "IntensityCurve",
    "IntensityStandardization",
    "IntensityTransform",
    "Invert",
    "OutputTransform",
    "ResizeCrop",
    "Rotate",
    "Rotate3d",
    "Rotate90",
    "Sharpen",
    "SpatialTransform",
    "TargetSpacing",
    "Transform",
    "Translate",
    "View",
    "Zoom",
    "broadcast_parameter",
    "define_parameter",
    "register_transform",
]
