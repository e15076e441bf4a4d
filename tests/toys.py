"""A tiny model with known outputs, and cohorts with and without a domain shift."""

import warnings
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
import tomli_w
import torch
from torch import nn

from ttafit.demo.phantoms import create_phantom
from ttafit.policy.schema import BoundaryRefinerWeights, ShapeCorrectorWeights

KEYS = {"channels": 1, "normalize": "dtype", "output": "logits", "labels": [0, 1, 2], "multiple_of": 4}


def create_network(dimensions=2, channels=1):
    """Class 1 above a brightness of 0.44, and class 2 above 0.7. Its kernel is asymmetric, so that flips matter."""
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if dimensions == 2 else (nn.Conv3d, nn.BatchNorm3d)
    layers = nn.Sequential(
        conv(channels, 1, 3, padding=1, bias=False, padding_mode="replicate"), norm(1, eps=1e-8), conv(1, 3, 1)
    )
    kernel = torch.arange(1.0, 3**dimensions + 1)
    kernel[len(kernel) // 2] = 2 * kernel.sum()
    with torch.no_grad():
        layers[0].weight.copy_((kernel / kernel.sum() / channels).reshape([3] * dimensions))
        layers[1].running_mean.fill_(0.27), layers[1].bias.fill_(0.27)
        layers[1].running_var.fill_(0.04), layers[1].weight.fill_(0.2)
        layers[2].weight.copy_(torch.tensor([0.0, 40, 80]).reshape(layers[2].weight.shape))
        layers[2].bias.copy_(torch.tensor([0, -40 * 0.44, -40 * (0.44 + 0.7)]))
    return layers.eval()


def wrap_as_function(module):
    return lambda batch: module(torch.from_numpy(batch)).detach().numpy()


def create_function():
    return wrap_as_function(create_network())


def write_onnx(module, path, shape=(1, 1, 32, 32), free=(0, 2, 3), outputs=("logits",), opset=18):
    shape = [max(length, 2) if axis in free else length for axis, length in enumerate(shape)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (torch.rand(shape),),
            path,
            input_names=["image"],
            output_names=list(outputs),
            dynamic_shapes=[dict.fromkeys(free, torch.export.Dim.DYNAMIC)],
            opset_version=opset,
            external_data=False,
            verbose=False,
        )
    return path


def create_scan(seed, dark=False):
    """Return 8-bit pixels and their label. The model fails on a dark scan."""
    pixels, label = create_phantom(np.random.default_rng(seed))
    pixels, label = pixels[16:80, 16:80], label[16:80, 16:80]
    return (np.rint(255 * 0.75 * (pixels / 255) ** 1.3).astype(np.uint8) if dark else pixels), label


def create_volume(seed, dark=False, slices=8):
    """(slices, rows, columns), whose organ fades out towards the ends."""
    pixels, label = create_scan(seed, dark)
    y, x = np.mgrid[:64, :56]
    centre = np.argwhere(label).mean(0)
    radii = 26 * np.sin(np.linspace(0, np.pi, slices))
    inside = np.hypot(y - centre[0], x - centre[1]) < radii[:, None, None]
    return np.where(inside | (label[:, :56] == 0), pixels[:, :56], 40).astype(np.uint8), label[:, :56] * inside


def _create_random_weights(weight_class, foreground_count):
    """Return weights under which every feature matters."""
    rng, inputs = np.random.default_rng(0), weight_class.count_inputs(foreground_count)
    return weight_class(
        hidden=rng.normal(0, 0.3, (4, inputs)).tolist(),
        output=rng.normal(0, 0.5, (foreground_count, inputs + 4)).tolist(),
    )


def create_refiner(foreground_count=2):
    return _create_random_weights(BoundaryRefinerWeights, foreground_count)


def create_shape_corrector_weights(foreground_count=2):
    return _create_random_weights(ShapeCorrectorWeights, foreground_count)


def write_image(pixels, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(pixels).save(path, **options)
    return path


def read_image(path):
    return np.asarray(PIL.Image.open(path))


AFFINE = np.array([[-1.5, 0, 0, 40], [0, -1.2, 0, 30], [0, 0, 4, -10], [0, 0, 0, 1]])


def write_volume(slices, path, affine=AFFINE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.ascontiguousarray(slices.T), affine), path)
    return path


def read_volume(path):
    return np.asarray(nibabel.load(path).dataobj).T


def write_documented_card(name, directory):
    """The card of that name in docs/models.md."""
    text = (Path(__file__).parents[1] / "docs" / "models.md").read_text()
    (directory / name).write_text(text.partition(f"```toml {name}\n")[2].partition("```")[0])
    return directory / name


def write_card(path, **keys):
    Path(path).write_text(tomli_w.dumps(keys))
    return path
