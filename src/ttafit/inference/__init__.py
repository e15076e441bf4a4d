"""The prediction pipeline: normalize, apply views, run the model, invert, aggregate and post-process."""
