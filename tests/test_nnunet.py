"""nnU-Net model directories with seeded random weights. nnU-Net's own predictor is the oracle."""

import json

import nibabel
import numpy as np
import PIL.Image
import pytest
import torch
import toys
from scipy import ndimage

import ttafit
from ttafit.api.predictor_factory import create_predictor
from ttafit.core.card import read_card, serialize_card

pytest.importorskip("nnunetv2")

from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

CLASS_LABELS = {"background": 0, "liver": 1, "tumor": 2, "ignore": 3}
REGION_LABELS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
INTENSITY_PROPERTIES = {"mean": 110.0, "std": 35.0, "percentile_00_5": 40.0, "percentile_99_5": 190.0}


def create_configuration(patch_size, spacing, schemes, use_mask):
    dimensions = len(patch_size)
    arguments = {
        "n_stages": 2,
        "features_per_stage": [4, 8],
        "conv_op": f"torch.nn.Conv{dimensions}d",
        "kernel_sizes": [[3] * dimensions] * 2,
        "strides": [[1] * dimensions, [2] * dimensions],
        "n_conv_per_stage": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": patch_size,
        "spacing": spacing,
        "normalization_schemes": schemes,
        "use_mask_for_norm": [use_mask] * len(schemes),
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
        },
    }
    for role, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        configuration[f"resampling_fn_{role}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{role}_kwargs"] = {
            "is_seg": role == "seg",
            "order": order,
            "force_separate_z": None,
        }
    return configuration


def save_model_directory(
    directory,
    patch_size=(8, 24, 16),
    spacing=(2.5, 1.0, 1.0),
    schemes=("ZScoreNormalization",),
    use_mask=False,
    labels=CLASS_LABELS,
    transpose=(0, 1, 2),
    reader="SimpleITKIO",
    folds=(0,),
):
    configuration = create_configuration(patch_size, spacing, schemes, use_mask)
    plans = {
        "configurations": {"test": configuration},
        "transpose_forward": transpose,
        "transpose_backward": np.argsort(transpose).tolist(),
        "image_reader_writer": reader,
        "foreground_intensity_properties_per_channel": dict.fromkeys(range(len(schemes)), INTENSITY_PROPERTIES),
    }
    dataset = {"channel_names": dict(enumerate(schemes)), "labels": labels, "regions_class_order": [1, 2, 3]}
    directory.mkdir(parents=True)
    (directory / "plans.json").write_text(json.dumps(plans))
    (directory / "dataset.json").write_text(json.dumps(dataset))
    for seed, fold in enumerate(folds):
        torch.manual_seed(seed)
        network = get_network_from_plans(
            *configuration["architecture"].values(), len(schemes), 3, deep_supervision=True
        )
        head_weight = network.decoder.seg_layers[-1].weight.data
        head_weight -= head_weight.mean(1, keepdim=True)  # The features have one mean, so this balances the classes.
        checkpoint = {"network_weights": network.state_dict(), "trainer_name": "nnUNetTrainer"}
        checkpoint |= {
            "init_args": {"configuration": "test", "device": torch.device("cpu")},
            "_best_ema": np.float32(1),
        }
        (directory / f"fold_{fold}").mkdir()
        torch.save(checkpoint, directory / f"fold_{fold}" / "checkpoint_final.pth")
    return directory


def save_case(directory, shape=(30, 44, 14), spacing=(1.0, 1.0, 2.5), channel_count=1):
    """Save one file per channel, with an asymmetric border of zeros, and return the paths."""
    paths = [directory / "images" / f"case_{channel:04}.nii.gz" for channel in range(channel_count)]
    paths[0].parent.mkdir()
    for seed, path in enumerate(paths):
        voxels = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
        voxels = np.pad((120 + 40 * voxels / voxels.std()).clip(1), [(3, 0), (2, 5), (0, 1)])
        voxels[3:12, 2:10] = 0
        nibabel.save(nibabel.Nifti1Image(voxels.astype(np.int16), np.diag([-spacing[0], *spacing[1:], 1])), path)
    return paths


def predict_with_nnunet(model_directory, image_paths, output_path):
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(model_directory), None)
    reader = PlansManager(str(model_directory / "plans.json")).image_reader_writer_class()
    voxels, properties = reader.read_images([str(path) for path in image_paths])
    reader.write_seg(predictor.predict_single_npy_array(voxels, properties), str(output_path), properties)
    return read_mask(output_path)


def read_mask(path):
    return np.asarray(PIL.Image.open(path) if path.suffix == ".png" else nibabel.load(path).dataobj)


def assert_agreement(mask, expected):
    assert np.bincount(expected.ravel()).max() < 0.9 * expected.size
    assert (mask == expected).mean() >= 0.995


SCENARIOS = {
    "native spacing": ({}, {}),
    "resampled": ({"folds": (0, 3)}, {"spacing": (1.3, 0.8, 1.9)}),
    "thick slices": ({"use_mask": True}, {"spacing": (0.8, 0.8, 4.0)}),
    "thinner than the patch": ({"patch_size": (16, 48, 16)}, {"shape": (30, 30, 5)}),
    "one window": ({"patch_size": (16, 32, 32)}, {"shape": (32, 32, 16)}),
    "two channels": ({"schemes": ("CTNormalization", "RescaleTo01Normalization")}, {"channel_count": 2}),
    "regions": ({"labels": REGION_LABELS}, {"spacing": (1.3, 0.8, 1.9)}),
    "transposed": ({"transpose": (2, 0, 1), "spacing": (1.5, 2.0, 1.0)}, {}),
    "2D": ({"patch_size": (24, 16), "spacing": (1.2, 0.9)}, {}),
    "2D reoriented": (
        {"patch_size": (24, 16), "spacing": (2, 1), "transpose": (1, 0, 2), "reader": "NibabelIOWithReorient"},
        {},
    ),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_mask_matches_nnunet_predictor(tmp_path, cli, name):
    model_options, case_options = SCENARIOS[name]
    directory, paths = save_model_directory(tmp_path / "model", **model_options), save_case(tmp_path, **case_options)
    cli("predict", "--model", directory, "--images", tmp_path / "images", "--out", tmp_path / "masks")
    (mask_path,) = (tmp_path / "masks").glob("*.nii.gz")
    assert_agreement(read_mask(mask_path), predict_with_nnunet(directory, paths, tmp_path / "expected.nii.gz"))


def test_rgb_image_mask_matches_nnunet_predictor(tmp_path):
    directory = save_model_directory(
        tmp_path / "model", (32, 32), (1, 1), ["RGBTo01Normalization"] * 3, reader="NaturalImage2DIO"
    )
    pixels = np.stack([toys.create_scan(seed)[0] for seed in range(3)], -1)[:, :50]
    PIL.Image.fromarray(pixels).save(tmp_path / "image.png", dpi=(300, 300))
    expected = predict_with_nnunet(directory, [tmp_path / "image.png"], tmp_path / "expected.png")
    assert_agreement(ttafit.predict(directory, tmp_path / "image.png"), expected)


def test_fitted_policy_predicts(tmp_path):
    directory, (path,) = save_model_directory(tmp_path / "model"), save_case(tmp_path, spacing=(1.2, 0.9, 3))
    label = np.digitize(read_mask(path), [130, 160]).astype(np.uint8)
    policy = ttafit.fit(directory, path, label, budget=20, complete=True)
    assert policy.fit.evaluations <= 20 and policy.model.classes == (0, 1, 2)
    assert ttafit.predict(directory, path, policy).shape == label.shape


def test_skipped_windows_have_no_weight(tmp_path):
    """Windows are blended as logits, in which a window of zeros would mean equal probabilities."""
    card = ttafit.load_model(save_model_directory(tmp_path / "model", (32, 32), (1, 1))).card
    keys = card.model_dump(include={"nnunet", "size", "channels", "normalize", "output"}) | {"labels": [0, 1]}
    image = ttafit.Image.from_array(np.pad(np.full((6, 6), 200, np.uint8), (8, 82), constant_values=10))
    results, window_counts = [], []
    for exact in (True, False):
        counts = []
        model = ttafit.load_model(
            lambda batch, counts=counts: counts.append(len(batch)) or np.concatenate([0 * batch + 8, batch], 1),
            **keys,
            exact=exact,
        )
        predictor = create_predictor(model, None, tta="flips", read_reference=lambda: image)
        results += predictor.predict_images([predictor.prepare_image(image)])
        window_counts.append(sum(counts))
    assert np.sum(results[0].mask.pixels) == 36 and np.array_equal(results[0].mask.pixels, results[1].mask.pixels)
    assert results[1].quality == pytest.approx(results[0].quality, abs=0.002)
    assert window_counts[1] < 0.7 * window_counts[0]


def test_preprocessing_survives_card_file(tmp_path):
    card = ttafit.load_model(save_model_directory(tmp_path / "model")).card
    (tmp_path / "card.toml").write_bytes(serialize_card(card))
    assert read_card(str(tmp_path / "card.toml"))[0].nnunet == card.nnunet


def test_documented_card_selects_folds_and_checkpoint(tmp_path):
    card_path = toys.write_documented_card("nnunet.toml", tmp_path)
    directory = save_model_directory(tmp_path / read_card(str(card_path))[0].model, folds=(0, 1, 2))
    expected_paths = [path.rename(path.with_stem("checkpoint_best")) for path in sorted(directory.glob("*/*.pth"))][:2]
    assert list(ttafit.load_model(card_path).backend.capabilities.source_files[2:]) == expected_paths


def test_directory_layouts_and_class_names(tmp_path):
    directory = save_model_directory(tmp_path / "nnUNetTrainer__plans__test", labels=REGION_LABELS, folds=(0, 1, "all"))
    for source, keys, expected_folds in (
        (tmp_path, {}, ["fold_0", "fold_1"]),
        (directory / "fold_1", {}, ["fold_1"]),
        (directory, {"folds": ["all"]}, ["fold_all"]),
    ):
        model = ttafit.load_model(source, **keys)
        assert [path.parent.name for path in model.backend.capabilities.source_files[2:]] == expected_folds
    assert model.card.class_names == ("background", "whole without core", "core without enhancing", "enhancing")
    with pytest.raises(ttafit.InputError, match=r"no checkpoint_final\.pth in fold_0, fold_4"):
        ttafit.load_model(directory, folds=[0, 4])
    save_model_directory(tmp_path / "nnUNetTrainer__plans__other")
    with pytest.raises(ttafit.InputError, match="several nnU-Net models"):
        ttafit.load_model(tmp_path)
