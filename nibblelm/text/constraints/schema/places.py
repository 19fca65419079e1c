"""Following a JSON value down through prepared schemas, to learn where repeats are forbidden."""

from collections.abc import Iterable, Iterator
from typing import Any

from nibblelm.text.constraints.schema.containers import NO_REPEATS
from nibblelm.text.constraints.schema.keywords import Schema

_Part = tuple[Schema, dict[str, Schema]]  # with the definitions that its references name
_Known = dict[frozenset[int], "Place"]  # so that all the items of an array share one place


class Place:
    """All the parts that may apply to one value. Which branch of a union does is not known."""

    def __init__(self, parts: Iterable[_Part], everywhere: list[_Part], known: _Known) -> None:
        self._everywhere, self._known = everywhere, known
        self._parts: dict[int, tuple[dict[str, Any], dict[str, Schema]]] = {}
        self._inner: dict[str | int, Place] = {}
        pending = [*parts, *self._everywhere]
        for part, definitions in pending:
            if isinstance(part, dict) and id(part) not in self._parts:
                self._parts[id(part)] = part, definitions
                same = [*part.get("allOf", []), *part.get("anyOf", [])]
                same += [definitions[part["$ref"].rpartition("/")[2]]] if "$ref" in part else []
                pending += [(it, definitions) for it in same]
        self.marks = [part[NO_REPEATS] for part, _ in self._parts.values() if NO_REPEATS in part]

    @classmethod
    def of(cls, schemas: list[dict[str, Any]], at_any_depth: bool) -> "Place":
        roots: list[_Part] = [(schema, schema.get("$defs", {})) for schema in schemas]
        return cls(roots, roots if at_any_depth else [], {})

    def inner(self, key: str | int) -> "Place":
        """That of a property or an item."""
        if key not in self._inner:
            parts = self._parts.values()
            found = [(it, definitions) for part, definitions in parts for it in _inner(part, key)]
            name = frozenset(id(it) for it, _ in found)
            if name not in self._known:
                self._known[name] = Place(found, self._everywhere, self._known)
            self._inner[key] = self._known[name]
        return self._inner[key]


def _inner(part: dict[str, Any], key: str | int) -> Iterator[Schema]:
    if isinstance(key, int):
        prefix = part.get("prefixItems", [])
        yield prefix[key] if key < len(prefix) else part.get("items", True)
    else:
        yield part.get("properties", {}).get(key, part.get("additionalProperties", True))
        yield from part.get("patternProperties", {}).values()
