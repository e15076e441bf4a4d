"""Peak memory of `predict` on large inputs, and against the number of views: python benchmarks/memory.py"""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
from processes import TTAFIT, measure_process
from protocol import Task, create_parser, print_header, print_row


def tile_array(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(array, [(0, length) for length in shape], "wrap")[tuple(map(slice, shape))]


def measure_memory(page_task: Task, volume_task: Task, directory: Path) -> None:
    page = np.asarray(PIL.Image.open(page_task.list_files("images")[5]))
    for name, shape in {"small.png": (1000, 1000), "large.png": (10000, 14200)}.items():
        PIL.Image.fromarray(tile_array(page, shape)).save(directory / name, compress_level=1)
    volume = nibabel.load(volume_task.list_files("images")[5])
    voxels = tile_array(np.asarray(volume.dataobj).astype(np.int16), (512, 512, 300))
    nibabel.save(nibabel.Nifti1Image(voxels, volume.affine), directory / "volume.nii")
    runs = [(page_task, "1 megapixel", "small.png", ("--tta", "random", "--views", str(count))) for count in (4, 40)]
    for task, title, name in (
        (page_task, "142 megapixels", "large.png"),
        (volume_task, "512 × 512 × 300", "volume.nii"),
    ):
        task.fit(task.load_model(), [2], out=(policy := directory / f"{name}.json"))
        runs += [(task, title, name, ()), (task, title, name, ("--policy", policy))]
    print_header("input", ["options", "seconds", "peak GB"])
    for index, (task, title, name, options) in enumerate(runs):
        arguments = (
            "--model",
            task.get_card_path(),
            "--images",
            directory / name,
            "--out",
            directory / str(index),
            *options,
        )
        seconds, gigabytes = measure_process(*TTAFIT, "predict", *arguments)
        description = " ".join(option for option in options if isinstance(option, str))
        print_row(title, [description, f"{seconds:.0f}", f"{gigabytes:.2f}"])


if __name__ == "__main__":
    suite = create_parser(__doc__).parse_args().suite
    with tempfile.TemporaryDirectory() as directory:
        measure_memory(Task("pages-phibd", suite), Task("prostate-hk", suite), Path(directory))
