from dataclasses import dataclass

import numpy as np
import pytest
import torch
import toys
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import exposure

import ttafit
from ttafit import transforms as t
from ttafit.core.grid import BoundingBox, Grid
from ttafit.inference.case import prepare_case
from ttafit.transforms.affine import invert_affine
from ttafit.transforms.base import TRANSFORMS, IntensitySample
from ttafit.transforms.resampling import compute_valid_mask, resample

IMAGES = torch.rand(2, 3, 20, 28, generator=torch.Generator().manual_seed(0))


def apply_transforms(*transforms, images=IMAGES, spatial_dims=2):
    view = t.View(transforms)
    values = images.transpose(0, 1).reshape(1, images.shape[1], 1, -1)
    sample = IntensitySample(values, lambda function: function(-torch.ones(1, 5, 1, 1).to(images)))
    matrix, grid = view.compute_affine(Grid.create(images[:, 0].shape), spatial_dims)
    images = view.build_intensity_function(sample)(images, sample.illumination)
    return resample(images, invert_affine(matrix), grid.shape, spatial_dims)


@pytest.mark.parametrize("transform_class", TRANSFORMS.values(), ids=lambda cls: cls.tag)
def test_default_parameters_are_the_identity(transform_class):
    torch.testing.assert_close(apply_transforms(transform_class(), spatial_dims=3), IMAGES, atol=2e-6, rtol=0)


@pytest.mark.parametrize(
    ("transform", "reference"),
    [
        (t.Gamma(0.6), lambda x: exposure.adjust_gamma(x, 0.6)),
        (t.Contrast(1.4), lambda x: (1.4 * x).clip(0, 1)),
        (t.Brightness(-0.2), lambda x: (x - 0.2).clip(0, 1)),
        (t.Invert(1), lambda x: 1 - x),
        (t.Blur(1.3), lambda x: ndimage.gaussian_filter(x, (0, 0, 1.3, 1.3), mode="mirror", radius=(0, 0, 3, 3))),
        (
            t.IntensityCurve((0.1, -0.05, 0.03)),
            lambda x: (x + sum(b * np.sin(k * np.pi * x) for k, b in enumerate((0.1, -0.05, 0.03), 1))).clip(0, 1),
        ),
        (t.ColorMatrix((0, 0, 1, 0, 1, 0, 1, 0, 0)), lambda x: x[:, ::-1]),
        (t.Flip(1, 0), lambda x: x[..., ::-1]),
        (t.Flip(0, 1), lambda x: x[..., ::-1, :]),
        (t.Rotate90(1), lambda x: np.rot90(x, 1, (2, 3))),
        (t.Rotate(20), lambda x: ndimage.rotate(x, 20, (2, 3), reshape=False, order=1, mode="mirror")),
        (t.FlipSlices(1), lambda x: x[::-1]),
    ],
    ids=lambda value: getattr(value, "tag", ""),
)
def test_transform_matches_reference(transform, reference):
    np.testing.assert_allclose(apply_transforms(transform, spatial_dims=3), reference(IMAGES.numpy()), atol=2e-5)


def test_3d_transforms_do_not_move_the_slices_of_a_2d_model():
    torch.testing.assert_close(apply_transforms(t.FlipSlices(1), t.Zoom(depth=2.0)), IMAGES)


def test_out_of_plane_rotation_matches_numpy():
    volume = torch.rand(9, 1, 9, 6, generator=torch.Generator().manual_seed(0))
    actual = apply_transforms(t.Rotate3d(pitch=90), images=volume, spatial_dims=3)
    np.testing.assert_allclose(actual, np.rot90(volume, 1, (0, 2)), atol=2e-5)


def test_tabulated_curves_approximate_their_composition():
    curves = t.Contrast(1.3), t.Brightness(0.1), t.Gamma(1.8), t.Invert(1), t.Contrast(0.7), t.Brightness(0.3)
    expected = (0.7 * (1 - (1.3 * IMAGES + 0.1) ** 1.8) + 0.3).clamp(0, 1)
    torch.testing.assert_close(apply_transforms(*curves), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("radius", [4, 11, 16, 64])
def test_bias_field_correction_divides_by_a_gaussian_blur_in_any_region(model, radius):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(501, 610)), radius / 2)
    image = (0.4 + 0.08 * noise / noise.std()).astype(np.float32)
    expected = image * (0.43 / (ndimage.gaussian_filter(image, radius, mode="mirror") + 0.03)) ** 0.8
    case, view = prepare_case(ttafit.Image.from_array(image), model), t.View((t.BiasFieldCorrection(0.8, radius, 0.4),))
    actual, box = (
        case.apply_intensity_transforms(case.box, view)[:, 0].numpy(),
        BoundingBox((0, 131, 142), (1, 230, 301)),
    )
    assert np.abs(actual - expected)[box.slices].mean() < 0.12 * np.abs(image - expected).mean()
    np.testing.assert_allclose(case.apply_intensity_transforms(box, view)[:, 0], actual[box.slices], atol=1e-6)


STEPS = st.sampled_from([1.0, -1.0]) | st.floats(0.3, 3) | st.floats(-3, -0.3)
OFFSETS = st.integers(-40, 40) | st.floats(-40, 40)


@given(
    st.tuples(STEPS, STEPS, STEPS),
    st.tuples(OFFSETS, OFFSETS, OFFSETS),
    st.sampled_from(["diagonal", "transposed", "sheared", "out of plane", "batched"]),
)
def test_every_resampling_path_matches_scipy(steps, offsets, path):
    matrix = np.diag([*steps, 1])[[0, 2, 1, 3] if path == "transposed" else slice(None)]
    matrix[:3, 3] = offsets
    matrix[1, 2] += 0.3 * (path == "sheared")
    matrix[0, 1] += 0.3 * (path == "out of plane")
    matrix[0] = [1, 0, 0, 0] if path == "batched" else matrix[0]
    matrices, spatial_dims = (np.stack([matrix] * 2), 2) if path == "batched" else (matrix[None], 3)
    channels = IMAGES.transpose(0, 1)
    expected = [
        ndimage.affine_transform(values, matrix, output_shape=(2, 5, 7), order=1, mode="mirror") for values in channels
    ]
    actual = resample(IMAGES, torch.from_numpy(matrices), (2, 5, 7), spatial_dims)
    np.testing.assert_allclose(actual.transpose(0, 1), expected, atol=1e-4)


def test_fractional_flip_is_rejected():
    with pytest.raises(ValueError, match="must be an integer"):
        t.Transform.from_json({"transform": "mirror", "left_right": 0.5})


def test_resize_crop_matches_the_formula_of_the_paper():
    rows, columns = torch.meshgrid(torch.linspace(-1, 1, 20), torch.linspace(-1, 1, 28), indexing="ij")
    grid = torch.stack([0.9 * columns - 0.1 * 0.5 / 2, 0.7 * rows + 0.3 * 0.8 / 2], -1).expand(2, -1, -1, -1)
    expected = torch.nn.functional.grid_sample(IMAGES, grid, align_corners=True)
    torch.testing.assert_close(apply_transforms(t.ResizeCrop(0.3, -0.1, 0.8, 0.5)), expected, atol=2e-5, rtol=0)


def test_equalization_flattens_the_histogram():
    equalized = apply_transforms(t.HistogramEqualization(1.0), images=IMAGES[:, :1] ** 3)
    np.testing.assert_allclose(np.quantile(equalized, [0.25, 0.5, 0.75]), [0.25, 0.5, 0.75], atol=0.02)


@pytest.mark.parametrize("robustness", [0.0, 1.0])
def test_standardization_is_invariant_to_gain_and_offset(robustness):
    transform = t.IntensityStandardization(1.0, (0.5, 0.5, 0.5), 0.1, 0.08, robustness)
    actual = apply_transforms(transform, images=IMAGES * 0.5 + 0.3)
    torch.testing.assert_close(actual, apply_transforms(transform), atol=0.01, rtol=0)


@pytest.mark.parametrize(
    "transform_class",
    [t.Gamma, t.Contrast, t.Brightness, t.Blur, t.Sharpen, t.ContrastStretch, t.Zoom, t.Rotate, t.ResizeCrop],
)
def test_gradients_match_finite_differences(transform_class):
    y, x = torch.meshgrid(torch.arange(9.0), torch.arange(11.0), indexing="ij")
    images = (0.3 + 0.1 * torch.sin(0.7 * y + 0.4 * x)).double()[None, None]
    value = torch.tensor({t.Brightness: 0.1, t.ResizeCrop: 0.137}.get(transform_class, 1.137), dtype=torch.float64)
    assert torch.autograd.gradcheck(
        lambda v: apply_transforms(transform_class(v), images=images), value.requires_grad_()
    )


def test_batched_parameters_equal_separate_views():
    def apply_with_magnitude(value, images):
        return apply_transforms(t.Gamma(value), t.Sharpen(value), t.Zoom(value), t.Rotate(10 * value), images=images)

    expected = torch.cat(
        [apply_with_magnitude(value, image[None]) for value, image in zip((0.8, 1.3), IMAGES, strict=True)]
    )
    torch.testing.assert_close(apply_with_magnitude(torch.tensor([0.8, 1.3]), IMAGES), expected, atol=2e-5, rtol=0)


SPATIAL_TRANSFORMS = st.one_of(
    st.builds(t.Flip, st.integers(0, 1), st.integers(0, 1)),
    st.builds(t.Rotate90, st.integers(0, 3)),
    st.builds(t.Rotate, st.floats(-180, 180)),
    st.builds(t.Zoom, st.floats(0.7, 1.5), st.floats(0.8, 1.2)),
    st.builds(t.Translate, st.floats(-0.1, 0.1), st.floats(-0.1, 0.1)),
)


@given(st.lists(SPATIAL_TRANSFORMS, max_size=3), st.integers(24, 40), st.integers(24, 40), st.floats(0.5, 2))
def test_inversion_restores_the_field_of_view(transforms, height, width, pixel_width):
    ramp, shape = (torch.arange(height)[:, None] + 2 * torch.arange(width)).float()[None, None], (1, height, width)
    matrix, grid = t.View(tuple(transforms)).compute_affine(Grid.create(shape, (1.0, 1.0, pixel_width)))
    np.testing.assert_allclose(invert_affine(matrix), np.linalg.inv(matrix), atol=1e-9)
    restored = resample(resample(ramp, invert_affine(matrix), grid.shape), matrix, shape)
    inside = ndimage.binary_erosion(compute_valid_mask(matrix, grid.shape, shape, 2, ramp)[0, 0], iterations=6)
    np.testing.assert_allclose(restored[0, 0][inside], ramp[0, 0][inside], atol=0.02)


def test_rotation_preserves_millimetres():
    matrix, _ = t.View((t.Rotate(90),)).compute_affine(Grid.create((1, 41, 41), (1.0, 1.0, 2.0)))
    np.testing.assert_allclose(matrix[0].numpy() @ [0, 20, 25, 1], [0, 10, 20, 1], atol=1e-9)


@pytest.fixture
def isolated_registry(monkeypatch):
    monkeypatch.setattr(TRANSFORMS, "_entries", dict(TRANSFORMS._entries))


def test_default_search_fits_a_registered_transform(isolated_registry, model, tmp_path):
    @t.register_transform
    @dataclass(frozen=True)
    class Destripe(t.IntensityTransform):
        tag = "destripe"
        amount: float = t.define_parameter(0.0, -0.5, 0.5, search_step=0.05)

        def apply_intensity(self, image, illumination):
            return image - t.broadcast_parameter(self.amount) * (image - image.roll(1, 2)).sign()

    image, label = toys.create_scan(0)
    striped = (image / 255 + np.where(np.arange(64) % 2, 0.15, -0.15)[:, None]).clip(0, 1).astype(np.float32)

    policy = ttafit.fit(model, striped, label, budget=200, out=tmp_path / "policy.json")

    amounts = [step.amount for view in policy.views for step in view.transforms if isinstance(step, Destripe)]
    assert max(amounts) > 0.02 and ttafit.Policy.load(tmp_path / "policy.json") == policy


def test_duplicate_or_missing_tag_is_rejected(isolated_registry):
    with pytest.raises(ttafit.InputError, match="'gamma' belongs to Gamma"):
        t.register_transform(type("Other", (t.Gamma,), {"tag": "gamma"}))
    with pytest.raises(ttafit.InputError, match="requires a `tag`"):
        t.register_transform(type("Untagged", (t.Gamma,), {}))
