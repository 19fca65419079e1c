"""Rules that stand in for `propertyNames` and `uniqueItems`."""

import json
import math
from itertools import combinations, permutations
from typing import Any

from nibblelm.text.constraints.schema.document import Document
from nibblelm.text.constraints.schema.formats import format_rule
from nibblelm.text.constraints.schema.keywords import (
    CONSTRAINING,
    OutOfReachError,
    Schema,
    listed_types,
    listed_values,
)
from nibblelm.text.constraints.schema.patterns import ANY, plain_patterns, within_lengths

# Marks an array for `repeats.py`. It holds the possible items, or else the length of an item that
# cannot grow into another.
NO_REPEATS = "x-no-repeats"
_UNLIMITED = 1 << 30
_MAX_LISTED_SETS = 400  # the parser follows them all at once
_MAX_LISTED_INTEGERS = 1000


def key_rule(document: Document, names: Schema) -> Schema:
    """Holds an object's keys to the schema `names`, and leaves its values free."""
    rules = _merged(document, names)
    if "anyOf" in rules and all(listed_values(it) for it in rules["anyOf"] if it is not False):
        rules["enum"] = [key for it in rules.pop("anyOf") if it for key in listed_values(it) or []]
    if names is False or "string" not in (listed_types(rules) or ["string"]):
        return {"maxProperties": 0}
    keys = listed_values(rules)
    supported = {"minLength", "maxLength", "pattern"} if keys is None else {"const", "enum"}
    if beyond := rules.keys() - supported - {"type", "format"}:
        raise OutOfReachError(f"{min(beyond)} cannot be enforced in this propertyNames.")
    if keys is not None:
        properties = {key: True for key in keys if isinstance(key, str)}
        return {"properties": properties, "additionalProperties": False}
    pattern = rules.get("pattern", format_rule(rules).get("pattern"))
    if {"minLength", "maxLength"} & rules.keys():
        lengths = rules.get("minLength", 0), rules.get("maxLength")
        pattern = within_lengths(pattern or f"^{ANY}*$", *lengths)
    if pattern is None:
        return True
    if len(patterns := plain_patterns(pattern)) > 1:
        raise OutOfReachError("a pattern in propertyNames cannot look ahead.")
    return {"patternProperties": {patterns[0]: True}, "additionalProperties": False}


def set_rule(document: Document, array: dict[str, Any], is_watched: bool) -> Schema:
    """Keeps an array's items distinct. No grammar can do that for all, but `repeats.py` can."""
    is_tuple = "prefixItems" in array or isinstance(array.get("items"), list)
    item = {} if is_tuple else _merged(document, array.get("items", True))
    least, most = array.get("minItems", 0), array.get("maxItems", _UNLIMITED)
    values = _few_values(item)
    document.spend(len(values or []) // 10)
    if most <= 1:
        return True
    if is_watched and values and all(isinstance(it, str | int | None) for it in values):
        return {NO_REPEATS: values, "maxItems": len(values)}
    if is_watched and not values and item.get("type") in ("string", "integer"):
        return {NO_REPEATS: _full_length(item)}
    if values and (sets := _listed_sets(values, range(least, min(most, len(values)) + 1))):
        document.spend(sum(map(len, sets)))
        return {"enum": sets}
    if least > 1:
        raise OutOfReachError(f"uniqueItems cannot be enforced for {least} such items.")
    return {"maxItems": 1}


def _merged(document: Document, schema: Schema) -> dict[str, Any]:
    """The keywords that apply to a value through `$ref` and `allOf`."""
    merged: dict[str, Any] = {}
    for part in document.conjuncts(schema):
        for key in part.keys() & CONSTRAINING - {"$ref", "allOf"}:
            if merged.setdefault(key, part[key]) != part[key]:
                merged["allOf"] = []  # there is more to it than these keywords say
        if False in part.get("allOf", []) or ("$ref" in part and not document.target(part)):
            merged["allOf"] = []
    return merged


def _few_values(item: dict[str, Any]) -> list[Any] | None:
    """Distinct values, among which are all that the item may be."""
    values = listed_values(item)
    if values is None and item.get("type") == "boolean":
        values = [True, False]
    if values is None and item.get("type") == "integer":
        low, high = _range(item)
        if high - low < _MAX_LISTED_INTEGERS:
            values = list(range(math.ceil(low), math.floor(high) + 1))
    if values is None or any(isinstance(it, list | dict) for it in values):
        return None
    return list({(isinstance(it, bool), it): it for it in values}.values())  # 1.0 is 1, true is not


def _range(item: dict[str, Any]) -> tuple[float, float]:
    low = item.get("minimum", item.get("exclusiveMinimum", -math.inf) + 1)
    return low, item.get("maximum", item.get("exclusiveMaximum", math.inf) - 1)


def _full_length(item: dict[str, Any]) -> int:
    if item["type"] == "integer":
        high = _range(item)[1]
        return _UNLIMITED if high == math.inf else len(json.dumps(math.floor(high)))
    return 0 if "pattern" in item or format_rule(item) else item.get("maxLength", _UNLIMITED)


def _listed_sets(values: list[Any], sizes: range) -> list[list[Any]]:
    """In any order if there are few. Otherwise in the values' order, and the smallest first."""
    if len(values) < _MAX_LISTED_SETS and sizes and sizes[-1] < 6:
        count = sum(math.perm(len(values), size) for size in sizes)
        if count <= _MAX_LISTED_SETS:
            return [list(it) for size in sizes for it in permutations(values, size)]
    sets: list[list[Any]] = []
    for size in sizes:
        if len(sets) + math.comb(len(values), size) > _MAX_LISTED_SETS:
            return sets if size > 1 else []
        sets += map(list, combinations(values, size))
    return sets
