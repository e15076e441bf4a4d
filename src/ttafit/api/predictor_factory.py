"""Builds the `Predictor` that `predict`, `report` and `export` share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

from ttafit.core.errors import InputError
from ttafit.core.image import Image
from ttafit.documents.page_predictor import PagePredictor, uses_page_analysis
from ttafit.inference.case import Case
from ttafit.inference.compatibility import apply_fitted_keys, check_class_count, check_fingerprint, check_policy_task
from ttafit.inference.fingerprint import get_probe_shape
from ttafit.inference.predictor import Predictor
from ttafit.inference.presets import FIXED_PRESETS, RANDOM_VIEW_COUNT, sample_case_views
from ttafit.inference.probing import complete_card, complete_card_for_image, is_card_complete
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.model import Model
from ttafit.policy.policy import Policy, PolicySource, load_policy
from ttafit.policy.schema import AggregationMode
from ttafit.transforms import View

type Preset = Literal["flips", "d4", "random"]


def create_predictor(
    model: Model,
    policy: PolicySource | None = None,
    *,
    read_reference: Callable[[], Image | None] = lambda: None,
    tta: Preset | None = None,
    merge: AggregationMode | None = None,
    views: int | None = None,
    seed: int = 0,
    exploit: int | None = None,
    any_model: bool = False,
    uncertainty: bool = False,
    one_bit: bool = False,
) -> Predictor:
    """Check that `policy` belongs to `model`, complete the card, and apply the options of `predict`.

    `read_reference` returns one of the images, and is called only if probing needs it.
    """
    if policy is not None and tta is not None:
        raise InputError("A policy has its own views. Pass either a policy or `tta`.")
    if (views is not None and views < 1) or seed < 0:
        raise InputError("`views` must be 1 or more, and `seed` 0 or more. Correct that option.")
    if tta not in (None, "random", *FIXED_PRESETS):
        raise InputError(f"{tta!r} is not a valid `tta`. Choose from {', '.join(FIXED_PRESETS)} and random.")
    loaded = Policy(views=FIXED_PRESETS.get(tta or "", (View(),))) if policy is None else load_policy(policy)
    policy_name = "This policy" if isinstance(policy, Policy) else str(policy)
    if loaded.model:
        model = apply_fitted_keys(model, loaded.model, policy_name, any_model)
        model = model if any_model else check_fingerprint(model, loaded.model, policy_name, read_reference)
    if not is_card_complete(model):
        image = read_reference()
        model = (
            complete_card_for_image(model, image)
            if image
            else complete_card(model, get_probe_shape(model, model.channels or 1))
        )
    check_class_count(model, loaded, policy_name)
    loaded = loaded.replace(views=loaded.views[:views], merge=merge or loaded.merge)
    check_policy_task(model, loaded, policy_name)
    if loaded.tuning and exploit is not None:
        loaded = loaded.replace(tuning=dict(loaded.tuning) | {"steps": exploit} if exploit else None)
    view_predictor = ViewPredictor(model)
    select_views: Callable[[Case], Sequence[View]] | None = None
    if tta == "random":
        select_views = partial(sample_case_views, count=views or RANDOM_VIEW_COUNT, seed=seed)
    elif loaded.tuning:
        from ttafit.fitting.published.exploitation import optimize_case_views

        select_views = partial(optimize_case_views, view_predictor, loaded.tuning, len(loaded.views), seed)
    if one_bit and uses_page_analysis(model, loaded):
        return PagePredictor(view_predictor, loaded, select_views, (tta, views, seed, "layout"), uncertainty, one_bit)
    return Predictor(view_predictor, loaded, select_views, (tta, views, seed), uncertainty, one_bit)
