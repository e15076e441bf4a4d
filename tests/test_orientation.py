"""Any card `axes` with any file orientation."""

from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from test_export import FULL_POLICY

import ttafit

AXES = ["".join(codes) for order in permutations(["RL", "AP", "SI"]) for codes in product(*order)]


def write_reoriented(voxels, path, axes):
    image = nibabel.Nifti1Image(voxels.T, toys.AFFINE)
    path.parent.mkdir(exist_ok=True)
    nibabel.save(image.as_reoriented(ornt_transform(io_orientation(toys.AFFINE), axcodes2ornt(axes))), path)
    return path


@settings(max_examples=12)
@given(st.sampled_from(AXES), st.sampled_from(AXES), st.sampled_from([2, 3]))
def test_prediction_does_not_depend_on_the_file_orientation(tmp_path_factory, card_axes, file_axes, spatial_dims):
    directory, voxels = tmp_path_factory.mktemp("orientation"), toys.create_volume(0, slices=12)[0][:, ::2, ::2]
    model = ttafit.load_model(toys.create_network(spatial_dims), **toys.KEYS, axes=card_axes)
    paths = [
        write_reoriented(voxels, directory / name, axes) for name, axes in (("a.nii", "LPS"), ("b.nii", file_axes))
    ]
    ttafit.predict(model, paths, FULL_POLICY, out=directory / "masks")
    expected, actual = (nibabel.as_closest_canonical(nibabel.load(directory / "masks" / path.name)) for path in paths)
    assert np.any(expected.dataobj) and np.array_equal(actual.dataobj, expected.dataobj)


@pytest.mark.parametrize(("card_axes", "spatial_dims"), [("LIA", 2), ("IAR", 2), ("ASR", 3)])
def test_fit_and_report_do_not_depend_on_the_file_orientation(tmp_path, card_axes, spatial_dims):
    model, policies = ttafit.load_model(toys.create_network(spatial_dims), **toys.KEYS, axes=card_axes), []
    for file_axes in ("LPS", "SRA"):
        image, label = (
            write_reoriented(values[:, ::2, ::2], tmp_path / directory / f"{file_axes}.nii", file_axes)
            for directory, values in zip(("images", "labels"), toys.create_volume(0, slices=12, dark=True), strict=True)
        )
        policies.append(ttafit.fit(model, image, label, complete=True, budget=60))
    masks = [ttafit.predict(model, image, policy) for policy in policies]
    assert ttafit.evaluate(*masks).mean["dice"] > 0.9  # The search amplifies rounding differences.
    (case,) = ttafit.report(model, policies[0], image, label, out=tmp_path / "report.html").cases
    assert case.scores["after"].scores["dice"] > case.scores["before"].scores["dice"]
