"""Gradient descent on the parameters of sub-policies, through the frozen network."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ttafit.core.cuda import use_deterministic_algorithms
from ttafit.core.errors import InputError, ModelError
from ttafit.core.execution import map_parallel
from ttafit.fitting.published import losses
from ttafit.fitting.published.batch_norm import compute_batch_norm_loss, find_batch_norm_layers, record_moments
from ttafit.fitting.published.batches import BatchSampler
from ttafit.fitting.published.operations import OPERATIONS, pack_parameters, pack_values, sample_noise, unpack_values
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.models.backends.base import Batch
from ttafit.models.backends.torch import TorchBackend
from ttafit.models.model import Model
from ttafit.policy.schema import SubPolicy

type MethodName = Literal["osatta", "opttta", "sagtta"]
type OptimizationResult = tuple[SubPolicy, list[float]]
"""A sub-policy after its steps, and the loss before each step."""

_WEIGHT_DECAY = 1e-4
_MOMENT_KEYS = ("exp_avg", "exp_avg_sq")
_LOWER_BOUNDS, _UPPER_BOUNDS = pack_values(
    {name: [bounds[side] for bounds in operation.bounds] for name, operation in OPERATIONS.items()} for side in (0, 1)
)


def check_gradient_support(model: Model, method: MethodName) -> None:
    """Raise `InputError` if `model` lacks the task, the gradients or the layers that `method` requires."""
    remedy = "Use the default method, search, which requires only the model's output."
    if model.card.task != "segmentation":
        raise InputError(f"{model.name}: {method} is not defined for the task {model.card.task}. {remedy}")
    if not isinstance(model.backend, TorchBackend) or model.card.output == "labels":
        raise InputError(
            f"{model.name}: {method} requires gradients, and so a PyTorch model that returns logits or probabilities. "
            f"{remedy}"
        )
    if method != "osatta" and not find_batch_norm_layers(model.backend.module):
        raise InputError(f"{model.name}: {method} requires batch-norm layers, and the model has none. {remedy}")


@dataclass(frozen=True)
class SubPolicyOptimizer:
    """Optimizes groups of sub-policies with one call of the network per step.

    The regions and the noise of a step depend only on `seed` and the step's index, so all sub-policies share them.
    """

    predictor: ViewPredictor
    method: MethodName
    sampler: BatchSampler
    seed: int
    batch_size: int = 1
    learning_rate: float = 0.0

    @property
    def has_saliency(self) -> bool:
        return self.method == "sagtta" and len(self.predictor.model.classes) > 2

    @property
    def step_cost(self) -> float:
        """The evaluations of one step of one sub-policy. The saliency term takes four more forward passes."""
        return self._batch_cost * (5 if self.has_saliency else 1)

    @property
    def group_size(self) -> int:
        """The number of sub-policies that fill one call of the network."""
        if self.predictor.model.card.batch:
            return 1
        return max(1, int(self.predictor.inferer.evaluations_per_call / self._batch_cost / (1 + self.has_saliency)))

    @property
    def _batch_cost(self) -> float:
        return self.predictor.inferer.count_batch_evaluations(self.batch_size, self.sampler.input_size)

    def map_groups[Item, Result](self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Return `function` of each item, on worker threads if the back end is thread-safe."""
        if self.predictor.model.backend.capabilities.is_thread_safe:
            return map_parallel(function, items)
        return list(map(function, items))

    def run_steps(self, sub_policies: Sequence[SubPolicy], step_count: int) -> list[OptimizationResult]:
        """Take `step_count` further AdamW steps on each sub-policy. A group that exhausts the memory is split."""
        groups = [list(group) for _, group in groupby(sub_policies, lambda entry: entry.steps_taken)]
        if len(groups) == 1:
            try:
                with torch.enable_grad(), use_deterministic_algorithms(self.predictor.model.device):
                    return self._optimize_group(sub_policies, step_count)
            except (torch.OutOfMemoryError, ModelError) as error:
                if not isinstance(error.__cause__ or error, torch.OutOfMemoryError):
                    raise
                if len(sub_policies) == 1:
                    raise ModelError(
                        f"{self.predictor.model.name}: the gradients for a batch of {self.batch_size} do not fit in "
                        f"the memory of {self.predictor.model.device}. Lower --batch."
                    ) from error
            middle = len(sub_policies) // 2
            groups = [list(sub_policies[:middle]), list(sub_policies[middle:])]
        return [result for group in groups for result in self.run_steps(group, step_count)]

    def _optimize_group(self, sub_policies: Sequence[SubPolicy], step_count: int) -> list[OptimizationResult]:
        parameters, first_step = pack_parameters(sub_policies).requires_grad_(), sub_policies[0].steps_taken
        is_learned = pack_values(
            {name: [1.0] * len(values) for name, values in entry.parameters.items()} for entry in sub_policies
        )
        optimizer = torch.optim.AdamW([parameters], self.learning_rate, weight_decay=_WEIGHT_DECAY)
        state = optimizer.state[parameters] = {"step": torch.tensor(float(first_step))} | {
            key: pack_values({name: pair[index] for name, pair in entry.moments.items()} for entry in sub_policies)
            for index, key in enumerate(_MOMENT_KEYS)
        }
        history = torch.empty(len(sub_policies), step_count)
        for step in range(step_count):
            loss = self.compute_loss(sub_policies, parameters, first_step + step)
            if self.learning_rate and is_learned.any():
                (gradient,) = torch.autograd.grad(loss.sum(), parameters)
                parameters.grad = gradient.nan_to_num(0).clamp(-1, 1) * is_learned
                optimizer.step()
                parameters.data.clamp_(_LOWER_BOUNDS, _UPPER_BOUNDS)
            history[:, step] = loss.detach().cpu().nan_to_num(math.inf, math.inf, math.inf)
            del loss  # Frees any remaining graph before the next forward pass.
        results = []
        for index, entry in enumerate(sub_policies):
            learned_names = [name for name, values in entry.parameters.items() if values]
            first, second = (unpack_values(state[key][index], learned_names) for key in _MOMENT_KEYS)
            updated = SubPolicy(
                parameters=unpack_values(parameters[index], entry.parameters),
                moments={name: (first[name], second[name]) for name in first},
                steps_taken=first_step + step_count,
            )
            results.append((updated, history[index].tolist()))
        return results

    def compute_loss(self, sub_policies: Sequence[SubPolicy], parameters: Tensor, step: int) -> Tensor:
        """Return the loss of each sub-policy at its row of `parameters`, in the frame of the views, as published."""
        rng = np.random.default_rng([self.seed, step])
        has_operation = torch.tensor([[name in entry.parameters for name in OPERATIONS] for entry in sub_policies])
        noise = sample_noise(self.batch_size, rng) * has_operation[:, None, :, None]
        names = {name for entry in sub_policies for name in entry.parameters}
        pixels, one_hot = self.sampler.sample_batch(names, parameters, noise, rng)
        if self.method == "osatta":
            is_labeled = one_hot.sum(1, keepdim=True)
            return losses.compute_dice_loss(self._run_network(pixels) * is_labeled, one_hot, len(sub_policies))
        return torch.stack(list(self.compute_loss_terms(pixels).values())).sum(0)

    def compute_loss_terms(self, pixels: Tensor) -> dict[str, Tensor]:
        """Return the weighted terms of OptTTA or SaGTTA by their letter, for each batch of `batch_size` in `pixels`."""
        backend, call_size = self.predictor.model.backend, self.predictor.model.card.batch or len(pixels)
        assert isinstance(backend, TorchBackend)
        # Only an input with gradients reaches the copy of the network whose batch-norm layers are not fused.
        pixels = pixels if pixels.requires_grad else pixels.clone().requires_grad_()
        outputs, calls = [], []
        for chunk in pixels.split(call_size):
            with record_moments(backend.network(), call_size) as moments:
                outputs.append(self._run_network(chunk))
            calls.append(moments)
        probabilities = torch.cat(outputs)
        if self.method == "opttta":
            terms = {
                "E": losses.compute_entropy(probabilities),
                "B": 0.1 * compute_batch_norm_loss(calls, len(pixels), self.batch_size),
                "K": 0.1 * losses.compute_class_marginal(probabilities),
            }
        else:
            terms = {
                "E": 100 * losses.compute_entropy(probabilities),
                "B": compute_batch_norm_loss(calls, len(pixels), 1),
                "U": -0.5 * losses.compute_nuclear_norm(probabilities),
            }
        if self.has_saliency:
            terms["T"] = losses.compute_saliency_similarity(pixels, self._run_network, probabilities.shape[1])
        return {name: values.reshape(len(pixels) // self.batch_size, -1).mean(1) for name, values in terms.items()}

    def _run_network(self, pixels: Tensor) -> Tensor:
        chunks = pixels.split(self.predictor.model.card.batch or len(pixels))
        return torch.cat(self.predictor.run_network([Batch(chunk) for chunk in chunks]))
