"""What a model's output channels mean: activation, aggregation over views, decoding and scoring."""

from ttafit.tasks.base import TASKS, Task
from ttafit.tasks.classification import ClassificationTask
from ttafit.tasks.multilabel import MultilabelTask
from ttafit.tasks.segmentation import SegmentationTask

__all__ = ["TASKS", "ClassificationTask", "MultilabelTask", "SegmentationTask", "Task"]
