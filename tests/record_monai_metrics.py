"""Record MONAI's metrics on seeded masks, as the reference values of test_metrics.py.

MONAI 1.6.2 requires torch 2.13 or earlier, so run this in a separate environment: python tests/record_monai_metrics.py
"""

import json
import zlib
from pathlib import Path

import numpy as np
from scipy import ndimage

REFERENCE_PATH = Path(__file__).parent / "fixtures" / "monai_metrics.json"


def create_random_mask(seed, shape, class_count=3):
    """Return smooth random regions, with half of the voxels as background."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 2)
    return np.digitize(noise, np.quantile(noise, np.linspace(0.5, 1, class_count)[:-1])).astype(np.uint8)


def create_mask_pair(seed, shape, class_count):
    """Return a prediction and a label, which are similar for an even `seed` and independent for an odd one."""
    label = create_random_mask(seed, shape, class_count)
    prediction = create_random_mask(seed + 1000, shape, class_count) if seed % 2 else np.roll(label, (1, 2), (-2, -1))
    return prediction, label


def compute_checksum(masks):
    return zlib.crc32(np.stack(masks).tobytes())


def record_case(seed):
    import torch
    from monai import metrics

    rng = np.random.default_rng(seed)
    shape, class_count = [(7, 20, 24), (30, 34)][seed // 2 % 2], [2, 3, 9][seed % 3]
    spacing, tolerance = rng.uniform(0.3, 5, len(shape)).round(3).tolist(), round(rng.uniform(0.5, 6), 3)
    masks = create_mask_pair(seed, shape, class_count)
    one_hot = [torch.nn.functional.one_hot(torch.from_numpy(mask).long()).movedim(-1, 0)[None] for mask in masks]
    confusion_matrix = metrics.get_confusion_matrix(*one_hot, include_background=False)
    scores = {
        "dice": metrics.compute_dice(*one_hot, include_background=False),
        "hd95": metrics.compute_hausdorff_distance(*one_hot, percentile=95, spacing=spacing),
        "surface_dice": metrics.compute_surface_dice(*one_hot, [tolerance] * (class_count - 1), spacing=spacing),
        "precision": metrics.compute_confusion_matrix_metric("precision", confusion_matrix),
        "recall": metrics.compute_confusion_matrix_metric("recall", confusion_matrix),
    }
    return {
        "seed": seed,
        "shape": shape,
        "class_count": class_count,
        "spacing": spacing,
        "tolerance": tolerance,
        "checksum": compute_checksum(masks),
        "scores": {key: [round(value, 6) for value in values[0].tolist()] for key, values in scores.items()},
    }


if __name__ == "__main__":
    import monai

    cases = ",\n".join(json.dumps(record_case(seed)) for seed in range(24))
    REFERENCE_PATH.write_text(f'{{"monai_version": "{monai.__version__}", "cases": [\n{cases}\n]}}\n')
