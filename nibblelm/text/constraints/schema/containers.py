"""Rules that stand in for `propertyNames` and `uniqueItems`, and make `minProperties` hold."""

import json
import math
from typing import Any, TypedDict

from nibblelm.text.constraints.schema.document import Document
from nibblelm.text.constraints.schema.formats import format_rule
from nibblelm.text.constraints.schema.keywords import (
    CONSTRAINING,
    OutOfReachError,
    Schema,
    listed_types,
    listed_values,
)
from nibblelm.text.constraints.schema.patterns import ANY, literal, plain_patterns, within_lengths

NO_REPEATS = "x-no-repeats"
_UNLIMITED = 1 << 30
_MAX_LISTED_INTEGERS = 1000


class NoRepeats(TypedDict):
    """What a prepared schema holds under NO_REPEATS, for `repeats.py` to enforce."""

    of_keys: bool
    values: list[str]  # as `spelled`: an item that starts like one of these is one of them
    full: int  # an item of this length may be unable to grow into another


def spelled(value: Any) -> str:
    """One spelling for all equal values."""
    is_whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if is_whole else value, ensure_ascii=False)


def key_rule(document: Document, schema: dict[str, Any]) -> Schema:
    """Holds an object's keys to its `propertyNames`, and leaves its values free."""
    names = schema["propertyNames"]
    rules = _merged(document, names)
    if rules.keys() - {"type"} == {"anyOf"}:  # as zod writes a union of literals
        branches = [_merged(document, it) for it in rules["anyOf"]]
        if all(_is_only_listed_strings(it) for it in branches):
            rules["enum"] = [key for it in branches for key in listed_values(it) or []]
            del rules["anyOf"]
    if names is False or "string" not in (listed_types(rules) or ["string"]):
        return {"maxProperties": 0}
    keys = listed_values(rules)
    supported = {"minLength", "maxLength", "pattern"} if keys is None else {"const", "enum"}
    if beyond := rules.keys() - supported - {"type", "format"}:
        raise OutOfReachError(f"{min(beyond)} cannot be enforced in this propertyNames.")
    if keys is not None:
        document.spend(len(str(keys)))
        return _listed_keys(schema, [key for key in keys if isinstance(key, str)])
    pattern = rules.get("pattern", format_rule(rules).get("pattern"))
    if {"minLength", "maxLength"} & rules.keys():
        lengths = rules.get("minLength", 0), rules.get("maxLength")
        pattern = within_lengths(pattern or f"^{ANY}*$", *lengths)
    if pattern is None:
        return True
    document.spend(len(pattern))
    if len(patterns := plain_patterns(pattern)) > 1:
        raise OutOfReachError("a pattern in propertyNames cannot look ahead.")
    return {"patternProperties": {patterns[0]: True}, "additionalProperties": False}


def _is_only_listed_strings(rules: dict[str, Any]) -> bool:
    is_string = rules.get("type", "string") == "string"
    return is_string and rules.keys() - {"type"} in ({"const"}, {"enum"})


def _listed_keys(schema: dict[str, Any], keys: list[str]) -> Schema:
    if not (keys and {"minProperties", "maxProperties"} & schema.keys()):
        return {"properties": dict.fromkeys(keys, True), "additionalProperties": False}
    return {  # llguidance cannot count optional properties
        "patternProperties": {f"^(?:{'|'.join(map(literal, keys))})$": True},
        "additionalProperties": False,
        "maxProperties": len({*keys}),
        NO_REPEATS: NoRepeats(of_keys=True, values=[*map(spelled, keys)], full=_UNLIMITED),
    }


def count_rule(schema: dict[str, Any]) -> Schema:
    """A key that is written twice is read as one, so it must not count towards `minProperties`."""
    if schema["minProperties"] <= len(schema.get("required", [])) + 1:
        return True
    keys = schema.get("propertyNames", {})
    is_free = isinstance(keys, dict) and "patternProperties" not in schema
    full = _full_length(keys) if is_free else 0
    return {NO_REPEATS: NoRepeats(of_keys=True, values=[], full=full)}


def set_rule(document: Document, schema: dict[str, Any]) -> Schema:
    """Keeps an array's items distinct."""
    array = _merged(document, schema)
    is_tuple = "prefixItems" in array or isinstance(array.get("items"), list)
    item = {"type": []} if is_tuple else _merged(document, array.get("items", True))
    branches = [_merged(document, it) for it in item.get("anyOf", [])] or [item]
    few = []
    for branch in branches:
        few.append(_few_values(branch))
        document.spend(len(str(few[-1])))
    if all(few):
        values = sorted({value for each in few for value in each})
        mark = NoRepeats(of_keys=False, values=values, full=_UNLIMITED)
        return {NO_REPEATS: mark, "maxItems": len(values)}
    kinds = {kind for it in branches if not listed_values(it) for kind in _types(it)}
    if scalars := sorted(kinds & {"string", "integer", "number"}):
        zero = [] if "number" in kinds else ["0"]  # no other integer starts with it
        mark = NoRepeats(of_keys=False, values=zero, full=min(map(_full_length, branches)))
        return {NO_REPEATS: mark, "items": {"type": scalars}}
    if array.get("minItems", 0) > 1:
        raise OutOfReachError("uniqueItems cannot be enforced for two or more such items.")
    return {"maxItems": 1}


def _merged(document: Document, schema: Schema) -> dict[str, Any]:
    """The keywords that apply to a value through `$ref` and `allOf`."""
    merged: dict[str, Any] = {}
    for part in document.conjuncts(schema):
        for key in part.keys() & CONSTRAINING - {"$ref", "allOf"}:
            if merged.setdefault(key, part[key]) != part[key]:
                merged["allOf"] = []  # there is more to it than these keywords say
        if False in part.get("allOf", []) or ("$ref" in part and document.target(part) is False):
            merged["allOf"] = []
    return merged


def _types(item: dict[str, Any]) -> list[str]:
    """Those in which an item could be watched. One that may be anything could be a scalar."""
    return ["string", "number"] if not item else listed_types(item) or []


def _few_values(item: dict[str, Any]) -> list[str]:
    """All that the item may be, or nothing if there are many or they are not plain."""
    values = listed_values(item)
    if values is None and item.get("type") in ("boolean", "null"):
        values = [True, False] if item["type"] == "boolean" else [None]
    if values is None and item.get("type") == "integer":
        low, high = _range(item)
        if high - low < _MAX_LISTED_INTEGERS:
            step = item.get("multipleOf") or 1
            values = [it for it in range(math.ceil(low), math.floor(high) + 1) if it % step == 0]
    if values is None or any(isinstance(it, list | dict) for it in values):
        return []
    return [*map(spelled, values)]


def _range(item: dict[str, Any]) -> tuple[float, float]:
    low = item.get("minimum", item.get("exclusiveMinimum", -math.inf) + 1)
    return low, item.get("maximum", item.get("exclusiveMaximum", math.inf) - 1)


def _full_length(item: dict[str, Any]) -> int:
    if item.get("type") == "integer" and (high := _range(item)[1]) < math.inf:
        return len(str(math.floor(high)))
    is_open_ended = item.get("pattern", "*$").endswith(("*$", "+$")) and not format_rule(item)
    return item.get("maxLength", _UNLIMITED) if is_open_ended else 0
