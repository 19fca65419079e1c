"""A schema as it was given: where each part is, and what each `$ref` means."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from nibblelm.text.constraints.schema.budget import Budget
from nibblelm.text.constraints.schema.keywords import SHAPES, Schema, parts

_BASE = "file:///schema"  # for a schema with no `$id`. Nothing is ever fetched.


class Document:
    def __init__(self, root: dict[str, Any], budget: Budget) -> None:
        self.spend = budget.spend
        self._parents: dict[int, tuple[Any, str]] = {}  # by `id`, since equal parts may differ
        self._bases: dict[int, str] = {}
        self._named: dict[str, dict[str, Any]] = {_BASE: root}
        containers: list[Any] = [root]
        for outer in containers:
            for key, inner in outer.items() if isinstance(outer, dict) else enumerate(outer):
                if isinstance(inner, dict | list):
                    self._parents[id(inner)] = outer, str(key)
                    containers.append(inner)
        self._index(root, _BASE)

    def place(self, part: Schema) -> str | None:
        """Its JSON pointer, or None for a part that a rewrite made up."""
        keys: list[str] = []
        is_given = id(part) in self._bases
        while id(part) in self._parents:
            part, key = self._parents[id(part)]
            keys.insert(0, key)
        return repr("/".join(["#", *keys])[-200:]) if is_given else None

    def target(self, part: dict[str, Any]) -> Schema:
        """What its `$ref` points to."""
        address, fragment = _located(self._bases[id(part)], part["$ref"])
        found = self._find(address, fragment)
        if not isinstance(found, dict | bool):
            raise ValueError(
                f"at {self.place(part)}, the $ref {part['$ref'][:80]!r} is no part of this schema."
            )
        if isinstance(found, dict) and id(found) not in self._bases:  # under a key of the user's
            self._index(found, address)
        return found

    def conjuncts(self, schema: Schema) -> Iterator[dict[str, Any]]:
        """The schema, and all that `$ref` and `allOf` apply to the same value."""
        pending, seen = [schema], set()
        for part in pending:
            self.spend()
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += part.get("allOf", [])
                pending += [self.target(part)] if "$ref" in part else []

    def _find(self, address: str, fragment: str) -> object:
        if fragment[:1] not in ("", "/"):
            return self._named.get(f"{address}#{fragment}")
        try:
            found: Any = self._named[address]
            for key in unquote(fragment).split("/")[1:]:
                key = key.replace("~1", "/").replace("~0", "~")
                found = found[int(key) if isinstance(found, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
        return found

    def _index(self, schema: dict[str, Any], base: str) -> None:
        pending = [(schema, base)]
        for part, base in pending:
            if isinstance(name := part.get("$id", part.get("id")), str):
                base, anchor = _located(base, name)
                self._named.setdefault(f"{base}#{anchor}" if anchor else base, part)
            if "$anchor" in part:
                self._named[f"{base}#{part['$anchor']}"] = part
            self._bases[id(part)] = base
            for key in part.keys() & SHAPES.keys():
                if not isinstance(part[key], SHAPES[key][0]):
                    raise ValueError(f"at {self.place(part)}, {key} must be {SHAPES[key][1]}.")
            self.spend(len(base))
            pending += [(inner, base) for inner, _ in parts(part)]


def _located(base: str, reference: str) -> tuple[str, str]:
    address, fragment = urldefrag(reference)
    return urljoin(base, address) if address else base, fragment
