"""Measure and remove shortcut learning."""

import lazy_loader as _lazy_loader

__version__ = "0.1.0"

# The names in __init__.pyi are imported on first use, so that `--help` and `audit` never wait for torch.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
