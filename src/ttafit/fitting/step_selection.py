"""The candidates for each step of a policy, from which a `PolicyValidator` selects without model evaluations."""

from collections.abc import Sequence
from statistics import median
from typing import get_args

from ttafit.fitting.label_statistics import LabelStatistics
from ttafit.fitting.validation import MAX_LOST_FRACTION, PolicyValidator
from ttafit.inference.view_request import ViewRequest
from ttafit.inference.weighting_windows import compute_max_unsampled_voxels
from ttafit.policy.policy import Policy
from ttafit.policy.schema import AggregationMode
from ttafit.postprocessing import LearnedCorrector, LowConfidenceFilter, MaskSmoother, Postprocessor
from ttafit.transforms import View

_MAX_IDENTITY_BIAS, _AGREEMENT_FRACTION, _MAX_PASSES = 0.1, 0.6, 4
_ATYPICAL_IDENTITY_BIAS = 0.15
_CLEAR_GAIN, _NEGLIGIBLE_CHANGE = 0.05, 0.015
_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.65)
"""False positives tend to belong to one case and misses to the whole cohort, so the range is asymmetric."""
_MIN_THRESHOLD_GAIN = 0.005
_CONFIDENCE_FRACTIONS = (0.7, 0.85)
_RISK_TOLERANCE_BY_STRENGTH = {0.75: 0.0, 0.5: 0.017}
"""A mean of two predictors is usually better than either, so half strength may carry more risk than its gain."""


def select_views(validator: PolicyValidator, candidate: Policy) -> Policy:
    """Return `candidate` with a weight bias for its identity view and an agreement range, or the baseline."""
    candidate = _limit_view_cost(validator, candidate)
    if len(candidate.views) < 2:
        return Policy()
    if candidate.temperature:  # The less confident the model is, the more its confidence varies by chance.
        caches = validator.cohort or [case.cache for case in validator.labeled]
        uncertainty = 1 - median(cache.compute_reliability(candidate) for cache in caches)
        candidate = candidate.replace(temperature=max(candidate.temperature, round(uncertainty / 3, 3)))
    # A view may fail, and confidence weighting does not notice one that is confidently wrong.
    subsets = _list_subsets(candidate) + [candidate.replace(head_starts=[-1])] * bool(candidate.temperature)
    candidate = validator.select_step("view removal", candidate, subsets, _CLEAR_GAIN)
    gain, risk = validator.compare_policies(Policy(), candidate)
    lost_fraction = risk / max(gain, risk) if risk > 0 else 0
    is_untransferable = gain > _CLEAR_GAIN and round(lost_fraction, 3) >= MAX_LOST_FRACTION
    validator.is_atypical = is_untransferable and len(validator.labeled) == 1
    if candidate.temperature and is_untransferable:  # Only cases with the same fault should get the views.
        candidate = candidate.replace(head_starts=[_ATYPICAL_IDENTITY_BIAS])
    elif candidate.temperature and lost_fraction > 0.5 * bool(candidate.head_starts):
        # The less of the gain transfers, the more the identity view counts.
        candidate = candidate.replace(head_starts=[round(_MAX_IDENTITY_BIAS * lost_fraction**2, 3)])
    policy = validator.select_step("views", Policy(), [candidate])
    # Standardization depends on the amount of foreground, so views that the cohort does not need are a risk.
    if len(policy.views) > 2:
        first = policy.replace(views=policy.views[:2])
        if validator.measure_cohort_change(policy, first) < _NEGLIGIBLE_CHANGE:
            policy = validator.select_step("view removal", policy, [first], -_NEGLIGIBLE_CHANGE / 2)
    if policy.is_baseline:
        return policy
    labeled, cohort = (
        [cache.compute_agreement(policy) for cache in caches if validator.predict(cache, policy).labels.any()]
        for caches in ([case.cache for case in validator.labeled], validator.cohort)
    )
    typical = median(labeled + cohort or [0])
    return policy.replace(
        min_agreement=round(min([_AGREEMENT_FRACTION * typical, *(0.9 * value for value in labeled)]), 3)
    )


def select_decoding(validator: PolicyValidator, policy: Policy, statistics: LabelStatistics) -> Policy:
    """Return `policy` with a threshold or aggregation mode, a component filter and smoothing, where they validate."""
    candidates = _vary_threshold(policy)
    if not validator.uses_dice:
        candidates += [policy.replace(threshold=threshold) for threshold in (0.8, 0.9)]
        candidates += [policy.replace(merge=mode) for mode in get_args(AggregationMode) if len(policy.views) > 1]
    policy = validator.select_step("threshold", policy, candidates, _MIN_THRESHOLD_GAIN)
    filters = [LowConfidenceFilter(min_fraction=fraction) for fraction in _CONFIDENCE_FRACTIONS]
    policy = _select_with_threshold(validator, "component filter", policy, filters)
    if all(case.cache.is_whole_case and len(case.label) > 1 for case in validator.labeled):
        sigmas = min(statistics.extent[0] / 12, 1.25), min(statistics.radius / 10, 4)
        smoother = MaskSmoother(sigmas=(round(sigmas[0], 2), round(sigmas[1], 2)))
        policy = _select_with_threshold(validator, "smoothing", policy, [smoother])
    return policy


def select_corrector(validator: PolicyValidator, policy: Policy, corrector: LearnedCorrector) -> Policy:
    """Return `policy` with `corrector` if that validates, without the last steps if it makes them unnecessary.

    Held-out blocks resemble their neighbours, so they would always select the full strength.
    """
    steps = policy.postprocessors
    bases = [policy.replace(postprocessors=steps[:count]) for count in reversed(range(len(steps) + 1))]
    for strength, tolerance in _RISK_TOLERANCE_BY_STRENGTH.items():
        step = corrector.model_copy(update={"strength": strength})
        candidates = [_append_step(base, step) for base in bases]
        corrected = validator.select_step("corrector", policy, candidates, risk_tolerance=tolerance)
        if corrected is not policy:
            return corrected
    return policy


def _select_with_threshold(
    validator: PolicyValidator, name: str, policy: Policy, steps: Sequence[Postprocessor]
) -> Policy:
    """A step changes which threshold is best, so it is tried with each at which it raises the score by itself."""
    candidates = [
        candidate
        for base in _vary_threshold(policy)
        for step in steps
        if validator.compute_score(candidate := _append_step(base, step)) > validator.compute_score(base)
    ]
    return validator.select_step(name, policy, candidates)


def _vary_threshold(policy: Policy) -> list[Policy]:
    return [policy.replace(threshold=threshold) for threshold in dict.fromkeys((policy.threshold, *_THRESHOLDS))]


def _append_step(policy: Policy, step: Postprocessor) -> Policy:
    return policy.replace(postprocessors=(*policy.postprocessors, step.to_record()))


def _list_subsets(policy: Policy) -> list[Policy]:
    """Return `policy` without each view in turn. The identity view and one other always remain."""
    removable = policy.views[1:] if len(policy.views) > 2 else ()
    return [policy.replace(views=[view for view in policy.views if view != removed]) for removed in removable]


def _limit_view_cost(validator: PolicyValidator, policy: Policy) -> Policy:
    """Drop the least useful views until all cost `_MAX_PASSES` passes. Large cases skip views by themselves."""
    predictor, case = validator.labeled[0].cache.predictor, validator.labeled[0].labeled.case
    max_voxel_count = compute_max_unsampled_voxels(policy, predictor.inferer, len(predictor.model.classes))
    if policy.temperature and case.box.voxel_count > max_voxel_count:
        return policy
    costs = {view: predictor.count_evaluations([ViewRequest(case, case.box, view)]) for view in policy.views}
    while len(policy.views) > 2 and sum(costs[view] for view in policy.views) > _MAX_PASSES * costs[View()]:
        policy = max(_list_subsets(policy), key=validator.compute_score)
    return policy
