"""Files of `torch.save`, read so that no code in them runs."""

import pickle
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from nibblelm.checkpoints.foreign_formats import already_quantized, unreadable
from nibblelm.errors import NibbleError


def load_pickle(path: Path) -> Any:
    """Its tensors are mapped. Copy the one that you need, and the pages leave with the rest."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        if "GLOBAL torchao." in str(error):
            if "torchao.quantization" in sys.modules:
                raise already_quantized(f"{path} holds another of torchao's formats") from None
            import_module("torchao.quantization")  # which declares its tensors safe to load
            return load_pickle(path)
        raise NibbleError(
            f"{path} holds objects other than tensors, and loading those could run code."
        ) from None
    except (RuntimeError, OSError, EOFError, UnicodeError) as error:
        raise unreadable(path, error, "a PyTorch checkpoint") from None
