"""Two alternatives to a policy, trained on case 1: python benchmarks/trained_baselines.py

From scratch: a small U-Net that never calls the frozen model. Fine-tuned: all of the model's weights, where the suite
has them, with the learning rate and batch-norm mode that score best on cases 2 and 3, whose labels ttafit does not get.
Both are scored on the model's grid, which differs from the image's if the card resizes it.
"""

import copy
import runpy
from collections.abc import Callable, Sequence
from itertools import product

import numpy as np
import torch
from protocol import Result, Task, compute_cached, create_parser, print_header, print_row
from torch import Tensor, nn
from torch.nn import functional

from ttafit.inference.dataset import prepare_labeled_cases, read_dataset
from ttafit.metrics.overlap import compute_mean_dice

_BATCH_SIZE, _CROP_SIZE, _STRIDE = 8, 96, 32
_SCRATCH_WIDTHS, _SCRATCH_RATE, _FINE_TUNING_RATES = [8, 16, 32, 48], 6e-3, (1e-4, 1e-3)

type Pair = tuple[Tensor, Tensor]
"""A normalized (slices, C, H, W) image and its (slices, H, W) class indices."""


def read_pairs(task: Task) -> list[Pair]:
    model = task.load_model()
    cases = prepare_labeled_cases(
        read_dataset(model, task.list_files("images"), task.list_files("labels"), None), model, None, True
    )
    return [(case.case.read_region(case.case.box), torch.from_numpy(case.label).long()) for case in cases]


def standardize_with_neighbors(image: Tensor) -> Tensor:
    """Return the standardized `image`, for a volume with each slice's two neighbours as further channels."""
    image, indices = (image - image.mean()) / image.std(), torch.arange(len(image))
    offsets = (-1, 0, 1) if len(image) > 1 else (0,)
    return torch.cat([image[(indices + offset).clamp(0, len(image) - 1)] for offset in offsets], 1)


def sample_batch(image: Tensor, label: Tensor, foreground: Tensor, size: int) -> Pair:
    """Return crops, half of them on the `foreground` voxels, with random affine, elastic and intensity changes."""

    def sample_field(channel_count: int) -> Tensor:
        return functional.interpolate(torch.randn(_BATCH_SIZE, channel_count, 4, 4), size, mode="bicubic")

    def sample_normal() -> Tensor:
        return torch.randn(_BATCH_SIZE, 1, 1, 1)

    centers = (torch.rand(_BATCH_SIZE, 3) * torch.tensor(label.shape)).long()
    centers[::2] = foreground[torch.randint(len(foreground), (_BATCH_SIZE // 2,))]
    axis = torch.arange(size) - size / 2
    rotation = torch.polar((0.15 * sample_normal()[..., 0]).exp(), 0.25 * sample_normal()[..., 0])
    points = torch.view_as_real((axis + 1j * axis[:, None]) * rotation) + 2 * sample_field(2).movedim(1, -1)
    grid = 2 * (points + centers[:, None, None, [2, 1]]) / torch.tensor([label.shape[2], label.shape[1]]) - 1
    crops, targets = (
        functional.grid_sample(values[centers[:, 0]].float(), grid, mode, "reflection", align_corners=False)
        for values, mode in ((image, "bilinear"), (label[:, None], "nearest"))
    )
    low, span = image.min(), image.max() - image.min()
    crops = ((crops - low) / span).clamp_min(0) ** (0.25 * sample_normal()).exp()
    crops = crops * (0.15 * sample_normal() + 0.08 * sample_field(1)).exp() + 0.02 * sample_normal() * torch.randn_like(
        crops
    )
    return crops * span + low, targets[:, 0].long()


def train_network(network: nn.Module, pair: Pair, rate: float, step_count: int, size: int = _CROP_SIZE) -> nn.Module:
    """Return the moving average of `network`, trained in its current mode with cross-entropy plus Dice loss."""
    average = torch.optim.swa_utils.AveragedModel(
        network, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(1 - min(10 / step_count, 1)), use_buffers=True
    )
    optimizer, foreground = torch.optim.AdamW(network.parameters(), rate), pair[1].nonzero()
    for _ in range(step_count):
        crops, targets = sample_batch(*pair, foreground, size)
        logits = network(crops)
        probabilities, one_hot = logits.softmax(1), functional.one_hot(targets, logits.shape[1]).movedim(-1, 1)
        dice = (2 * (probabilities * one_hot).sum((0, 2, 3)) + 1) / ((probabilities + one_hot).sum((0, 2, 3)) + 1)
        optimizer.zero_grad()
        (functional.cross_entropy(logits, targets) + 1 - dice[1:].mean()).backward()
        optimizer.step()
        average.update_parameters(network)
    return average.eval()


@torch.no_grad()
def score_network(network: Callable[[Tensor], Tensor], pairs: Sequence[Pair]) -> float:
    scores = []
    for image, label in pairs:
        height, width = label.shape[1:]
        padded = functional.pad(image, (0, -width % _STRIDE, 0, -height % _STRIDE), "replicate")
        prediction = torch.cat([network(batch).max(1).indices for batch in padded.split(_BATCH_SIZE)])
        scores.append(compute_mean_dice(prediction[:, :height, :width].numpy(), label.numpy()))
    return float(np.mean(scores))


def measure_baselines(task: Task, step_count: int) -> Result:
    torch.manual_seed(0)
    pairs, unet = read_pairs(task), runpy.run_path(str(task.suite / "unet.py"))
    standardized = [(standardize_with_neighbors(image), label) for image, label in pairs]
    network = unet["UNet"](standardized[0][0].shape[1], len(task.load_model().classes), _SCRATCH_WIDTHS)
    result = {
        "scratch": score_network(train_network(network, standardized[0], _SCRATCH_RATE, step_count), standardized[3:])
    }
    if (weights_path := task.get_card_path().with_suffix(".safetensors")).exists():
        pretrained = unet["load"](weights_path)
        networks = [
            train_network(copy.deepcopy(pretrained).train(updates_norm), pairs[0], rate, max(step_count // 4, 1), 128)
            for rate, updates_norm in product(_FINE_TUNING_RATES, (False, True))
        ]
        result["fine_tuned"] = score_network(
            max(networks, key=lambda entry: score_network(entry, pairs[1:3])), pairs[3:]
        )
    return result


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--steps", type=int, default=400, help="from scratch; fine-tuning takes a quarter")
    arguments = argument_parser.parse_args()
    print_header("task", ["from scratch", "fine-tuned"])
    for task in (Task(name, arguments.suite) for name in arguments.tasks):
        name = f"{task.name} trained baselines {arguments.steps}"
        result = compute_cached(arguments.keep, name, measure_baselines, task, arguments.steps)
        print_row(task.name, [result["scratch"], result.get("fine_tuned", "no weights")])


if __name__ == "__main__":
    main()
