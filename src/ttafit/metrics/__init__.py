"""Metrics on NumPy arrays. This package does not import PyTorch."""
