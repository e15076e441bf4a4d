"""Learn a policy from one labelled case, or a few."""

import time
from argparse import ArgumentParser, Namespace

import ttafit
from ttafit.cli import options, terminal

_PUBLISHED_OPTIONS = {
    "operations": (int, "N, the operations in a sub-policy (5)"),
    "top": (int, "k, the sub-policies kept (3)"),
    "samples": (int, "M, the views drawn from each (128)"),
    "steps": (int, "gradient steps per sub-policy (3,000; without labels, 1,000)"),
    "batch": (int, "slices or patches per step (12)"),
    "learning_rate": (float, "the learning rate of AdamW (0.001; opttta, 0.01)"),
    "exploit": (int, "optimization steps per image when predicting, for opttta and sagtta (100); 0 is off"),
}
_KEYWORDS = "unlabelled out method budget seed ignore_label complete resume_from views_only force workers scheduler"


def add_arguments(parser: ArgumentParser) -> None:
    options.add_model_options(parser, takes_masks=True)
    options.add_path_option(parser, "--images", "the labelled cases; any here without a label count as unlabelled")
    options.add_path_option(
        parser, "--labels", "their masks, paired by name; for a classifier, a CSV file of name,label", required=False
    )
    options.add_path_option(
        parser, "--unlabelled", "the rest of the cohort, on which each step is validated", required=False
    )
    parser.add_argument("--out", required=True, metavar="FILE", help="the policy to write, such as policy.json")
    parser.add_argument("--method", default="search", help="search (the default), osatta, opttta or sagtta")
    parser.add_argument("--budget", type=int, metavar="N", help="model evaluations of 128 × 128 pixels (search: 4,500)")
    parser.add_argument(
        "--resume-from", metavar="FILE", help="continue an earlier policy's search with more labels, at half the budget"
    )
    parser.add_argument(
        "--views-only", action="store_true", help="pure test-time augmentation: no corrector or other post-processing"
    )
    options.add_ignore_label_option(parser)
    parser.add_argument("--complete", action="store_true", help="declare that a label which looks partial is complete")
    options.add_seed_option(parser)
    options.add_force_option(parser)
    group = parser.add_argument_group("published methods")
    for name, (value_type, description) in _PUBLISHED_OPTIONS.items():
        group.add_argument("--" + name.replace("_", "-"), type=value_type, metavar="N", help=description)
    options.add_worker_options(parser)


def run_command(arguments: Namespace) -> int:
    model, start_time = options.load_model_from_arguments(arguments), time.monotonic()
    method_options = options.select_arguments(arguments, *_PUBLISHED_OPTIONS)
    with terminal.show_progress() as progress:
        policy = ttafit.fit(
            model,
            arguments.images,
            arguments.labels,
            progress=progress,
            options={name: value for name, value in method_options.items() if value is not None},
            **options.select_arguments(arguments, *_KEYWORDS.split()),
        )
    print(f"{policy}\nThe fit took {time.monotonic() - start_time:.0f} s. The policy is in {arguments.out}.")
    if policy.fit and policy.fit.verdict == "failed":
        terminal.print_message(f"The fit failed. {policy.fit.notes[0]}")
        return 1
    return 0
