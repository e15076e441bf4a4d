"""A model with a policy: from images to masks on their own grids."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.inference.case import Case, prepare_case, restore_original_grid
from ttafit.inference.nodata import clear_nodata
from ttafit.inference.pipeline import plan_inference, run_pipeline
from ttafit.inference.view_predictor import PredictViews, ViewPredictor
from ttafit.inference.view_request import ViewRequest
from ttafit.models.model import Model
from ttafit.policy.policy import Policy
from ttafit.tasks.base import Prediction, RequestedOutputs
from ttafit.transforms import View


class PreparedImage(NamedTuple):
    image: Image
    case: Case


@dataclass(frozen=True)
class CasePrediction:
    """One image's result.

    Attributes:
        mask: Label values on the image's grid.
        quality: An estimate of the mask's Dice, from 0 to 1.
        uncertainty: From 0, where all views agree, to 255.
        is_out_of_range: Whether the views agree less than the policy was validated for. `mask` is then the baseline's.
    """

    mask: Image
    quality: float
    uncertainty: Image | None = None
    is_out_of_range: bool = False


@dataclass(frozen=True)
class Predictor:
    """`select_views` draws or optimizes the views of each case; `view_options` are its settings, for the hash."""

    view_predictor: ViewPredictor
    policy: Policy
    select_views: Callable[[Case], Sequence[View]] | None = None
    view_options: tuple[object, ...] = ()
    uncertainty: bool = False
    one_bit: bool = False

    @property
    def model(self) -> Model:
        return self.view_predictor.model

    def prepare_image(self, image: Image) -> PreparedImage:
        """Do the work that needs no model. Raise `InputError` if `image` does not suit it."""
        if self.one_bit and len(self.model.classes) > 2:
            raise InputError(f"{self.model.name}: it has more classes than paper and ink. Use `predict` for it.")
        if self.one_bit and image.is_volume:
            raise InputError(f"{image.source_name}: it is a volume, not a page. Use `predict` for it.")
        return PreparedImage(image, prepare_case(image, self.model))

    def predict_images(self, prepared: Sequence[PreparedImage]) -> list[CasePrediction]:
        predictions = self.predict_cases([(case, self.get_case_policy(case)) for _, case in prepared])
        return [
            self._create_result(prediction, *entry) for prediction, entry in zip(predictions, prepared, strict=True)
        ]

    def get_case_policy(self, case: Case) -> Policy:
        return self.policy.replace(views=self.select_views(case)) if self.select_views else self.policy

    def predict_cases(self, pairs: Sequence[tuple[Case, Policy]]) -> list[Prediction]:
        """Run the pipeline on each case with its policy. An external command starts once for all of them."""
        predictor, outputs = self.view_predictor, RequestedOutputs(uncertainty=self.uncertainty)
        predict_views: PredictViews = predictor.predict_views
        if self.model.backend.capabilities.requires_files and len(pairs) > 1:
            predict_views = self._prefetch_views(pairs)
        return [
            run_pipeline(case, policy, predictor.task, predict_views, plan_inference(predictor, case, policy), outputs)
            for case, policy in pairs
        ]

    def _prefetch_views(self, pairs: Sequence[tuple[Case, Policy]]) -> PredictViews:
        predict_views = self.view_predictor.predict_views
        keys = list(dict.fromkeys((case, view) for case, policy in pairs for view in policy.views))
        cache = dict(zip(keys, predict_views([ViewRequest(case, case.box, view) for case, view in keys]), strict=True))
        return lambda requests: [
            cache.get((request.case, request.view)) or predict_views([request])[0] for request in requests
        ]

    def _create_result(self, prediction: Prediction, image: Image, case: Case) -> CasePrediction:
        labels, uncertainty = clear_nodata(case.image, prediction.labels.numpy()), prediction.uncertainty
        values = labels == 0 if self.one_bit else self.view_predictor.task.convert_to_label_values(labels)
        uncertainty_map = None if uncertainty is None else restore_original_grid(uncertainty.numpy(), case, image)
        return CasePrediction(
            restore_original_grid(values, case, image), prediction.quality, uncertainty_map, prediction.is_out_of_range
        )

    @cached_property
    def configuration_hash(self) -> str:
        """A digest of everything known to affect a result, including the files that the card names."""
        card, directory, digest = self.model.card, self.model.directory, hashlib.sha256()
        digest.update(ascii((card, self.policy.to_json(), self.view_options, self.one_bit)).encode())
        names = (card.model, (card.model or "").rpartition(":")[0], card.weights, card.prompts, *(card.command or ()))
        paths = [directory / name for name in names if name and directory and len(name) < 256]
        for path in (*filter(Path.is_file, paths), *self.model.backend.capabilities.source_files):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()
