"""Training of the corrector on the labelled cases, with a mean teacher on the cohort."""

import copy
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ttafit.fitting.crop_sampler import Crops, CropSampler, augment_crops
from ttafit.fitting.validation import PolicyValidator
from ttafit.policy.policy import Policy
from ttafit.postprocessing.learned_corrector import CorrectorNetwork, LearnedCorrector
from ttafit.tasks.aggregation import normalize_scores

_LABELED_BATCH_SIZE, _COHORT_BATCH_SIZE = 5, 3
_LEARNING_RATE, _WARMUP_STEPS, _DICE_WEIGHT = 8e-3, 15, 0.5
_TEACHER_START, _TEACHER_WEIGHT = 0.2, 0.8
"""From this fraction of the steps, the teacher has this weight in the cohort's targets. The policy has the rest."""


@torch.enable_grad()
def train_corrector(
    validator: PolicyValidator,
    policy: Policy,
    step_count: int,
    rng: np.random.Generator,
    progress: Callable[[float], None],
) -> LearnedCorrector:
    """Return a corrector for `policy`, trained on the model's device without the held-out blocks."""
    cases = [*validator.labeled, *validator.shifted]
    labeled = [CropSampler(case.cache, policy, case.training_label, rng) for case in cases]
    cohort = [CropSampler(cache, policy, None, rng) for cache in validator.cohort]
    first = cases[0].cache
    sizes, device = (first.case.channel_count, len(first.predictor.model.classes)), first.case.device
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        student = CorrectorNetwork(*sizes).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    teacher = copy.deepcopy(student).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), _LEARNING_RATE, fused=True)
    teacher_state, student_state = (
        [values for values in network.state_dict().values() if values.is_floating_point()]
        for network in (teacher, student)
    )
    for step in range(step_count):
        progress(fraction := step / step_count)
        samplers = [labeled[index] for index in rng.integers(len(labeled), size=_LABELED_BATCH_SIZE)]
        pool = cohort or labeled
        samplers += [pool[index] for index in rng.integers(len(pool), size=_COHORT_BATCH_SIZE)]
        crops = Crops.concatenate([sampler.sample_crop() for sampler in samplers])
        batch_sizes = [_LABELED_BATCH_SIZE, _COHORT_BATCH_SIZE]
        target, cohort_target = crops.target.to(device, non_blocking=True).split(batch_sizes)
        if cohort:
            if fraction > _TEACHER_START:
                inputs = (crops.image - crops.mean) / crops.deviation, crops.probabilities
                logits = teacher(*(values[_LABELED_BATCH_SIZE:].to(device, non_blocking=True) for values in inputs))
                cohort_target = torch.lerp(cohort_target, logits.softmax(1), _TEACHER_WEIGHT)
            cohort_target = normalize_scores(cohort_target.square())
        logits = student(*(values.to(device, non_blocking=True) for values in augment_crops(crops, generator)))
        loss = torch.stack(list(map(_compute_loss, logits.split(batch_sizes), (target, cohort_target)))).sum()
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(1, (step + 1) / _WARMUP_STEPS, 2.05 - 2 * fraction)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch._foreach_lerp_(teacher_state, student_state, max(0.03, 4 / (4 + step)))
    return LearnedCorrector.from_network(teacher, *sizes)


def _compute_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy plus soft Dice loss, over the voxels where `target` is not 0 in every class."""
    weight, log_probabilities = target.sum(1, keepdim=True), logits.log_softmax(1)
    probabilities = log_probabilities.exp() * weight
    dice = (2 * (probabilities * target).sum((0, 2, 3)) + 1) / ((probabilities + target).sum((0, 2, 3)) + 1)
    return -(log_probabilities * target).sum() / weight.sum().clamp_min(1) + _DICE_WEIGHT * (1 - dice[1:].mean())
