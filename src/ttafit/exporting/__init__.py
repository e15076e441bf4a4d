"""A model and its policy as one PyTorch module or one ONNX graph."""
