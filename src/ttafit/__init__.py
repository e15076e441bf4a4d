"""Make a frozen segmentation model work on new images, from one labelled case.

The names in `__init__.pyi` are imported on first use, so that `--help` and `evaluate` never load PyTorch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.2.0"
