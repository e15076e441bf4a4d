"""Meta-learn the auto-encoder's initial weights with Reptile (Nichol, Achiam and Schulman, 2018).

A task is one corpus, or the typeset pages.
"""

import degradation
import torch
from corpora import CORPUS_WEIGHTS, Page, compute_page_weights, read_pages
from options import configure_torch, create_parser
from page_synthesis import PageSynthesizer
from safetensors.torch import save_file
from torch import Tensor, nn
from train_pages import compute_ink_loss
from typesetting import typeset_pages

from ttafit.documents.auto_encoder import AutoEncoder

PATCH_SIZE = (80, 80)
JOINT_FRACTION, JOINT_LEARNING_RATE = 0.75, 1.5e-3
INNER_STEP_COUNT, INNER_LEARNING_RATE = 5, 2e-4
TYPESET_TASK = "typeset"


def sample_task_patches(synthesizer: PageSynthesizer, pages: list[Page], task: str, count: int) -> Tensor:
    """Return patches (N, 5, H, W) of RGB, ink and loss weight that contain pixels of no other corpus than `task`."""
    weights = [float(page.corpus == task) for page in pages]
    synthesizer.real_atlas.weights = torch.tensor(weights if any(weights) else compute_page_weights(pages))
    if task == TYPESET_TASK:
        batch = synthesizer.sample_pages(count, PATCH_SIZE, 1.0, strength=0.5, real_paper_fraction=0.0)
    else:
        batch = synthesizer.sample_pages(count, PATCH_SIZE, 0.0, strength=0.5)
    batch = degradation.simulate_scan(batch)
    return torch.cat([batch.image, (batch.ink > 0.5).float(), batch.weight], 1).half()


@torch.no_grad()
def initialize_batch_norm(network: AutoEncoder, image: Tensor) -> None:
    """Set the running statistics from one batch, which standardizes the activations of the untrained `network`."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1.0
    network(image)
    network.eval()


def meta_train(tasks: dict[str, Tensor], step_count: int, batch_size: int) -> AutoEncoder:
    """Train on all `tasks` jointly, which converges faster from random weights, and then with Reptile."""
    # Evaluation mode disables dropout and batch statistics, which one patch cannot estimate.
    network = AutoEncoder().to(memory_format=torch.channels_last).eval()
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    pool = torch.cat(list(tasks.values()))
    patch_count = len(pool) // len(tasks)
    task_weights = torch.tensor([CORPUS_WEIGHTS.get(task, 0.1) ** 0.5 for task in tasks])
    initialize_batch_norm(network, pool[torch.randperm(len(pool))[: 8 * batch_size], :3].float())

    def run_step(task_indices: Tensor | int, learning_rate: float) -> None:
        batch = pool[task_indices * patch_count + torch.randint(patch_count, (batch_size,))].float()
        logits = network(batch[:, :3].contiguous(memory_format=torch.channels_last))
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        compute_ink_loss(logits, batch[:, 3:4], batch[:, 4:]).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()

    joint_step_count = round(JOINT_FRACTION * step_count)
    for progress in torch.linspace(0, 1, joint_step_count).tolist():
        learning_rate = JOINT_LEARNING_RATE * min(0.05 + progress / 0.03, 1.05 - progress)
        run_step(torch.multinomial(task_weights, batch_size, replacement=True), learning_rate)
    outer_step_sizes = torch.linspace(0.5, 0.02, (step_count - joint_step_count) // INNER_STEP_COUNT).tolist()
    for outer_step, outer_step_size in enumerate(outer_step_sizes):
        initial_values = [parameter.detach().clone() for parameter in network.parameters()]
        for _ in range(INNER_STEP_COUNT):
            run_step(outer_step % len(tasks), INNER_LEARNING_RATE)
        for parameter, initial_value in zip(network.parameters(), initial_values, strict=True):
            parameter.data.lerp_(initial_value, 1 - outer_step_size)
    return network


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--patches", type=int, default=1536, help="the number of patches per task")
    parser.add_argument("--steps", type=int, default=1500, help="the number of optimizer steps")
    parser.add_argument("--exclude", choices=CORPUS_WEIGHTS, help="a corpus to leave out, for benchmarks/few_shot.py")
    parser.set_defaults(batch_size=8, text_pages=24)
    arguments = parser.parse_args()
    typeset = typeset_pages(arguments.fonts, arguments.text_pages)
    configure_torch()
    pages, _ = read_pages(arguments.data)
    synthesizer = PageSynthesizer(pages, typeset)
    chunk_size = min(128, arguments.patches)
    tasks = {
        task: torch.cat(
            [sample_task_patches(synthesizer, pages, task, chunk_size) for _ in range(arguments.patches // chunk_size)]
        )
        for task in [*CORPUS_WEIGHTS, TYPESET_TASK]
        if task != arguments.exclude
    }
    network = meta_train(tasks, arguments.steps, arguments.batch_size)
    save_file({name: value.cpu().contiguous() for name, value in network.state_dict().items()}, arguments.out)


if __name__ == "__main__":
    main()
