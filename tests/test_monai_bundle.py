"""MONAI bundles, against values that tests/fixtures/monai/generate.py recorded from MONAI."""

import json
from pathlib import Path

import nibabel
import pytest
import torch
import toys
import yaml
from safetensors.torch import load_file

import ttafit
from ttafit.networks import monai

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "monai"
RECORDED = load_file(FIXTURE_DIRECTORY / "recorded.safetensors")
COMPONENTS = json.loads((FIXTURE_DIRECTORY / "components.json").read_text())


def get_state_dict(name):
    prefix = f"{name}/weights/"
    return {key.removeprefix(prefix): value for key, value in RECORDED.items() if key.startswith(prefix)}


def build_network(name):
    arguments = dict(COMPONENTS["networks"][name])
    network = getattr(monai, arguments.pop("_target_").rpartition(".")[2])(**arguments).eval()
    network.load_state_dict(get_state_dict(name))
    return network


def save_bundle(directory, transforms=(), file_name="inference.json", **entries):
    steps = [{"_target_": "LoadImaged"}, {"_target_": "Orientationd", "axcodes": "RAS"}, *transforms]
    config = {
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        "network_def": COMPONENTS["networks"]["residual_unet"],
        "preprocessing": {"_target_": "Compose", "transforms": [step | {"keys": "image"} for step in steps]},
        "inferer": {"_target_": "SlidingWindowInferer", "roi_size": [16, 12, 8], "device": "@device"},
    }
    for name in ("configs", "models"):
        (directory / name).mkdir(parents=True)
    serialize = json.dumps if file_name.endswith(".json") else yaml.safe_dump
    (directory / "configs" / file_name).write_text(serialize(config | entries))
    torch.save(get_state_dict("residual_unet"), directory / "models" / "model.pt")
    return directory


def assert_recorded_mask(model_path, name):
    path = (model_path if model_path.is_dir() else model_path.parent) / "scan.nii"
    nibabel.save(nibabel.Nifti1Image(RECORDED["voxels"].numpy(), RECORDED["affine"].numpy()), path)
    mask = nibabel.Nifti1Image(ttafit.predict(model_path, path), RECORDED["affine"].numpy())
    assert (nibabel.as_closest_canonical(mask).get_fdata() == RECORDED[f"{name}/ras_mask"].numpy()).mean() > 0.995


@pytest.mark.parametrize("name", COMPONENTS["networks"])
def test_architecture_matches_monai(name):
    torch.testing.assert_close(
        build_network(name)(RECORDED[f"{name}/input"]), RECORDED[f"{name}/output"], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("name", COMPONENTS["intensity_transforms"])
def test_mask_matches_monai(tmp_path, name):
    save_bundle(tmp_path / "spleen_ct_segmentation", COMPONENTS["intensity_transforms"][name])
    assert_recorded_mask(toys.write_documented_card("bundle.toml", tmp_path), name)


def test_other_architecture_requires_exported_program(tmp_path):
    network_definition = {"_target_": "SwinUNETR", "in_channels": 1, "out_channels": 3}
    save_bundle(tmp_path, COMPONENTS["intensity_transforms"]["window"], network_def=network_definition)
    with pytest.raises(ttafit.InputError, match=r"SwinUNETR cannot be imported.*model\.pt2"):
        ttafit.load_model(tmp_path)
    program = torch.export.export(build_network("residual_unet"), (torch.zeros(1, 1, 16, 12, 8),))
    torch.export.save(program, tmp_path / "models" / "model.pt2")
    assert_recorded_mask(tmp_path, "window")


def test_references_and_expressions_become_card_keys(tmp_path):
    postprocessing = [{"_target_": "Activationsd", "sigmoid": True}, {"_target_": "AsDiscreted", "threshold": 0.3}]
    save_bundle(
        tmp_path,
        [
            {"_target_": "Spacingd", "pixdim": "@pixdim"},
            {"_target_": "GaussianSmoothd", "_disabled_": "@options::fine"},
        ],
        "inference.yaml",
        options={"fine": True, "step": 1.5},
        pixdim="$[@options#step, 1, 2 * @options#step] if @options#fine else [3, 3, 3]",
        postprocessing={"_target_": "Compose", "transforms": "@steps"},
        steps=postprocessing,
    )
    metadata = {"network_data_format": {"outputs": {"pred": {"channel_def": {"0": "core", "1": "whole", "2": "rim"}}}}}
    (tmp_path / "configs" / "metadata.json").write_text(json.dumps(metadata))
    card = ttafit.load_model(tmp_path).card
    assert (card.spacing, card.size, card.axes) == ((3, 1, 1.5), (8, 12, 16), "SAR")
    assert (card.task, card.threshold, card.class_names) == ("multilabel", 0.3, ("background", "core", "whole", "rim"))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({"_target_": "HistogramNormalized"}, "HistogramNormalize has no equivalent"),
        ({"_target_": "Spacingd", "pixdim": "$compute_spacing()"}, "requires running Python"),
    ],
)
def test_unsupported_preprocessing_is_rejected(tmp_path, step, message):
    with pytest.raises(ttafit.InputError, match=message):
        ttafit.load_model(save_bundle(tmp_path, [step]))
