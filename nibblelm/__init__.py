"""Quantize a language model to one small file, and run it fast on a CPU without PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING

from nibblelm.errors import NibbleError

if TYPE_CHECKING:
    from nibblelm.runtime.completion import Completion
    from nibblelm.runtime.model import Model, load

__all__ = ["Completion", "Model", "NibbleError", "load"]

_HOMES = {"Completion": "completion", "Model": "model", "load": "model"}


def __getattr__(name: str) -> object:
    """Import the runtime on first use, so that `nibblelm --help` does not wait for it."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"nibblelm.runtime.{_HOMES[name]}"), name)
