"""Finding the schema in what a user calls one, which JSON Schema itself would not object to.

The standard ignores keywords that it does not know, so a wrapper or a typo means "any JSON".
"""

import difflib
from typing import Any

from nibblelm.text.constraints.schema.keywords import (
    ANNOTATIONS,
    CONSTRAINING,
    DEFINITIONS,
    parts,
    remove_null_keywords,
)

_KNOWN = CONSTRAINING | DEFINITIONS | ANNOTATIONS
# Too many ordinary words resemble the others: "note", "when", "constraints".
_BY_LOWER_CASE = {it.lower(): it for it in CONSTRAINING - {"not", "if", "then", "contains"}}

# Where the requests of OpenAI, Anthropic and MCP keep a schema, or the next wrapper around it.
_WRAPPER_KEYS = (
    *("schema", "json_schema", "response_format"),
    *("function", "parameters", "input_schema", "inputSchema"),
)
_WRAPPER_TYPES = ("json_schema", "json_object", "function")


def checked_schema(given: dict[str, Any]) -> dict[str, Any]:
    """The schema inside any wrappers. Raises ValueError if part of it would go unheeded."""
    given = given.copy()
    layout = {"x-guidance": given.pop("x-guidance")} if "x-guidance" in given else {}
    schema = _unwrapped(given)
    remove_null_keywords(schema)
    pending = [(schema, False)]
    while pending:
        part, is_definition = pending.pop()
        unknown = [key for key in part if key not in _KNOWN and not key.startswith("x-")]
        for key in unknown:
            if meant := _resembled_keyword(key):
                raise ValueError(
                    f"{key!r} is no keyword of JSON Schema. Write {meant!r}, or start the name "
                    "with 'x-' if it is only a note."
                )
        # An inner part may be free and still have a title. A definition may be a group of them.
        idle = list(part) if part is schema else [] if is_definition else unknown
        if idle and not CONSTRAINING & part.keys():
            raise ValueError(
                f"the object with the key {idle[0][:80]!r} has no keyword that constrains a value, "
                "such as 'type' or 'properties'. Add one, or write {} to allow any JSON."
            )
        if part.get("type") == "object" and CONSTRAINING & part.keys() == {"type"}:
            for key in unknown:
                if isinstance(part[key], dict) and CONSTRAINING & part[key].keys():
                    raise ValueError(f"the schema under {key[:80]!r} belongs in 'properties'.")
        pending += parts(part)
    return schema | layout


def _unwrapped(schema: dict[str, Any]) -> dict[str, Any]:
    while True:
        keys = schema.keys() - {"type"} if schema.get("type") in _WRAPPER_TYPES else schema.keys()
        if keys & CONSTRAINING:
            return schema
        inner = [schema[key] for key in _WRAPPER_KEYS if isinstance(schema.get(key), dict)]
        if len(inner) != 1:
            return {"type": "object"} if schema == {"type": "json_object"} else schema
        schema = inner[0]


def _resembled_keyword(key: str) -> str | None:
    key = key.lower()
    transposed = [keyword for keyword in _BY_LOWER_CASE if sorted(keyword) == sorted(key)]
    matches = transposed or difflib.get_close_matches(key, _BY_LOWER_CASE, n=1, cutoff=0.82)
    return _BY_LOWER_CASE[matches[0]] if matches else None
