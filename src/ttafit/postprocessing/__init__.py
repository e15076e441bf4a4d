"""Steps after aggregation: on the probabilities of each region, or on the labels of a whole case."""

from ttafit.postprocessing.base import (
    POSTPROCESSORS,
    CasePostprocessor,
    Postprocessor,
    RegionPostprocessor,
    build_postprocessors,
)
from ttafit.postprocessing.boundary_refiner import BoundaryRefiner
from ttafit.postprocessing.class_calibration import ClassCalibration
from ttafit.postprocessing.components import LowConfidenceFilter, SmallComponentFilter
from ttafit.postprocessing.learned_corrector import LearnedCorrector
from ttafit.postprocessing.shape_corrector import ShapeCorrector
from ttafit.postprocessing.smoothing import MaskSmoother

__all__ = [
    "POSTPROCESSORS",
    "BoundaryRefiner",
    "CasePostprocessor",
    "ClassCalibration",
    "LearnedCorrector",
    "LowConfidenceFilter",
    "MaskSmoother",
    "Postprocessor",
    "RegionPostprocessor",
    "ShapeCorrector",
    "SmallComponentFilter",
    "build_postprocessors",
]
