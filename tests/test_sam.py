"""SAM with prompts: a tiny seeded model, with the transformers processor as the oracle."""

import json
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import toys
import transformers

import ttafit
from ttafit.models.backends.sam import SamBackend
from ttafit.transforms import Flip, Rotate, Rotate90, View, Zoom

BOX, POINT = [6, 10, 30, 25], [40, 8]


def save_sam(directory):
    """Save a model, an image with a bright spot at `POINT`, and a card whose prompts are `BOX` and `POINT`."""
    torch.manual_seed(0)
    size = {"image_size": 64, "patch_size": 8}
    vision = {"hidden_size": 16, "output_channels": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 16}
    config = transformers.SamConfig(
        vision_config=size | vision | {"global_attn_indexes": [0], "num_pos_feats": 8, "initializer_range": 0.3},
        prompt_encoder_config=size | {"hidden_size": 16},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
        initializer_range=0.3,
    )
    transformers.SamModel(config).save_pretrained(directory / "sam")
    sizes = {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}
    transformers.SamProcessor(transformers.SamImageProcessor(**sizes)).save_pretrained(directory / "sam")
    pixels = np.random.default_rng(0).integers(0, 100, (32, 48, 3), np.uint8)
    pixels[POINT[1] - 1 : POINT[1] + 2, POINT[0] - 1 : POINT[0] + 2] = 255
    PIL.Image.fromarray(pixels).save(directory / "image.png")
    (directory / "prompts.json").write_text(json.dumps({"image.png": [{"box": BOX, "points": [POINT]}]}))
    (directory / "sam.toml").write_text('model = "sam"\nprompts = "prompts.json"\n')
    return directory / "sam.toml"


@pytest.fixture
def card_path(tmp_path):
    return save_sam(tmp_path)


def test_mask_matches_transformers_pipeline(card_path, tmp_path):
    network = transformers.SamModel.from_pretrained(tmp_path / "sam")
    processor = transformers.SamProcessor.from_pretrained(tmp_path / "sam")
    image = PIL.Image.open(tmp_path / "image.png")
    inputs = processor(image, input_boxes=[[BOX]], input_points=[[POINT]], return_tensors="pt").to(torch.float32)
    with torch.no_grad():
        masks = network(**inputs, multimask_output=False).pred_masks
    expected = processor.post_process_masks(masks, inputs["original_sizes"], inputs["reshaped_input_sizes"])[0][0, 0]
    assert 0.1 < expected.float().mean() < 0.9
    assert (ttafit.predict(card_path, tmp_path / "image.png") == expected.numpy()).mean() > 0.98


def test_documented_prompts_give_two_classes(card_path, tmp_path):
    prompts = re.search(
        r"```json prompts.json\n(.*?)```", (Path(__file__).parents[1] / "docs/models.md").read_text(), re.S
    )
    (tmp_path / "prompts.json").write_text(prompts[1])
    model = ttafit.load_model(toys.write_documented_card("sam.toml", tmp_path), model="hf:sam")
    assert set(np.unique(ttafit.predict(model, tmp_path / "image.png"))) >= {1, 2}


@pytest.mark.parametrize("transform", [Flip(left_right=True), Rotate90(1), Zoom(1.3), Rotate(15)])
def test_prompts_follow_view_geometry(card_path, tmp_path, monkeypatch, transform):
    calls, segment_image = [], SamBackend._segment_image
    monkeypatch.setattr(SamBackend, "_segment_image", lambda *call: calls.append(call[1:]) or segment_image(*call))
    ttafit.predict(card_path, tmp_path / "image.png", ttafit.Policy(views=[View((transform,))]))
    image, (prompt,) = calls[0]
    row, column = prompt.points[0].round().astype(int)
    assert (column, row) != tuple(POINT) and image[0, row, column] > 0.95 * image[0].max()


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"other.png": []}, "no entry 'image.png'"),
        ({"image.png": [{"box": [0, 0, 20, 40]}]}, "inside the image"),
        ({"image.png": [{"points": [POINT], "label": 3}]}, "the label 3"),
        ({"image.png": [{"bbox": BOX}]}, "cannot be read"),
    ],
)
def test_invalid_prompts_are_rejected(card_path, tmp_path, prompts, message):
    (tmp_path / "prompts.json").write_text(json.dumps(prompts))
    with pytest.raises(ttafit.InputError, match=message):
        ttafit.predict(card_path, tmp_path / "image.png")
