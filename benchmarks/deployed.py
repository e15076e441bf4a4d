# /// script
# dependencies = ["ttafit", "monai", "nnunetv2", "ttach", "torch<2.16"]  # MONAI 1.6.2 does not import on torch 2.16.
# tool.uv.sources.ttafit = { path = "..", editable = true }
# tool.uv.override-dependencies = ["torch<2.16"]
# ///
"""Networks of deployed size beside ttach, MONAI and nnU-Net, from files to files: uv run benchmarks/deployed.py"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import deployed_networks as networks
import nibabel
import numpy as np
import PIL.Image
import torch
import ttach
from monai.inferers import sliding_window_inference
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from torch import Tensor, nn
from torch.nn import functional

import ttafit

type Predict = Callable[[list[Path], Path], object]


def predict_with_ttach(network: nn.Module, pixels: Tensor) -> Tensor:
    wrapper = ttach.SegmentationTTAWrapper(nn.Sequential(network, nn.Softmax(1)), ttach.aliases.d4_transform())
    height, width = pixels.shape[2:]
    return wrapper(functional.pad(pixels, (0, -width % 8, 0, -height % 8), "reflect"))[..., :height, :width]


def predict_with_monai(network: nn.Module, pixels: Tensor, window: int) -> Tensor:
    infer = partial(
        sliding_window_inference, roi_size=[window] * 3, sw_batch_size=4 if pixels.is_cuda else 1, mode="gaussian"
    )
    return sum(infer(pixels.flip(axes), predictor=network).softmax(1).flip(axes) for axes in ([], [4], [3], [3, 4]))


def predict_with_nnunet(network: nn.Module, pixels: Tensor, window: int) -> Tensor:
    """Its windows overlap by a quarter, as the others' do, which is faster than its default of a half."""
    predictor = nnUNetPredictor(
        0.75, perform_everything_on_device=pixels.is_cuda, device=pixels.device, allow_tqdm=False
    )
    predictor.network, predictor.allowed_mirroring_axes = network, (1, 2)
    predictor.configuration_manager = SimpleNamespace(patch_size=[window] * 3)
    predictor.label_manager = SimpleNamespace(num_segmentation_heads=2)
    return predictor.predict_sliding_window_return_logits(pixels[0])[None]


@torch.inference_mode()
def run_peer(
    predict: Callable[[Tensor], Tensor], device: str, uses_autocast: bool, paths: list[Path], directory: Path
) -> None:
    directory.mkdir()
    for path in paths:
        volume = nibabel.load(path) if path.suffix == ".gz" else None
        values = np.asarray(volume.dataobj).T if volume else np.array(PIL.Image.open(path))
        with torch.autocast(device, enabled=uses_autocast):
            mask = predict(torch.from_numpy(values).to(device)[None, None] / 255)[0].argmax(0).byte().cpu().numpy()
        if volume:
            nibabel.save(nibabel.Nifti1Image(mask.T, volume.affine), directory / path.name)
        else:
            PIL.Image.fromarray(mask).save(directory / path.name, compress_level=1)


def write_cases(create: Callable[[], tuple[Tensor, Tensor]], count: int, directory: Path) -> list[Path]:
    for index in range(count):
        for kind, values in zip(("images", "labels"), create(), strict=True):
            array = (values * 255 if kind == "images" else values).byte().cpu().numpy()
            (directory / kind).mkdir(exist_ok=True)
            if array.ndim == 3:
                nibabel.save(nibabel.Nifti1Image(array.T, np.eye(4)), directory / kind / f"{index}.nii.gz")
            else:
                PIL.Image.fromarray(array).save(directory / kind / f"{index}.png", compress_level=1)
    return sorted((directory / "images").iterdir())


def measure_seconds(predict: Predict, paths: list[Path], directory: Path, repeat_count: int) -> float:
    """Return the median time. With several repeats, one more run comes first as a warm-up."""
    times = []
    for repeat in reversed(range(repeat_count + (repeat_count > 1))):
        start = time.perf_counter()
        predict(paths, directory.with_name(f"{directory.name} {repeat}"))
        times.append(time.perf_counter() - start)
    return median(times[-repeat_count:])


def run_workload(spatial_dims: int, arguments: argparse.Namespace, directory: Path) -> None:
    device, window = arguments.device, arguments.window
    torch.manual_seed(0)
    keys = {"normalize": "dtype", "output": "logits", "labels": [0, 1], "device": device}
    if spatial_dims == 2:
        network = networks.UNet(2, (64, 128, 256, 512)).eval().to(device)
        create, count = partial(networks.create_page, tuple(arguments.page), device), arguments.pages
        keys, tta, peer = keys | {"multiple_of": 8}, "d4", partial(predict_with_ttach, network)
        create_patch = partial(networks.create_page, (128, 128), device)
    else:
        network = networks.UNet(3, (32, 64, 128, 256, 320, 320)).eval().to(device)
        create, count = partial(networks.create_volume, tuple(arguments.volume), device, window), arguments.volumes
        keys, tta, peer = keys | {"size": [window] * 3}, "flips", partial(predict_with_monai, network, window=window)
        create_patch = partial(networks.create_volume_patch, device)
    weights_path = (arguments.keep or directory) / f"{spatial_dims}D {arguments.steps}.pt"
    if weights_path.exists():
        network.load_state_dict(torch.load(weights_path))
    else:
        networks.train_network(network, create_patch, 2 if spatial_dims == 2 else 1, arguments.steps)
        weights_path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), weights_path)
    torch.manual_seed(1)
    paths = write_cases(create, count, directory)
    runs: dict[str, Predict] = {"peer, float32": partial(run_peer, peer, device, False)}
    runs |= {"peer, autocast": partial(run_peer, peer, device, True)} if device != "cpu" else {}
    if spatial_dims == 3 and device != "cpu":
        runs["nnU-Net, autocast"] = partial(
            run_peer, partial(predict_with_nnunet, network, window=window), device, True
        )
    for name, exact in (("ttafit, exact", True), ("ttafit", False)):
        model = ttafit.load_model(network, **keys, exact=exact)
        runs[name] = lambda paths, out, model=model: ttafit.predict(model, paths, tta=tta, out=out)
    for name, predict in runs.items():
        seconds = measure_seconds(predict, paths, directory / name, arguments.repeats)
        references = (directory / other for other in ("peer, float32 0", "ttafit, exact 0", "labels"))
        scores = [
            f"{ttafit.evaluate(directory / f'{name} 0', path).mean['dice']:.4f}" if path.exists() else ""
            for path in references
        ]
        print(f"| {spatial_dims}D | {name} | {seconds:.2f} |", " | ".join(scores), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where both sides run")
    parser.add_argument("--dimensions", type=int, nargs="+", default=[2, 3], help="the workloads to run")
    parser.add_argument("--steps", type=int, default=250, help="training steps")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="store the trained weights here, and reuse them")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs")
    parser.add_argument("--pages", type=int, default=15, help="the number of pages")
    parser.add_argument("--page", type=int, nargs=2, default=[1200, 1000], help="their rows and columns")
    parser.add_argument("--volumes", type=int, default=2, help="the number of volumes")
    parser.add_argument("--volume", type=int, nargs=3, default=[192, 256, 256], help="their slices, rows and columns")
    parser.add_argument("--window", type=int, default=128, help="the side of the 3D network's input")
    arguments = parser.parse_args()
    print(
        "| network | run | seconds | Dice with the peer | Dice with exact | Dice with the labels |\n" + "|---" * 6 + "|"
    )
    for spatial_dims in arguments.dimensions:
        with tempfile.TemporaryDirectory() as directory:
            run_workload(spatial_dims, arguments, Path(directory))


if __name__ == "__main__":
    main()
