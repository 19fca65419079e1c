"""Keeping a value out of a schema, as `not`, `oneOf` and `if` must."""

from collections.abc import Iterator
from typing import Any

from nibblelm.text.constraints.schema.document import Document
from nibblelm.text.constraints.schema.keywords import (
    CONSTRAINING,
    JSON_TYPES,
    OutOfReachError,
    Schema,
    listed_types,
    listed_values,
)
from nibblelm.text.constraints.schema.patterns import none_of

_MAX_DEPTH = 8  # a recursive schema has no bottom
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"Length": "string", "Items": "array"}


def are_apart(
    document: Document, ours: Schema, theirs: Schema, tags: frozenset[str], depth: int = 0
) -> bool:
    """Whether it is plain that no value matches both, once ours requires the properties `tags`."""
    document.spend()
    if ours is False or theirs is False:
        return True
    if depth > _MAX_DEPTH:
        return False

    def apart(one: Schema, other: Schema, tags: frozenset[str] = tags) -> bool:
        return are_apart(document, one, other, tags, depth + 1)

    for one in document.conjuncts(ours):
        for other in document.conjuncts(theirs):
            if not _types(one) & _types(other):
                return True
            values, other_values = listed_values(one), listed_values(other)
            if values and other_values and _are_distinct(values, other_values):
                return True
            if _types(one) & _types(other) == {"object"}:
                present = [*one.get("required", []), *other.get("required", [])]
                for name in [*sorted(tags & one.get("properties", {}).keys()), *present]:
                    if apart(_property(one, name), _property(other, name), frozenset()):
                        return True
            for key in ("anyOf", "oneOf"):
                if key in one and all(apart(branch, other) for branch in one[key]):
                    return True
                if key in other and all(apart(one, branch) for branch in other[key]):
                    return True
    return False


def opposite(document: Document, schema: Schema, depth: int = 0) -> Schema:
    """A schema whose values all fail this one."""
    if isinstance(schema, bool):
        return not schema
    ways: list[Schema] = []
    other_types: list[Schema] = []
    beyond = []
    for part in document.conjuncts(schema):
        if types := sorted({*JSON_TYPES.values()} - _types(part)):
            other_types.append({"type": types})
        for key in sorted(part.keys() & CONSTRAINING - {"type", "$ref", "allOf"}):
            try:
                ways += _ways_to_fail(document, part, key, depth)
            except OutOfReachError as error:
                beyond.append(error)
    if beyond and not ways:
        raise beyond[0]
    return {"anyOf": ways + other_types} if ways or other_types else False


def _ways_to_fail(
    document: Document, schema: dict[str, Any], key: str, depth: int
) -> Iterator[Schema]:
    document.spend()
    value = schema[key]
    if key == "not":
        yield value
    elif key in ("const", "enum"):
        yield from _other_values([value] if key == "const" else value)
    elif key == "required":
        yield from ({"type": "object", "properties": {name: False}} for name in value)
    elif key in _OPPOSITE_BOUNDS and not isinstance(value, bool):
        yield {"type": "number", _OPPOSITE_BOUNDS[key]: value}
    elif kind := _COUNTED.get(key[3:]):
        if key.startswith("max"):
            yield {"type": kind, f"min{key[3:]}": value + 1}
        elif value:
            yield {"type": kind, f"max{key[3:]}": value - 1}
    elif key == "properties" and depth < _MAX_DEPTH:
        beyond = None
        for name, part in value.items():
            try:
                wrong = opposite(document, part, depth + 1)
                yield {"type": "object", "properties": {name: wrong}, "required": [name]}
            except OutOfReachError as error:
                beyond = error
        if beyond:
            raise beyond
    elif key in ("anyOf", "oneOf") and depth < _MAX_DEPTH:
        yield {"allOf": [opposite(document, branch, depth + 1) for branch in value]}
    else:
        raise OutOfReachError(f"not, oneOf and if cannot rule out the values that match {key}.")


def _other_values(values: list[Any]) -> Iterator[Schema]:
    """Those of the same types, apart from arrays and objects."""
    if texts := [it for it in values if isinstance(it, str)]:
        yield {"type": "string", "pattern": none_of(texts)}
    if flags := {it for it in values if isinstance(it, bool)}:
        yield from ({"const": flag} for flag in {True, False} - flags)
    if numbers := sorted({it for it in values if JSON_TYPES[type(it)] == "number"}):
        above = [{}, *({"exclusiveMinimum": it} for it in numbers)]
        below = [*({"exclusiveMaximum": it} for it in numbers), {}]
        yield from ({"type": "number"} | low | high for low, high in zip(above, below, strict=True))


def _types(schema: dict[str, Any]) -> set[str]:
    """Those that its values may have. An integer counts as a number."""
    types = {
        "number" if it == "integer" else it for it in listed_types(schema) or JSON_TYPES.values()
    }
    values = listed_values(schema)
    return (
        types if values is None else types & {JSON_TYPES[kind] for kind in set(map(type, values))}
    )


def _are_distinct(values: list[Any], others: list[Any]) -> bool:
    """Arrays and objects count as all alike, which errs on the safe side."""
    ours, theirs = (
        {() if isinstance(it, list | dict) else it for it in each} for each in (values, others)
    )
    return ours.isdisjoint(theirs)


def _property(schema: dict[str, Any], name: str) -> Schema:
    others = "patternProperties" in schema or schema.get("additionalProperties", True)
    found: Schema = schema.get("properties", {}).get(name, others)
    return found
