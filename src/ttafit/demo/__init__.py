"""A synthetic cohort and a small real network, for trying ttafit with no download."""
