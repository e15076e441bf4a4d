"""Adapters from other applications to the Python API."""
