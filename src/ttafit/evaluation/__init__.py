"""Scores and measurements of masks. This package does not import PyTorch."""
