"""Document binarization: the bundled page model, page analysis, and the trainable auto-encoder."""
