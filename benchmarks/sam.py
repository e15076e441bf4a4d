"""SAM on chest X-rays, with one box per lung: python benchmarks/sam.py SUITE [--budget N]

The boxes are those of the labels' components, widened by 5% on each side, so the scores assume a careful user.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import PIL.Image
from scipy import ndimage

import ttafit

MARGIN, MIN_AREA_FRACTION = 0.05, 0.01


def create_prompts(label_path: Path) -> list[dict]:
    components, prompts = ndimage.label(np.asarray(PIL.Image.open(label_path).convert("L")) > 0)[0], []
    for rows, columns in ndimage.find_objects(components):
        start, stop = np.array([columns.start, rows.start]), np.array([columns.stop, rows.stop]) - 1
        if np.prod(stop - start) > MIN_AREA_FRACTION * components.size:
            box = np.clip([start - MARGIN * (stop - start), stop + MARGIN * (stop - start)], 0, components.shape[::-1])
            prompts.append({"box": box.ravel().tolist()})
    return prompts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", type=Path, help="the directory with data/lungs-montgomery")
    parser.add_argument("--test-cases", type=int, default=12, help="how many cases to score, from case 4")
    parser.add_argument("--budget", type=int, help="also fit a policy on case 1; each view costs 64 evaluations")
    parser.add_argument("--device", default="cpu", help="where SAM runs")
    arguments = parser.parse_args()
    images, labels = (
        sorted((arguments.suite / "data/lungs-montgomery" / kind).iterdir()) for kind in ("images", "labels")
    )
    test_cases = slice(3, 3 + arguments.test_cases)
    with tempfile.TemporaryDirectory() as directory:
        prompts = {image.name: create_prompts(label) for image, label in zip(images, labels, strict=True)}
        (prompts_path := Path(directory, "prompts.json")).write_text(json.dumps(prompts))
        model = ttafit.load_model(
            "hf:facebook/sam-vit-base", prompts=str(prompts_path), labels=[0, 255], device=arguments.device
        )
        for budget in [None, arguments.budget] if arguments.budget else [None]:
            policy = budget and ttafit.fit(model, images[0], labels[0], unlabelled=images[3:15], budget=budget)
            scores = ttafit.evaluate(ttafit.predict(model, images[test_cases], policy), labels[test_cases], model=model)
            print(f"{'fitted' if budget else 'baseline'}: Dice {scores.mean['dice']:.3f} on {len(scores.cases)} cases")


if __name__ == "__main__":
    main()
