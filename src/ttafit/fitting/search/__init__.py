"""The default method, which needs only the model's outputs. docs/method.md explains each stage."""
