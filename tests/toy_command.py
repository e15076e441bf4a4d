"""The toy model as an external command with nnU-Net's file names. Arguments: input directory, output, log, options."""

import sys
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image


def segment_slices(slices):
    kernel = np.arange(1.0, 10)
    kernel[4] = 90
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(slices, [(0, 0), (1, 1), (1, 1)], "edge"), (3, 3), (1, 2))
    return np.digitize((windows * kernel.reshape(3, 3) / kernel.sum()).sum((-2, -1)), (0.44, 0.7)).astype(np.uint8)


input_directory, output_directory, log_path = map(Path, sys.argv[1:4])
with log_path.open("a") as file:
    for path in sorted(input_directory.iterdir()):
        output_path = output_directory / path.name.replace("_0000", "")
        if path.suffix == ".png":
            PIL.Image.fromarray(segment_slices(np.asarray(PIL.Image.open(path))[None] / 255)[0]).save(output_path)
        else:
            volume = nibabel.load(path)
            mask = segment_slices(volume.get_fdata().T / 255)
            nibabel.save(nibabel.Nifti1Image(mask.T, volume.affine), output_path)
            if "--save_probabilities" in sys.argv:
                probabilities = np.stack([np.where(mask == index, 0.8, 0.1) for index in range(3)])
                probabilities = probabilities[:, :, ::-1] if "--flip" in sys.argv else probabilities
                np.savez(output_directory / f"{path.name.partition('_')[0]}.npz", probabilities=probabilities)
                (output_directory / "case.pkl").touch()
            file.write(f"{volume.get_data_dtype()} {sorted(map(float, volume.header.get_zooms()))}\n")
    file.write("start\n")
