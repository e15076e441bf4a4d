# /// script
# requires-python = "==3.14.*"
# dependencies = ["monai", "nibabel", "pillow", "safetensors", "torchio", "ttach", "torch<2.16"]
# ///
# MONAI 1.6.2 does not import on torch 2.16.
"""Eight views of each image with another library, as a whole process: peer_process.py LIBRARY CARD IMAGES OUT"""

import runpy
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import PIL.Image
import torch
from torch import Tensor, nn
from torch.nn import functional

SlicePredictor = Callable[[Tensor], Tensor]
"""From (slices, channels, rows, columns) to (slices, classes, rows, columns)."""


class ProbabilityNetwork(nn.Module):
    def __init__(self, network: nn.Module, is_3d: bool) -> None:
        super().__init__()
        self.network, self.is_3d = network, is_3d

    def forward(self, slices: Tensor) -> Tensor:
        logits = self.network(slices.transpose(0, 1)[None])[0].transpose(0, 1) if self.is_3d else self.network(slices)
        return logits.softmax(1)


def create_ttach_predictor(network: nn.Module) -> SlicePredictor:
    import ttach

    return ttach.SegmentationTTAWrapper(network, ttach.aliases.d4_transform())


def create_monai_predictor(network: nn.Module) -> SlicePredictor:
    from monai.data import MetaTensor, TestTimeAugmentation
    from monai.transforms import Compose, RandFlipd, RandRotate90d

    def infer(batch: MetaTensor) -> Tensor:
        return MetaTensor(network(batch.as_tensor()[0].transpose(0, 1).contiguous()).transpose(0, 1)[None])

    device = next(network.parameters()).device
    transforms = Compose([RandFlipd("image", 0.5, 2), RandRotate90d("image", 0.75, spatial_axes=(1, 2))])
    predict_augmented = TestTimeAugmentation(
        transforms, 1, inferrer_fn=infer, device=device, orig_key="image", nearest_interp=False, progress=False
    )
    return lambda slices: (
        predict_augmented({"image": slices.transpose(0, 1)}, num_examples=8)[1].as_subclass(Tensor).transpose(0, 1)
    )


def create_torchio_predictor(network: nn.Module) -> SlicePredictor:
    """TorchIO has no exact 90° rotation, so it takes the four flips twice."""
    import torchio

    def predict_augmented(batch: Tensor) -> Tensor:
        flips = [torchio.Flip(axes) for axes in ((), (0,), (1,), (0, 1))] * 2
        volume = batch.permute(1, 2, 3, 0)
        outputs = (flip(network(flip(volume).permute(3, 0, 1, 2)).permute(1, 2, 3, 0)) for flip in flips)
        return sum(outputs).permute(3, 0, 1, 2)

    return predict_augmented


PEERS = {"ttach": create_ttach_predictor, "MONAI": create_monai_predictor, "TorchIO": create_torchio_predictor}


def create_peer_predictor(library: str, card_path: Path) -> Callable[[Iterable[Path], Path], None]:
    card = tomllib.loads(card_path.read_text())
    module_path, _, name = card["model"].rpartition(":")
    network = runpy.run_path(str(card_path.parent / module_path))[name](card_path.parent / card["weights"])
    predict_augmented = PEERS[library](ProbabilityNetwork(network, card.get("dimensions") == 3))
    values = np.array(card["labels"], np.uint8)

    def predict_mask(slices: np.ndarray) -> np.ndarray:
        low, high = np.percentile(slices, (0.5, 99.5)) if card["normalize"] == "percentile" else (0, 255)
        pixels = torch.from_numpy(((slices - low) / (high - low)).clip(0, 1)).float()
        height, width = pixels.shape[2:]
        output = predict_augmented(functional.pad(pixels, (0, -width % 8, 0, -height % 8), "reflect"))
        return values[output[..., :height, :width].max(1).indices.numpy(force=True)]

    @torch.no_grad()
    def predict(images: Iterable[Path], output_directory: Path) -> None:
        output_directory.mkdir(parents=True)
        for path in images:
            if path.name.endswith(".nii.gz"):
                import nibabel

                volume = nibabel.load(path)
                mask = predict_mask(volume.get_fdata(dtype=np.float32).T[:, None])
                nibabel.save(nibabel.Nifti1Image(mask.T, volume.affine), output_directory / path.name)
            else:
                pixels = np.atleast_3d(PIL.Image.open(path)).astype(np.float32).transpose(2, 0, 1)
                PIL.Image.fromarray(predict_mask(pixels[None])[0]).save(output_directory / f"{path.stem}.png")

    return predict


if __name__ == "__main__":
    create_peer_predictor(sys.argv[1], Path(sys.argv[2]))(sorted(Path(sys.argv[3]).iterdir()), Path(sys.argv[4]))
