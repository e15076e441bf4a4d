"""Network architectures that ttafit trains."""
