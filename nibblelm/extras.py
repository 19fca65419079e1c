"""Saying which extra to install, before a missing package becomes a traceback."""

from importlib.util import find_spec

from nibblelm.errors import NibbleError

EXPORTER = ("torch", "executorch", "torchao", "flatbuffers", "safetensors")


class MissingExtraError(NibbleError, ImportError):
    """Also what code expects that guards `import nibblelm.export`."""


def require_extra(what: str, extra: str, *packages: str) -> None:
    if missing := [package for package in packages if find_spec(package) is None]:
        raise MissingExtraError(
            f"{what} needs {', '.join(missing)}. Install nibblelm with its `{extra}` extra: "
            f"in its source folder, pip install '.[{extra}]'"
        )
