"""Quantize a language model to one small file, and run it fast on a CPU without PyTorch.

The public names are those in `__all__`, here and in `nibblelm.export`. Other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from nibblelm.errors import NibbleError, OptionError, PromptTooLongError

__all__ = [
    "AsyncStream",
    "Completion",
    "Manifest",
    "Model",
    "NibbleError",
    "OptionError",
    "PromptTooLongError",
    "Stream",
    "check",
    "load",
]

if TYPE_CHECKING:
    from nibblelm.artifact.manifest import Manifest
    from nibblelm.runtime.async_stream import AsyncStream
    from nibblelm.runtime.completion import Completion, Stream
    from nibblelm.runtime.model import Model, load
    from nibblelm.verify.check import check

    __version__: str
else:

    def __getattr__(name: str) -> object:
        """Import the runtime on first use, so that `nibblelm --help` does not wait for it."""
        if name == "__version__":
            return import_module("importlib.metadata").version(__name__)
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        homes = {"check": "verify.check", "AsyncStream": "runtime.async_stream"}
        return getattr(import_module(f"nibblelm.{homes.get(name, 'runtime.model')}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
