"""A function's JSON schema, taken apart for the formats that do not write arguments as JSON."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import ge, gt, le, lt
from typing import Any, NamedTuple

from nibblelm.text.constraints.schema.keywords import JSON_TYPES

_DEFINITIONS = ("$defs", "definitions")
_NOTES = {
    *("title", "description", "default", "examples", "deprecated", "nullable"),
    *("$schema", "$comment", *_DEFINITIONS),
}
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PLAIN_KEY = re.compile(r"[\w$.-]+")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_COMPOSITION = re.compile(r'"(allOf|oneOf|not|if)": ')
_BOUNDS = {"minimum": ge, "maximum": le, "exclusiveMinimum": gt, "exclusiveMaximum": lt}
_MAX_REFERENCES = 16  # in a row


class Property(NamedTuple):
    name: str
    schema: Schema
    is_required: bool


@dataclass(frozen=True, eq=False)
class Schema:
    """A part of `root`. Whatever is not recognized here is left whole, for llguidance to judge."""

    part: Any
    root: dict[str, Any]

    @classmethod
    def of_arguments(cls, parameters: dict[str, Any] | None) -> Schema:
        root = {**(parameters or {}), "type": "object"}
        return cls(root, root)

    @cached_property
    def target(self) -> Any:
        """The part, or what it refers to if it does nothing else."""
        part = self.part
        for _ in range(_MAX_REFERENCES):
            if _rules(part).keys() != {"$ref"} or (target := self._referred(part)) is None:
                break
            part = target
        return part

    @cached_property
    def rules(self) -> dict[str, Any]:
        """The keywords that constrain a value."""
        return _rules(self.target)

    @property
    def is_text(self) -> bool:
        """Whether any string will do."""
        return self.rules in ({}, {"type": "string"})

    @property
    def word(self) -> str | None:
        """The one string that it allows, unless that would need quoting."""
        match self.rules:
            case {"const": str(word), **rest} if rest in ({}, {"type": "string"}):
                return word if re.fullmatch(r"[^<'\"\\\n]*", word) else None
        return None

    @property
    def quotes_strings(self) -> bool:
        """Whether a grammar has its strings written as JSON, as for a pattern or a length."""
        whole = [it for it in self.alternatives() if it.word is None]
        return any("string" in (it.types() or {"string"}) for it in whole) and not any(
            it.is_text for it in whole
        )

    def alternatives(self) -> list[Schema]:
        """A value obeys the schema if it obeys one of these."""
        found, pending, seen = [], [self], {}
        while pending:
            schema = pending.pop()
            if id(schema.target) not in seen:
                seen[id(schema.target)] = schema  # and so no other object gets that id
                parts = schema._split()
                pending += [Schema(part, self.root) for part in reversed(parts)]
                found += [] if parts else [schema]
        takes_text = any(schema.is_text for schema in found)
        return [it for it in found if not (takes_text and it.word is not None)] or [self]

    def properties(self) -> list[Property] | None:
        """Those of an object that can be written one property at a time."""
        match self.rules:
            case {"type": "object", "properties": dict(named)} if (
                _is_plain_object(self.rules)
                and all(map(_PLAIN_KEY.fullmatch, named))
                and (named or self.rules.get("additionalProperties", False) is False)
                and not (self.part is self.root and _OTHER_REFERENCE.search(json.dumps(self.root)))
            ):
                required = set(self.rules.get("required", ()))
                return [Property(k, Schema(v, self.root), k in required) for k, v in named.items()]
        return None

    def standalone(self) -> dict[str, Any]:
        """With the definitions that it may refer to."""
        if self.root is self.part:
            return dict(self.root)
        names = _DEFINITIONS if '"$ref"' in json.dumps(self.rules) else ()
        return {**self.rules, **{name: self.root[name] for name in names if name in self.root}}

    def member(self, name: str) -> Schema:
        """What any of its parts says of a property."""
        maps = [part.get("properties") for part in self._parts()]
        found = [it[name] for it in maps if isinstance(it, dict) and name in it]
        others = self.rules.get("additionalProperties") or {}
        return Schema({"anyOf": found or [others]}, self.root)

    def types(self) -> set[str]:
        """The JSON types that its parts name or show. None at all leaves a value free."""
        names = []
        for part in self._parts():
            values = _listed(part.get("enum", [])) + ([part["const"]] if "const" in part else [])
            names += [*_listed(part.get("type", [])), *map(type_of, values)]
        return {"number" if it == "integer" else it for it in names if isinstance(it, str)}

    def surely_allows(self, value: float) -> bool:
        """Whether a number or a boolean obeys it. Any keyword but the plainest gives False."""

        def obeys(keyword: str, given: Any) -> bool:
            if keyword == "type":
                names = ("number", "integer") if type(value) is int else (type_of(value),)
                return any(name in _listed(given) for name in names)
            if keyword in ("const", "enum"):
                listed = _listed(given) if keyword == "enum" else [given]
                return any(it == value and type_of(it) == type_of(value) for it in listed)
            is_bound = keyword in _BOUNDS and type_of(given) == "number"
            return is_bound and _BOUNDS[keyword](value, given)

        return abs(value) < math.inf and all(obeys(*rule) for rule in self.rules.items())

    def _split(self) -> list[Any]:
        match self.rules:
            case {"anyOf": list(parts), **rest} if not rest:
                return parts
            case {"type": list(names), **rest} if not rest:
                return [{"type": name} for name in names]
            case {"enum": list(values), **rest} if rest.keys() <= {"type"}:
                types = _listed(rest.get("type", ["string", "null"]))
                if "string" in types and all(isinstance(it, str | None) for it in values):
                    words = [{"const": it} for it in values if it is not None]
                    return words + [{"type": "null"}] * (None in values and "null" in types)
        return []

    def _parts(self) -> Iterator[dict[str, Any]]:
        """The schemas that apply to the same value."""
        pending, seen = [self.part], set()
        while pending:
            if isinstance(part := pending.pop(), dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending.append(self._referred(part))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    pending += _listed(part.get(keyword, []))

    def _referred(self, part: dict[str, Any]) -> Any:
        start, *keys = str(part.get("$ref")).split("/")
        target: Any = self.root if start == "#" else None
        for key in keys:
            target = target.get(key) if isinstance(target, dict) else None
        return target


def closed(parameters: dict[str, Any] | None) -> dict[str, Any]:
    """Its objects have only the properties that they list, or a small model would invent more."""

    def close(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        part, rules = dict(part), _rules(part)
        for key in ("properties", *_DEFINITIONS):
            if isinstance(part.get(key), dict):
                part[key] = {name: close(it) for name, it in part[key].items()}
        if "items" in part:
            part["items"] = close(part["items"])
        if rules.keys() == {"anyOf"}:
            part["anyOf"] = list(map(close, _listed(part["anyOf"])))
        return _closed_object(part) if part.get("properties") else part

    if parameters is None:
        return {"properties": {}, "additionalProperties": False}
    is_composed = _COMPOSITION.search(json.dumps(parameters))  # its parts add to each other
    return _closed_object(parameters if is_composed else close(parameters))


def _closed_object(part: dict[str, Any]) -> dict[str, Any]:
    return {"additionalProperties": False, **part} if _is_plain_object(_rules(part)) else part


def _is_plain_object(rules: dict[str, Any]) -> bool:
    match {"required": [], **rules}:
        case {"properties": dict(named), "required": list(required)} if (
            rules.keys() <= _PLAIN_OBJECT
        ):
            return all(isinstance(name, str) and name in named for name in required)
    return False


def type_of(value: object) -> str:
    return JSON_TYPES.get(type(value), "object")


def _rules(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {} if part is True else {"allOf": [part]}
    return {k: v for k, v in part.items() if k not in _NOTES and not k.startswith("x-")}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
