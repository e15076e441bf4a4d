"""Whether OptTTA and SaGTTA fail by their losses or by their optimization: python benchmarks/label_free_losses.py

One sub-policy is optimized on the first case with its label. Each label-free method then starts from that solution.
If the method lowers its loss and the Dice together, a better optimizer would not help it.
"""

from dataclasses import replace

import numpy as np
import torch
from method_runs import LABEL_FREE_METHODS, METHOD_TITLES
from protocol import Task, create_parser, print_header, print_row

import ttafit
from ttafit.fitting.published.batches import BatchSampler
from ttafit.fitting.published.operations import create_views, enumerate_sub_policies, pack_parameters, sample_noise
from ttafit.fitting.published.optimizer import SubPolicyOptimizer
from ttafit.inference.dataset import prepare_labeled_cases, read_dataset
from ttafit.inference.view_predictor import ViewPredictor
from ttafit.policy.schema import SubPolicy

_OPERATIONS = {"gamma", "blur", "contrast", "brightness", "resize_crop"}
_BATCH_SIZE, _TEST_BATCH_SIZE, _LEARNING_RATE = 4, 12, 0.02


def print_task(task: Task, step_count: int) -> None:
    model, image, label = (
        ttafit.load_model(task.get_card_path("-torch")),
        task.list_files("images")[0],
        task.list_files("labels")[0],
    )
    (case,) = prepare_labeled_cases(read_dataset(model, image, label, None), model, None, is_complete=True)
    predictor, sampler = ViewPredictor(model), BatchSampler(model, [case.case])
    pool = enumerate_sub_policies(len(_OPERATIONS), group_orientations=False)
    initial = next(entry for entry in pool if entry.parameters.keys() == _OPERATIONS)
    osatta = SubPolicyOptimizer(
        predictor, "osatta", replace(sampler, labels=[case.label]), 0, _BATCH_SIZE, _LEARNING_RATE
    )
    supervised = SubPolicy(parameters=osatta.run_steps([initial], step_count)[0][0].parameters)

    for method in LABEL_FREE_METHODS:
        optimizer = replace(osatta, method=method, sampler=sampler)
        ((adapted, _),) = optimizer.run_steps([supervised], step_count)
        rows = {"baseline": SubPolicy(parameters={}), "fitted with the label": supervised, "then by this loss": adapted}
        for title, sub_policy in rows.items():
            rng = np.random.default_rng(1)
            noise = sample_noise(_TEST_BATCH_SIZE, rng)
            pixels, _ = sampler.sample_batch(sub_policy.parameters, pack_parameters([sub_policy]), noise[None], rng)
            terms = replace(optimizer, batch_size=_TEST_BATCH_SIZE).compute_loss_terms(pixels)
            mask = ttafit.predict(
                model, image, ttafit.Policy(views=create_views([sub_policy], torch.zeros_like(noise[:1])))
            )
            cells = [
                sum(terms.values()).item(),
                ", ".join(f"{name} {value.item():.3f}" for name, value in terms.items()),
                ttafit.evaluate(mask, label, model=model).mean["dice"],
                f"{np.count_nonzero(mask) / np.count_nonzero(case.label):.0%}",
            ]
            print_row(task.name, [METHOD_TITLES[method], title, *cells])


def main() -> None:
    argument_parser = create_parser(__doc__, ["prostate-hk", "prostate-bidmc", "robust-bidmc"])
    argument_parser.add_argument("--steps", type=int, default=50, help="of each optimization")
    arguments = argument_parser.parse_args()
    print_header("task", ["loss of", "parameters", "loss", "weighted terms", "Dice", "predicted volume"])
    for name in arguments.tasks:
        print_task(Task(name, arguments.suite), arguments.steps)


if __name__ == "__main__":
    main()
