"""Rewriting a schema with only the keywords that llguidance enforces.

Each keyword that it lacks gives way to a *rule*: a schema that the value must match as well, and
that implies the keyword. So a rewrite may allow fewer values than the original, but never others.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from nibblelm.text.constraints.schema.budget import Budget
from nibblelm.text.constraints.schema.checks import checked_schema
from nibblelm.text.constraints.schema.containers import count_rule, key_rule, set_rule
from nibblelm.text.constraints.schema.document import Document
from nibblelm.text.constraints.schema.exclusion import are_apart, opposite
from nibblelm.text.constraints.schema.formats import format_rule
from nibblelm.text.constraints.schema.keywords import BOUNDS, OutOfReachError, Schema
from nibblelm.text.constraints.schema.numbers import exact_bound, exact_values
from nibblelm.text.constraints.schema.patterns import ANY, plain_patterns

Tags = frozenset[str]  # the properties that tell a union's branches apart, and so must be written

_COPIED = {
    *("type", "multipleOf", "minLength", "maxLength", "minItems", "maxItems"),
    *("required", "minProperties", "maxProperties"),
}
_REFUSED = {"$dynamicRef", "$recursiveRef", "maxContains"}
_REFUSED_UNLESS_TRUE = {"unevaluatedItems", "unevaluatedProperties"}
# How pydantic writes a dict whose keys must all match, though the schema lets others in.
_PATTERNED_DICT = {"type", "patternProperties", "minProperties", "maxProperties"}
# With `\u` escapes, llguidance takes "\u0061" for another key than "a", and allows it any value.
# Without them, it drops a control character from a fixed text. So they are on only where needed.
_PLAIN_ESCAPES = {"json_allowed_escapes": 'nrbtf"\\'}
_MAY_NAME_CONTROLS = re.compile(  # in a schema as JSON, where a pattern's backslashes are doubled
    r"\\(?:u00|\\x)(?:[01]|7[fF])"  # \u001b or \x1b
    r"|\\\\(?:[xu]\{|[Uav0])"  # \x{1b}, \U0000001b, \a, \v or \0
)
# Where they are on, keys get a pattern, under which each character has only its usual spelling.
_PLAIN_KEYS = {"patternProperties": {f"^{ANY}*$": True}, "additionalProperties": False}
_PART_CHARACTERS = 20
_MAX_OPEN_REFERENCES = 30  # a longer chain waits its turn, since Python's stack is short


def prepared_schema(given: dict[str, Any], budget: Budget) -> dict[str, Any]:
    """The schema to give llguidance, and to `repeats.py` if it has a NO_REPEATS mark.

    Raises ValueError, with the keyword and its place, if there is none.
    """
    schema = checked_schema(given)
    narrowed = _Narrower(schema, budget, has_plain_keys=False).whole()
    has_escapes = _MAY_NAME_CONTROLS.search(written := json.dumps(narrowed))
    if has_escapes and "patternProperties" not in written:  # two key patterns may not overlap
        narrowed = _Narrower(schema, budget, has_plain_keys=True).whole()
    escapes = {} if has_escapes else _PLAIN_ESCAPES
    return narrowed | {"x-guidance": {**escapes, **schema.get("x-guidance", {})}}


class _Narrower:
    def __init__(self, root: dict[str, Any], budget: Budget, has_plain_keys: bool) -> None:
        self._root, self._document = root, Document(root, budget)
        self._has_plain_keys = has_plain_keys
        self._names: dict[tuple[int, Tags], str] = {}
        self._definitions: dict[str, Schema] = {}
        self._failures: dict[str, OutOfReachError] = {}
        self._waiting: list[tuple[str, Schema, Tags]] = []
        self._open_references = 0

    def whole(self) -> dict[str, Any]:
        root = self._narrow(self._root)
        while self._waiting:
            self._define(*self._waiting.pop())
        assert isinstance(root, dict)
        return root | ({"$defs": self._definitions} if self._definitions else {})

    def _narrow(self, schema: Schema, tags: Tags = frozenset()) -> Schema:
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise ValueError(f"{str(schema)[:80]!r} stands where a schema should.")
        self._document.spend(_PART_CHARACTERS)
        try:
            narrowed = dict(self._kept_keywords(schema, tags))
            rules = [rule for rule in self._rules(schema, tags) if rule not in (True, {})]
        except OutOfReachError as error:
            place = error.place or self._document.place(schema)
            raise OutOfReachError(error.cause, place) from None
        if missing := tags & schema.get("properties", {}).keys() - {*schema.get("required", [])}:
            narrowed["required"] = [*schema.get("required", []), *sorted(missing)]
        if {"type", "patternProperties"} <= narrowed.keys() <= _PATTERNED_DICT:
            narrowed["additionalProperties"] = False
        if rules:
            narrowed["allOf"] = [*narrowed.get("allOf", []), *rules]
        return narrowed

    def _kept_keywords(self, schema: dict[str, Any], tags: Tags) -> Iterator[tuple[str, Any]]:
        """In their order, which decides the order of an object's properties."""
        for key, value in schema.items():
            if key in _COPIED:
                self._document.spend(len(str(value)))
                yield key, value
            elif key in ("const", "enum"):
                self._document.spend(len(str(value)))
                yield key, exact_values(value) if key == "enum" else exact_values([value])[0]
            elif key in BOUNDS:
                yield key, exact_bound(key, value)
            elif key == "$ref":
                yield key, self._reference(schema, tags)
            elif key == "allOf":
                yield key, [self._narrow(part, tags) for part in value]
            elif key == "anyOf":
                yield key, self._union(value, tags)
            elif key in ("properties", "patternProperties"):
                self._document.spend(sum(map(len, value)))
                spelt = str if key == "properties" else _key_pattern
                yield key, {spelt(name): self._narrow(part) for name, part in value.items()}
            elif key in ("prefixItems", "items") and isinstance(value, list):  # draft 7's tuple too
                yield "prefixItems", [self._narrow(part) for part in value]
            elif key == "additionalItems" and isinstance(schema.get("items"), list):
                yield "items", self._narrow(value)
            elif key in ("items", "additionalProperties"):
                yield key, self._narrow(value)
            elif key in _REFUSED or (key in _REFUSED_UNLESS_TRUE and value not in (True, {})):
                raise OutOfReachError(f"{key} cannot be enforced.")

    def _rules(self, schema: dict[str, Any], tags: Tags) -> Iterator[Schema]:
        document = self._document
        if rule := format_rule(schema):
            document.spend(len(rule.get("pattern", "")))
            yield rule
        if "pattern" in schema:
            document.spend(len(schema["pattern"]))
            yield from ({"pattern": it} for it in plain_patterns(schema["pattern"]))
        is_open = schema.get("additionalProperties") is not False
        if self._has_plain_keys and is_open and "properties" in schema:
            yield _PLAIN_KEYS
        if "propertyNames" in schema:
            yield key_rule(document, schema)
        if "minProperties" in schema:
            yield count_rule(schema)
        if schema.get("uniqueItems"):
            yield set_rule(document, schema)
        if "contains" in schema and (count := schema.get("minContains", 1)):
            document.spend(abs(count) * _PART_CHARACTERS)
            yield self._narrow({"prefixItems": [schema["contains"]] * count, "minItems": count})
        if "oneOf" in schema:
            yield self._one_of(schema, tags)
        if "not" in schema:
            yield self._narrow(opposite(document, schema["not"]))
        if "if" in schema:
            holds = {"allOf": [schema["if"], schema.get("then", True)]}
            fails = {"allOf": [opposite(document, schema["if"]), schema.get("else", True)]}
            yield {"anyOf": self._union([holds, fails], tags)}
        for key in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(key, {}).items():
                document.spend(len(name))
                needs = {"required": needs} if isinstance(needs, list) else needs
                yield {"anyOf": [{"properties": {name: False}}, self._narrow(needs, tags)]}

    def _union(self, branches: list[Schema], tags: Tags) -> list[Schema]:
        """Those within reach. A union of which only null is left would be no use."""
        kept, failures = [], []
        for branch in branches:
            try:
                kept.append(self._narrow(branch, tags))
            except OutOfReachError as error:
                failures.append(error)
        if failures and all(it in (False, {"type": "null"}, {"allOf": [False]}) for it in kept):
            raise failures[0]
        return kept

    def _one_of(self, schema: dict[str, Any], tags: Tags) -> Schema:
        """Each branch, less the values of any other that it might share some with."""
        document, branches = self._document, schema["oneOf"]
        tags |= {*_tags(document, schema)}
        alone = []
        for at, branch in enumerate(branches):
            others = branches[:at] + branches[at + 1 :]
            rivals = [it for it in others if not are_apart(document, branch, it, tags)]
            alone.append({"allOf": [branch, *({"not": it} for it in rivals)]} if rivals else branch)
        return {"anyOf": self._union(alone, tags)}

    def _reference(self, schema: dict[str, Any], tags: Tags) -> str:
        target = self._document.target(schema)
        if (id(target), tags) not in self._names:
            title = re.sub(r"\W", "", schema["$ref"].rpartition("/")[2], flags=re.ASCII)[:40]
            name = self._names[id(target), tags] = f"{title}-{len(self._names)}"  # for errors
            if self._open_references < _MAX_OPEN_REFERENCES:
                self._define(name, target, tags)
            else:
                self._waiting.append((name, target, tags))
        name = self._names[id(target), tags]
        if name in self._failures:
            raise self._failures[name]
        return f"#/$defs/{name}"

    def _define(self, name: str, target: Schema, tags: Tags) -> None:
        self._open_references += 1
        try:
            self._definitions[name] = self._narrow(target, tags)
        except OutOfReachError as error:
            self._definitions[name], self._failures[name] = False, error
            raise
        finally:
            self._open_references -= 1


def _key_pattern(pattern: str) -> str:
    plain, *others = plain_patterns(pattern)
    if others:
        raise OutOfReachError(f"the key pattern {pattern[:80]!r} cannot look ahead.")
    return plain


def _tags(document: Document, union: dict[str, Any]) -> Iterator[str]:
    """The discriminator, and the branches' constants. pydantic leaves one optional if it has a
    default, though it cannot read a value without it."""
    discriminator = union.get("discriminator")
    if isinstance(discriminator, dict) and isinstance(discriminator.get("propertyName"), str):
        yield discriminator["propertyName"]
        return
    for branch in union["oneOf"]:
        for part in document.conjuncts(branch):
            for name, value in part.get("properties", {}).items():
                if isinstance(value, dict) and "const" in value:
                    yield name
