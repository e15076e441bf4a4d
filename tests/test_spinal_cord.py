import re

import nibabel
import numpy as np
import toys


def test_paper_experiment_runs_on_synthetic_sites(tmp_path, capsys):
    import spinal_cord

    for site in (1, 3):
        for subject in range(1, 5):
            voxels, label = toys.create_volume(10 * site + subject, dark=site == 3, slices=5)
            for name, values in (("image", voxels), *((f"mask-r{rater}", label) for rater in (1, 2))):
                nibabel.save(
                    nibabel.Nifti1Image(values.T, np.diag([0.8, 0.8, 5, 1])),
                    tmp_path / f"site{site}-sc{subject:02}-{name}.nii.gz",
                )
    spinal_cord.main([str(tmp_path), "--training-steps", "25", "--budget", "170", "--views", "2", "--exploit", "1"])
    scores = {name: float(score) for name, score in re.findall(r"\| (.+) \| ([\d.]+) ±", capsys.readouterr().out)}
    assert len(scores) == 7 and scores["default, one case"] > scores["baseline"]
