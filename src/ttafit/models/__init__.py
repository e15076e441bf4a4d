"""Frozen models behind one protocol. This file imports nothing, so that reading a card does not load PyTorch."""
