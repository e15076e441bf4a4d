"""`train`: the selectional auto-encoder on a user's pages."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from ttafit.core.card import ModelCard, serialize_card
from ttafit.core.cuda import use_deterministic_algorithms
from ttafit.core.errors import InputError
from ttafit.core.messages import format_count, format_exception
from ttafit.core.progress import ProgressCallback, ignore_progress
from ttafit.documents import auto_encoder
from ttafit.documents.patches import Patch, split_patches
from ttafit.documents.training import FINE_TUNING, FROM_SCRATCH, predict_patches, train_network
from ttafit.evaluation.classes import PAGE_CLASSES
from ttafit.inference.dataset import prepare_labeled_cases, read_dataset
from ttafit.io.atomic import check_output_path, write_atomically
from ttafit.io.sources import Images
from ttafit.metrics.documents import compute_f_measure
from ttafit.models.loading import load_model

_SIGNATURE = "ttafit train"
_THRESHOLDS = tuple(tenths / 10 for tenths in range(1, 10))
_CARD = ModelCard(
    model="ttafit.documents.auto_encoder:load",
    weights="model.safetensors",
    channels=3,
    multiple_of=auto_encoder.STRIDE,
    normalize="dtype",
    output="logits",
    labels=PAGE_CLASSES,
)


@dataclass(frozen=True)
class TrainingResult:
    """The path of the `card`, and the `f_measure` on `validation_patches` at the selected `threshold`."""

    card: Path
    patch_count: int
    step_count: int
    threshold: float
    f_measure: float
    validation_patches: list[Patch]
    is_held_out: bool

    def __str__(self) -> str:
        validation_set = (
            format_count(len(self.validation_patches), "validation patch")
            if self.is_held_out
            else "the training patch, as there is no other"
        )
        return (
            f"Trained on {format_count(self.patch_count, 'patch')} for {format_count(self.step_count, 'step')}. "
            f"At the best threshold, {self.threshold}, the F-measure is {self.f_measure:.1f} on {validation_set}.\n"
            f"The model is {self.card}."
        )


def train(
    images: Images,
    labels: Images,
    out: str | os.PathLike[str],
    *,
    patches: int | None = None,
    init: str | os.PathLike[str] = "meta",
    augment: bool = True,
    steps: int = 1500,
    seed: int = 0,
    force: bool = False,
    progress: ProgressCallback = ignore_progress,
) -> TrainingResult:
    """Train a small page model, and write model.toml and model.safetensors.

    Args:
        images: Scanned pages, as files, directories or arrays.
        labels: Their ground truth, black ink on white, paired by name.
        out: The output directory.
        patches: Train on only the first `patches` patches of 256 × 256 pixels that contain ink.
        init: The initial weights: "meta" for the bundled meta-learned ones, "random", or the model.safetensors of an
            earlier run.
        augment: Flip, rotate and zoom the patches at random.
        steps: The maximum number of optimizer steps.
        seed: The seed of the initialization, the batches and the augmentation.
        force: Overwrite files that `train` did not write.
        progress: Called with the stage and the completed fraction.

    Raises:
        InputError: An option, an input or `out` is invalid, or no patch contains ink.
    """
    if steps < 1 or seed < 0 or (patches is not None and patches < 1):
        raise InputError("`patches` and `steps` must be 1 or more, and `seed` 0 or more. Correct that option.")
    card_path, weights_path = Path(out, "model.toml"), Path(out, "model.safetensors")
    for path in (card_path, weights_path):
        check_output_path(path, _SIGNATURE.encode(), "trained model", force=force)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        network = _initialize_network(init).to(memory_format=torch.channels_last)
        model = load_model(network, **_CARD.model_dump(exclude_unset=True))
        pages = prepare_labeled_cases(read_dataset(model, images, labels, None), model, None, is_complete=True)
        if volumes := [page.case.image for page in pages if page.case.image.is_volume]:
            raise InputError(f"{volumes[0].source_name}: it is a volume. Pass 2D images of pages.")
        training_patches, validation_patches = split_patches(pages, patches)
        validation_batch = torch.cat([patch.read_tensor() for patch in validation_patches])
        with use_deterministic_algorithms(model.device):
            step_count = train_network(
                network.to(model.device),
                training_patches,
                validation_batch,
                FROM_SCRATCH if init == "random" else FINE_TUNING,
                augment=augment,
                max_steps=steps,
                rng=np.random.default_rng(seed),
                progress=progress,
            )
    probabilities = predict_patches(network, validation_batch).numpy(force=True)
    ink = validation_batch[:, 3:].numpy(force=True) > 0.5
    f_measure, threshold = max((compute_f_measure(probabilities > level, ink), level) for level in _THRESHOLDS)
    state = {name: value.cpu().contiguous() for name, value in network.state_dict().items()}
    # With the threshold in the bias, every merge mode and every runtime decides at a probability of 0.5.
    state["head.bias"] = state["head.bias"] - math.log(threshold / (1 - threshold))
    write_atomically(weights_path, safetensors.torch.save(state, {"made_by": _SIGNATURE}))
    comment = f"# Written by {_SIGNATURE}. Its threshold, {threshold}, is part of the weights.\n"
    write_atomically(card_path, comment.encode() + serialize_card(_CARD))
    is_held_out = validation_patches[0] not in training_patches
    return TrainingResult(
        card_path, len(training_patches), step_count, threshold, f_measure, validation_patches, is_held_out
    )


def _initialize_network(init: str | os.PathLike[str]) -> auto_encoder.AutoEncoder:
    if init == "random":
        return auto_encoder.AutoEncoder()
    try:
        return auto_encoder.load(os.fspath(auto_encoder.META_LEARNED_WEIGHTS if init == "meta" else init))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{init}: cannot be loaded as the auto-encoder's weights ({format_exception(error)}). "
            'Set `init` to "meta", "random" or the model.safetensors that `train` wrote.'
        ) from error
