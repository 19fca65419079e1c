"""Each file is a family, named for its `model_type`. Its `Config` reads a config.json."""

from importlib import import_module
from pkgutil import iter_modules

FAMILIES = {it.name: import_module(f"{__name__}.{it.name}").Config for it in iter_modules(__path__)}
