"""Whole processes beside the peers, with the same PyTorch model and eight views: python benchmarks/peers.py"""

import subprocess
import tempfile
import tomllib
from functools import cache
from pathlib import Path

import tomli_w
from peer_process import PEERS
from processes import TTAFIT, copy_cohort, measure_process
from protocol import Task, create_parser, print_header, print_row

import ttafit

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
PEER_SCRIPT = BENCHMARK_DIRECTORY / "peer_process.py"
WORKLOADS = {
    "pages": ("pages-phibd", 2),
    "RGB images": ("retina-chase", 2),
    "volumes, 2D model": ("heart-lge", 4),
    "volumes, 3D model": ("heart-lge", 1),
}
"""Each workload's task, and the number of cases in its small size."""


@cache
def find_peer_python() -> str:
    """Return the interpreter of the peers' own environment, which uv creates from the script's metadata."""
    subprocess.run(["uv", "sync", "--quiet", "--compile-bytecode", "--script", PEER_SCRIPT], check=True)
    return subprocess.check_output(["uv", "python", "find", "--script", PEER_SCRIPT], text=True).strip()


def create_card(workload: str, task: Task, directory: Path) -> Path:
    card_2d = task.get_card_path("-torch")
    if "3D" not in workload:
        return card_2d
    keys = tomllib.loads(card_2d.read_text())
    del keys["size"]
    weights = str(card_2d.with_name(keys["weights"]).resolve())
    keys |= {
        "model": f"{BENCHMARK_DIRECTORY / 'inflated_network.py'}:load",
        "weights": weights,
        "dimensions": 3,
        "multiple_of": 1,
    }
    (directory / "3d.toml").write_text(tomli_w.dumps(keys))
    return directory / "3d.toml"


def compare_with_peers(workload: str, task: Task, count: int, peers: list[str], directory: Path) -> None:
    images, labels = copy_cohort(task, count, directory)
    card = create_card(workload, task, directory)
    calls = {"ttafit": (*TTAFIT, "predict", "--tta", "d4", "--model", card, "--images", images, "--out")}
    calls |= {peer: (find_peer_python(), PEER_SCRIPT, peer, card, images) for peer in peers}
    ttafit_seconds, cells = 0.0, []
    for name, call in calls.items():
        seconds, _ = measure_process(*call, directory / name)
        dice = ttafit.evaluate(directory / name, labels, model=card).mean["dice"]
        cells.append(
            f"{seconds / ttafit_seconds:.2f} ({dice:.3f})" if ttafit_seconds else f"{seconds:.1f} s ({dice:.3f})"
        )
        ttafit_seconds = ttafit_seconds or seconds
    print_row(workload, [str(count), *cells])


def main() -> None:
    argument_parser = create_parser(__doc__)
    argument_parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    argument_parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    argument_parser.add_argument("--times", type=int, nargs="+", default=[1, 10], help="multiples of the small size")
    arguments = argument_parser.parse_args()
    print_header("workload", ["cases", "ttafit", *arguments.peers])
    for workload in arguments.workloads:
        name, count = WORKLOADS[workload]
        for multiple in arguments.times:
            with tempfile.TemporaryDirectory() as directory:
                compare_with_peers(
                    workload, Task(name, arguments.suite), count * multiple, arguments.peers, Path(directory)
                )


if __name__ == "__main__":
    main()
