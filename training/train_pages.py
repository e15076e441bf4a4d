"""Train the network of the bundled page model, preferably on a GPU. docs/documents.md gives the command."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from corpora import Page, read_pages
from degradation import compute_luminance
from options import configure_torch, create_parser
from page_synthesis import PageSynthesizer
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from typesetting import typeset_pages

from ttafit.documents.page_network import STRIDE, PageNetwork

CROP_SIZE = (320, 320)
# Synthesis is bound by kernel launches, so one call produces the batches of several steps.
STEPS_PER_SYNTHESIS = 8
PEAK_LEARNING_RATE, WARMUP_FRACTION, CHECKPOINT_COUNT = 3e-3, 0.03, 8
Batches = Iterator[tuple[Tensor, ...]]


def generate_batches(synthesizer: PageSynthesizer, batch_size: int) -> Batches:
    while True:
        batch = synthesizer.sample_batch(STEPS_PER_SYNTHESIS * batch_size, CROP_SIZE)
        for indices in torch.randperm(len(batch.image)).split(batch_size):
            yield compute_luminance(batch.image[indices]), batch.ink[indices], batch.weight[indices]


def compute_ink_loss(logits: Tensor, ink: Tensor, weight: Tensor) -> Tensor:
    """Cross-entropy plus the soft Dice loss per sample, as the contests average the F-measure over pages."""
    probabilities, ink = logits.sigmoid() * weight, ink * weight
    overlap, total = ((tensor.sum((1, 2, 3)) + 500) for tensor in (2 * probabilities * ink, probabilities + ink))
    return functional.binary_cross_entropy_with_logits(logits, ink, weight) + 0.5 * (1 - overlap / total).mean()


@torch.no_grad()
def compute_f_measures(network: nn.Module, pages: list[Page]) -> list[float]:
    scores = []
    for page in pages:
        height, width = page.image.shape
        padded = np.pad(page.image, [(0, -height % STRIDE), (0, -width % STRIDE)], "reflect")
        logits = network(torch.as_tensor(padded)[None, None])
        prediction = (logits[0, 0, :height, :width] > 0).cpu().numpy()
        scores.append(round(200 * float((prediction & page.ink).sum() / (prediction.sum() + page.ink.sum())), 2))
    return scores


def save_weights(network: nn.Module, path: Path) -> None:
    """Store the convolution kernels as float16."""
    state = {name: value.half() if value.ndim == 4 else value for name, value in network.state_dict().items()}
    save_file({name: value.cpu().contiguous() for name, value in state.items()}, path)


def train_network(network: nn.Module, batches: Batches, seconds: float) -> Iterator[str]:
    """Train for `seconds` with a warm-up and a linear decay. Yield a status at each checkpoint, in evaluation mode."""
    network.to(memory_format=torch.channels_last)
    kernels = [parameter for parameter in network.parameters() if parameter.ndim == 4]
    vectors = [parameter for parameter in network.parameters() if parameter.ndim < 4]
    groups = [{"params": kernels, "weight_decay": 0.08}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.02
    start_time, checkpoint_count, losses = math.inf, 0, []
    for step, (image, *targets) in enumerate(batches, 1):
        progress = max(0, time.monotonic() - start_time) / seconds
        for group in optimizer.param_groups:
            group["lr"] = PEAK_LEARNING_RATE * max(1e-3, min(progress / WARMUP_FRACTION, 1, (1 - progress) / 0.7))
        with torch.autocast("cuda", torch.bfloat16, enabled=image.is_cuda):
            logits = network(image)
        loss = compute_ink_loss(logits.float(), *targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
        start_time = min(start_time, time.monotonic())  # The first step, which loads the kernels, is not timed.
        if progress * CHECKPOINT_COUNT >= checkpoint_count + 1:
            network.eval()
            yield f"{progress:.0%}, step {step}: loss {float(torch.stack(losses).mean()):.4f}"
            network.train()
            checkpoint_count, losses = checkpoint_count + 1, []
        if progress >= 1:
            return


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--seconds", type=float, default=240, help="the wall-clock training time")
    arguments = parser.parse_args()
    typeset = typeset_pages(arguments.fonts, arguments.text_pages)
    configure_torch()
    training_pages, validation_pages = read_pages(arguments.data)
    network = PageNetwork()
    batches = generate_batches(PageSynthesizer(training_pages, typeset), arguments.batch_size)
    for status in train_network(network, batches, arguments.seconds):
        save_weights(network, arguments.out)
        print(status, "validation F-measures", *compute_f_measures(network, validation_pages), flush=True)


if __name__ == "__main__":
    main()
