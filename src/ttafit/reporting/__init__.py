"""The comparison of a policy with the baseline, its figures, and its HTML report."""
