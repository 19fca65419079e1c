"""The keywords of JSON Schema, by what they hold."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any] | bool

WITH_SCHEMAS = {  # one, or a list
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "contains", "propertyNames"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
WITH_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
WITH_VALUES = {
    *("type", "const", "enum", "$ref", "$dynamicRef", "$recursiveRef"),
    *(*BOUNDS, "multipleOf", "minLength", "maxLength", "pattern", "format"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains"),
    *("required", "minProperties", "maxProperties", "dependentRequired"),
}
CONSTRAINING = WITH_SCHEMAS | WITH_NAMED_SCHEMAS | WITH_VALUES
JSON_TYPES: dict[type, str] = {
    **{type(None): "null", bool: "boolean", int: "number", float: "number"},
    **{str: "string", list: "array", dict: "object"},
}
DEFINITIONS = {"$defs", "definitions"}
ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$comment", "title", "description"),
    *("default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema"),
    *("example", "nullable", "discriminator", "externalDocs", "xml"),  # OpenAPI's
}

_COUNTS = [
    f"{end}{of}" for end in ("min", "max") for of in ("Length", "Items", "Contains", "Properties")
]
# What each keyword's value must be in Python, and the words for that.
SHAPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(WITH_SCHEMAS, (dict | bool, "a schema")),
    **dict.fromkeys(WITH_NAMED_SCHEMAS, (dict, "an object")),
    **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], (list, "an array")),
    **dict.fromkeys(["enum", "required"], (list, "an array")),
    **dict.fromkeys(["$ref", "pattern", "format"], (str, "a string")),
    **dict.fromkeys([*BOUNDS, "multipleOf"], (int | float, "a number")),
    **dict.fromkeys(_COUNTS, (int, "an integer")),
    "dependentRequired": (dict, "an object"),
    "items": (dict | bool | list, "a schema"),
    "type": (str | list, "a string or an array"),
    "uniqueItems": (bool, "true or false"),
}


class OutOfReachError(ValueError):
    """A valid part of a schema that cannot be enforced. A union can do without such a branch."""

    def __init__(self, cause: str, place: str | None = None) -> None:
        super().__init__(f"at {place}, {cause}")
        self.cause, self.place = cause, place


def parts(schema: dict[str, Any]) -> Iterator[tuple[dict[str, Any], bool]]:
    """The schemas directly inside one, each with whether it is a definition."""
    for key, value in schema.items():
        if key in WITH_SCHEMAS:
            inner = value if isinstance(value, list) else [value]
        elif key in WITH_NAMED_SCHEMAS | DEFINITIONS and isinstance(value, dict):
            inner = list(value.values())
        else:
            continue
        yield from ((part, key in DEFINITIONS) for part in inner if isinstance(part, dict))


def remove_null_keywords(schema: dict[str, Any]) -> None:
    """Go's and C#'s libraries write null for a keyword that was not set."""
    pending = [schema]
    for part in pending:
        for key in [key for key, value in part.items() if value is None]:
            if key not in ("const", "default"):
                del part[key]
        pending += [inner for inner, _ in parts(part)]


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    if "const" in schema:
        return [it for it in schema.get("enum", [schema["const"]]) if it == schema["const"]]
    return schema.get("enum")


def listed_types(schema: dict[str, Any]) -> list[str] | None:
    return [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type")
