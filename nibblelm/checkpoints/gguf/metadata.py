"""A GGUF file's keys, read with their types checked, so that those left over can be refused."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from nibblelm.checkpoints.config import convert, unimplemented
from nibblelm.errors import NibbleError

_REQUIRED: Any = object()

# Patterns of keys, each with the values that change nothing, or with None if no value does.
Harmless = Mapping[str, tuple[Any, ...] | None]


class Metadata:
    """The keys that start with `prefix`, by the rest of their names."""

    def __init__(self, values: Mapping[str, Any], prefix: str, where: str) -> None:
        self.prefix, self.where = prefix, where
        self._values = {
            key.removeprefix(prefix): it for key, it in values.items() if key.startswith(prefix)
        }
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key in self._values:
            return convert(self._values[key], kind, f"{self.prefix}{key} of {self.where}")
        if default is _REQUIRED:
            raise NibbleError(f"{self.where} lacks the key {self.prefix}{key}.")
        return default

    def refusal(self, key: str) -> NibbleError:
        return unimplemented({self.prefix + key: self._values.get(key)}, self.where)

    def unread(self) -> list[str]:
        return sorted(self._values.keys() - self._read)

    def refuse_unread(self, harmless: Harmless) -> None:
        for key in self.unread():
            allowed = next((it for name, it in harmless.items() if fnmatchcase(key, name)), ())
            if allowed is not None and self._values[key] not in allowed:
                raise self.refusal(key)
