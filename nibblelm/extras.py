"""Saying which package to install or mend, before its import becomes a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from nibblelm.errors import NibbleError

EXPORTER = ("torch", "executorch", "torchao", "flatbuffers", "safetensors")


class MissingExtraError(NibbleError, ImportError):
    """Also what code expects that guards `import nibblelm.export`."""


def require_extra(what: str, extra: str, *packages: str) -> None:
    """The packages are installed. This imports none of them."""
    if missing := [package for package in packages if find_spec(package) is None]:
        raise MissingExtraError(
            f"{what} needs {', '.join(missing)}. Install nibblelm with its `{extra}` extra: "
            f"in its source folder, pip install '.[{extra}]'"
        )


def import_extra(what: str, extra: str, *packages: str) -> None:
    """The packages are installed, and each can be imported."""
    with importing_extra(what, extra, *packages):
        for package in packages:
            import_module(package)


@contextmanager
def importing_extra(what: str, extra: str, *packages: str) -> Iterator[None]:
    """For a block that imports parts of the packages. A failure in one of them names it."""
    require_extra(what, extra, *packages)
    try:
        yield
    except (NibbleError, MemoryError):
        raise
    except Exception as error:  # a package that does not suit its torch may raise anything
        if (package := _package_at_fault(error, packages)) is None:
            raise
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        raise MissingExtraError(
            f"{what} needs {package}, which is installed but fails to import ({cause}). Install "
            f"the versions that suit each other: in nibblelm's source folder, "
            f"pip install --force-reinstall '.[{extra}]'"
        ) from error


def _package_at_fault(error: Exception, packages: tuple[str, ...]) -> str | None:
    """The innermost that was being imported, and not one whose function that one called."""
    from traceback import walk_tb  # it would slow `nibblelm --help`

    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    modules = [f.f_globals.get("__name__", "") for f in frames if f.f_code.co_name == "<module>"]
    if isinstance(error, ImportError) and error.name:
        modules.insert(0, error.name)  # for a part that is missing, so that none of its code ran
    if isinstance(error, SyntaxError) and error.filename:
        modules += Path(error.filename).parts  # it was not compiled, so it has no frame
    roots = (module.partition(".")[0] for module in reversed(modules))
    return next((root for root in roots if root in packages), None)
