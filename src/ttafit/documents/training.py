"""Optimization of the auto-encoder on a user's patches."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ttafit.core.progress import ProgressCallback
from ttafit.documents.auto_encoder import AutoEncoder
from ttafit.documents.patches import Patch

_BATCH_SIZE, _VALIDATION_INTERVAL, _EARLY_STOPPING_CHECK_COUNT = 4, 25, 8
_LEARNING_RATE_DECAY = 0.01 ** (1 / 100_000)


@dataclass(frozen=True)
class TrainingRecipe:
    """`is_train_mode` enables dropout and the estimation of batch-norm statistics."""

    learning_rate: float
    l2_weight: float
    is_train_mode: bool


FROM_SCRATCH = TrainingRecipe(learning_rate=1e-3, l2_weight=0.01, is_train_mode=True)
FINE_TUNING = TrainingRecipe(learning_rate=2e-4, l2_weight=0.0, is_train_mode=False)
"""The inner loop of training/meta_train.py."""


@torch.no_grad()
def predict_patches(network: AutoEncoder, patches: Tensor) -> Tensor:
    """Return the ink probabilities (N, 1, H, W) of `patches` (N, 4, H, W)."""
    return torch.cat([network.eval()(_get_image(patch)) for patch in patches.split(1)]).sigmoid()


def _get_image(patches: Tensor) -> Tensor:
    return patches[:, :3].contiguous(memory_format=torch.channels_last)


@torch.enable_grad()
def train_network(
    network: AutoEncoder,
    training_patches: list[Patch],
    validation_batch: Tensor,
    recipe: TrainingRecipe,
    *,
    augment: bool,
    max_steps: int,
    rng: np.random.Generator,
    progress: ProgressCallback,
) -> int:
    """Set the weights of `network` to those with the lowest validation error, and return the number of steps run."""

    def compute_validation_error() -> float:
        return float(functional.mse_loss(predict_patches(network, validation_batch), validation_batch[:, 3:]))

    optimizer = torch.optim.Adam(network.parameters(), recipe.learning_rate)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, _LEARNING_RATE_DECAY)
    best_error, best_state, best_step = compute_validation_error(), copy.deepcopy(network.state_dict()), 0
    for step in range(1, max_steps + 1):
        progress("Training", step / max_steps)
        indices = rng.permutation(len(training_patches))[:_BATCH_SIZE]
        batch = torch.cat([training_patches[index].read_tensor(rng if augment else None) for index in indices])
        logits = network.train(recipe.is_train_mode)(_get_image(batch))
        penalty = torch.stack([kernel.square().sum() for kernel in network.get_hidden_kernels()]).sum()
        optimizer.zero_grad()
        (functional.binary_cross_entropy_with_logits(logits, batch[:, 3:]) + recipe.l2_weight * penalty).backward()
        optimizer.step()
        scheduler.step()
        if step % _VALIDATION_INTERVAL == 0 or step == max_steps:
            if (error := compute_validation_error()) < best_error:
                best_error, best_state, best_step = error, copy.deepcopy(network.state_dict()), step
            if step - best_step >= _EARLY_STOPPING_CHECK_COUNT * _VALIDATION_INTERVAL:
                break
    network.load_state_dict(best_state)
    return step
