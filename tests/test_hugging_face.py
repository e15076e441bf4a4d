"""Hugging Face models, with the image processor's output as the oracle."""

import json

import numpy as np
import PIL.Image
import pytest
import torch
import toys
import transformers

import ttafit
from ttafit.models.loaders.hugging_face import measure_processor

RGB_PIXELS = np.stack([toys.create_scan(seed)[0] for seed in range(3)], -1)


def save_segformer(directory):
    """Save a small seeded network, and a processor configuration that relies on the class defaults."""
    torch.manual_seed(0)
    encoder = {"hidden_sizes": 8, "depths": 1, "sr_ratios": 2, "num_attention_heads": 1, "patch_sizes": 7, "strides": 4}
    config = transformers.SegformerConfig(
        **{key: [value] for key, value in (encoder | {"mlp_ratios": 2}).items()},
        num_encoder_blocks=1,
        decoder_hidden_size=8,
        id2label={0: "road", 1: "sky", 2: "tree"},
        initializer_range=0.3,
    )
    network = transformers.SegformerForSemanticSegmentation(config).eval()
    network.save_pretrained(directory)
    settings = {"image_processor_type": "SegformerImageProcessor", "size": {"height": 48, "width": 40}}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return network


def test_mask_matches_transformers_pipeline(tmp_path):
    network, processor = save_segformer(tmp_path), transformers.AutoImageProcessor.from_pretrained(tmp_path)
    with torch.no_grad():
        outputs = network(**processor(PIL.Image.fromarray(RGB_PIXELS), return_tensors="pt"))
    (expected,) = processor.post_process_semantic_segmentation(outputs, [(64, 64)])
    assert expected.flatten().bincount().max() < 0.9 * expected.numel()
    for model in (
        ttafit.load_model(tmp_path),
        ttafit.load_model(toys.write_documented_card("segformer.toml", tmp_path), model="hf:."),
    ):
        assert model.card.class_names == ("road", "sky", "tree")
        assert (ttafit.predict(model, RGB_PIXELS) == expected.numpy()).mean() > 0.95


@pytest.mark.parametrize(
    ("class_name", "settings"),
    [
        ("SegformerImageProcessor", {"do_resize": False}),
        ("SegformerImageProcessor", {"size": 64, "do_rescale": False}),
        ("DPTImageProcessor", {"size": 64}),
        ("BeitImageProcessor", {"size": 64, "do_normalize": False}),
        ("MobileViTImageProcessor", {"size": 64, "crop_size": 64}),
    ],
)
def test_model_input_matches_processor_output(class_name, settings):
    processor, model_inputs = getattr(transformers, class_name)(**settings), []
    keys = measure_processor(processor)
    ttafit.predict(
        ttafit.load_model(lambda batch: model_inputs.append(batch) or batch, output="logits", **keys), RGB_PIXELS
    )
    expected = processor(PIL.Image.fromarray(RGB_PIXELS), return_tensors="pt")["pixel_values"]
    np.testing.assert_allclose(model_inputs[-1], expected, rtol=1e-4, atol=1e-3)
