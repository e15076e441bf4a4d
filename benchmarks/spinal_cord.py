"""The OSATTA paper's Table 1: python benchmarks/spinal_cord.py [DIRECTORY] --device cuda

Without DIRECTORY, a U-Net is trained on the first two scans of the suite's spinal-gm, and adapted to the other six.
DIRECTORY holds the paper's data, from the 2016 Spinal Cord Gray Matter Segmentation Challenge, as
site1-sc01-image.nii.gz, site1-sc01-mask-r1.nii.gz and so on. Then site 1 is the source and site 3 the target.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import pstdev
from typing import Any

import nibabel
import numpy as np
import torch
from method_runs import Experiment, add_run_arguments
from protocol import create_parser, print_header, print_row
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

import ttafit
from ttafit.fitting.published.losses import compute_dice_loss
from ttafit.inference.dataset import prepare_labeled_cases, read_dataset
from ttafit.models.model import Model

ROWS = {
    "OptTTA": ("opttta", 1, True, 0.7943),
    "SaGTTA, no exploitation": ("sagtta", 1, False, 0.7806),
    "SaGTTA": ("sagtta", 1, True, 0.8016),
    "OSATTA, one case": ("osatta", 1, False, 0.8197),
    "OSATTA, three cases": ("osatta", 3, False, 0.8229),
    "default, one case": ("search", 1, False, None),
}
"""The method, the number of cases, the use of exploitation, and the Dice in the paper."""
_PUBLISHED_BASELINE = 0.5709
_FIELD_OF_VIEW_MM, _INPUT_SIZE, _WIDTHS = 50, 64, (8, 16, 32, 64, 128)

type Scans = tuple[list[Any], list[Any]]
"""Images and their labels."""


class ClassicUNet(nn.Module):
    """The layout of the reference code: five levels, concatenated skips, and 18 batch-norm layers."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList(map(_create_block, (1, *_WIDTHS[:-1]), _WIDTHS))
        self.decoder = nn.ModuleList(_create_block(3 * width, width) for width in _WIDTHS[-2::-1])
        self.head = nn.Conv2d(_WIDTHS[0], class_count, 1)

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for block in self.encoder:
            skips.append(features := block(functional.max_pool2d(features, 2) if skips else features))
        for block, skip in zip(self.decoder, skips[-2::-1], strict=True):
            features = block(torch.cat([skip, functional.interpolate(features, scale_factor=2.0)], 1))
        return self.head(features)


def _create_block(input_width: int, width: int) -> nn.Module:
    convolutions = (nn.Conv2d(count, width, 3, padding=1, bias=False) for count in (input_width, width))
    return nn.Sequential(*(nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU()) for layer in convolutions))


def read_challenge_site(directory: Path, site: int) -> Scans:
    """Return the central 50 mm of each scan, and the majority vote of its raters."""
    images, labels = [], []
    for path in sorted(directory.glob(f"site{site}-sc*-image.nii.gz")):
        volume = nibabel.load(path)
        masks = [nibabel.load(mask).get_fdata() for mask in directory.glob(path.name.replace("image", "mask-r*"))]
        label = np.stack([(np.stack(masks) == value).sum(0) for value in range(3)]).argmax(0).astype(np.uint8)
        spacing = tuple(map(float, volume.header.get_zooms()))
        margins = np.maximum(0, volume.shape[:2] - _FIELD_OF_VIEW_MM / np.array(spacing[:2])).astype(int) // 2
        crop = tuple(slice(margin, length - margin) for margin, length in zip(margins, volume.shape, strict=False))
        images.append(ttafit.Image.from_array(volume.get_fdata()[crop].T, spacing=spacing[::-1]))
        labels.append(label[crop].T)
    if len(images) < 4:
        raise SystemExit(f"{directory}: it has {len(images)} scans of site {site}, and at least 4 are required.")
    return images, labels


def train_network(network: nn.Module, model: Model, scans: Scans, step_count: int) -> None:
    """Train with flips, 90° rotations and shifts. Intensities are not augmented."""
    cases = prepare_labeled_cases(read_dataset(model, *scans, None), model, None, is_complete=True)
    images = torch.cat([entry.case.read_region(entry.case.box) for entry in cases])
    labels = torch.cat([entry.read_label(entry.case.box) for entry in cases]).long()
    optimizer = torch.optim.Adam(network.to(memory_format=torch.channels_last).train().parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=step_count)
    rng = np.random.default_rng(0)
    for _ in range(step_count):
        indices, turns, shift = rng.integers(len(images), size=8), rng.integers(4), rng.integers(-6, 7, 2).tolist()
        flipped_axes = [-1] * rng.integers(2)
        batch, target = (
            values[indices].flip(flipped_axes).rot90(turns, (-2, -1)).roll(shift, (-2, -1))
            for values in (images, labels)
        )
        logits = network(batch)
        one_hot = functional.one_hot(target, logits.shape[1]).movedim(-1, 1)
        optimizer.zero_grad()
        (functional.cross_entropy(logits, target) + compute_dice_loss(logits.softmax(1), one_hot)).backward()
        optimizer.step()
        scheduler.step()


def create_experiment(arguments: argparse.Namespace) -> Experiment:
    keys = {"channels": 1, "size": _INPUT_SIZE, "other_sizes": "resize", "normalize": "percentile", "output": "logits"}
    if arguments.directory:
        source, target = (read_challenge_site(arguments.directory, site) for site in (1, 3))
        keys["labels"] = [0, 1, 2]
    else:
        images, labels = (
            sorted(Path(arguments.suite, "data/spinal-gm", kind).iterdir()) for kind in ("images", "labels")
        )
        source, target = (images[:2], labels[:2]), (images[2:], labels[2:])
        keys |= {"labels": [0, 1], "axes": "SPL"}
    torch.manual_seed(0)
    network = ClassicUNet(len(keys["labels"]))
    load_model, weights_path = partial(ttafit.load_model, network, **keys), None
    if arguments.keep and (weights_path := arguments.keep / "spinal.safetensors").exists():
        network.load_state_dict(load_file(weights_path))
    else:
        train_network(network, load_model(), source, arguments.training_steps)
        if weights_path:
            weights_path.parent.mkdir(parents=True, exist_ok=True)
            save_file({name: value.contiguous() for name, value in network.state_dict().items()}, weights_path)
    return Experiment("spinal", load_model, *target, arguments)


def create_method_parser() -> argparse.ArgumentParser:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("directory", type=Path, nargs="?", help="the challenge's training data")
    argument_parser.add_argument("--training-steps", type=int, default=600, help="the U-Net's optimizer steps")
    argument_parser.add_argument("--budget", type=int, help="evaluations per fit, in place of each default schedule")
    add_run_arguments(argument_parser, view_count=None)
    return argument_parser


def main(argv: list[str] | None = None) -> None:
    arguments = create_method_parser().parse_args(argv)
    experiment = create_experiment(arguments)
    rows = {"baseline": (experiment.measure_baseline(), _PUBLISHED_BASELINE)} | {
        title: (experiment.measure_method(method, arguments.budget, case_count=count, exploit=exploit), published)
        for title, (method, count, exploit, published) in ROWS.items()
    }
    print_header("method", ["Dice", "evaluations", "Dice in the paper"])
    for title, (result, published) in rows.items():
        dice = f"{result['dice']:.3f} ± {pstdev(result['cases']):.3f}" if result else "not run"
        cost = f"{result['evaluations']:,}" if result and "evaluations" in result else ""
        print_row(title, [dice, cost, published or ""])


if __name__ == "__main__":
    main()
