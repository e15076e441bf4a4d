"""The napari plugin: review a cohort, correct its worst masks, and refit the policy."""
