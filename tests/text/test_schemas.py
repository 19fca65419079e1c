"""Schemas are held to jsonschema and pydantic, by random replies under the real masks."""

import json
import re
from pathlib import Path

import jsonschema
import pydantic
import pytest
from openai import pydantic_function_tool

from nibblelm.errors import OptionError
from tests.text.pydantic_fields import FIELDS
from tests.text.random_schemas import random_schema
from tests.text.walks import allows, can_write, constraint, walk, walks

# Each is `z.object({value: ...})`, from zod-to-json-schema 3.25 or zod 4.6's `toJSONSchema`.
ZOD = json.loads(Path(__file__).with_name("zod_schemas.json").read_text())
# pydantic checks more of these than their schemas say.
UNDERSTATED = {
    *("Decimal", "money", "positive Decimal", "complex", "ByteSize", "Json", "Json of ints"),
    *("PostgresDsn", "ZoneInfo", "dict by int"),
}
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def validate(text, schema):
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    kind(schema, format_checker=kind.FORMAT_CHECKER).validate(json.loads(text))


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def sizes(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.slow)])


@pytest.fixture(autouse=True)
def no_trial(monkeypatch):
    """A child process for each of several hundred schemas would take most of the time."""
    monkeypatch.setattr("nibblelm.text.constraints.grammar_trial.fits_limits", lambda *_: True)


@sizes(3, 60)
@pytest.mark.parametrize("name", FIELDS)
def test_pydantic_reads_every_reply(name, count):
    model = pydantic.create_model("Reply", value=(FIELDS[name], ...))
    strict = pydantic_function_tool(model)["function"]["parameters"]
    for schema in (model.model_json_schema(), strict):
        texts = walks(constraint(json_schema=schema), count)
        assert texts
        for text in texts:
            validate(text, schema)
            if name not in UNDERSTATED:
                model.model_validate_json(text)


@sizes(2, 30)
@pytest.mark.parametrize("name", ZOD)
def test_replies_match_what_zod_writes(name, count):
    held = constraint(json_schema=ZOD[name])
    if "emoji" not in name:  # Python's `re` has no \p
        for text in walks(held, count):
            validate(text, ZOD[name])


@sizes(100, 3000)
def test_replies_match_random_schemas(count):
    checked = 0
    for schema in map(random_schema, range(count)):
        try:
            texts = walks(constraint(json_schema=schema), 5)
        except OptionError:
            continue
        for text in texts:
            validate(text, schema)
        checked += bool(texts)
    assert checked > count * 0.6


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("set of str", [[], ["red", "reddish", "re", "", 'a "b"']]),
        ("set of int", [[10, 1, 0, 100, -1]]),
        ("set of Enum", [["blue", "red", "green"], ["green"]]),
        ("dict by Enum", [{"red": 1, "blue": 2}]),
        ("small dict by Enum", [{"blue": 1, "red": 2}]),
        ("dict by date", [{"2024-02-29": 1, "1999-12-31": 2}]),
        ("discriminated union", [{"kind": "cat"}, {"kind": "puppy", "born": "2000-02-29"}]),
        ("recursive discriminated union", [{"kind": "sum", "left": {"kind": "fish"}}]),
        ("password", ["correct Horse 9"]),
        ("Path", ["/tmp/a b.txt", "C:\\Users"]),
        ("Pattern", [r"^(\d{3}|[a-z_]+)-\w{2,5}$"]),
        ("Fraction", ["-3/4", 0.5]),
        ("HttpUrl", ["https://en.wikipedia.org/wiki/A_(b)?c=d%20e#f", "http://localhost:8080"]),
        ("AnyUrl", ["s3://bucket/key", "mailto:a@b.org", "file:///etc/hosts"]),
        ("EmailStr", ["jo.o'neil+x@mail.my-firm.co.uk"]),
        ("IPvAnyNetwork", ["10.0.0.0/8", "192.168.4.0/22", "2001:db8::/32"]),
        ("IPv6Address", ["::1", "fe80::1:2", "1:2:3:4:5:6:7:8"]),
        ("timedelta", ["P1DT2H30M", "PT90S"]),
        ("datetime", ["2026-12-31T23:59:59.5+01:00"]),
    ],
)
def test_ordinary_values_can_still_be_written(name, values):
    model = pydantic.create_model("Reply", value=(FIELDS[name], ...))
    held = constraint(json_schema=model.model_json_schema())
    assert [value for value in values if not allows(held, {"value": value})] == []


DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # pydantic 2.12's
EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]+$"
)
OUT_OF_REACH = {"type": "string", "pattern": r"(a)\1"}
SHAPES = [record(radius=INTEGER), record(side=INTEGER)]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING | {"pattern": DECIMAL}, ["-1.50", ".5"], ["", "-.", "a"]),
        (STRING | {"pattern": EMAIL}, ["a.b@c.de"], [".a@c.de", "a..b@c.de"]),
        (STRING | {"format": "date"}, ["2000-02-29"], ["1900-02-29", "2023-02-29", "0000-01-01"]),
        (STRING | {"format": "uri", "pattern": "^magnet:"}, ["magnet:?xt=1"], ["magnet: 1"]),
        (STRING | {"not": {"enum": ["no", "n."]}}, ["", "n", "not", "nx"], ["no", "n."]),
        ({"enum": ["a\x01"]}, ["a\x01"], ["a"]),
        (STRING | {"pattern": r"^a\x1b$"}, ["a\x1b"], ["a"]),
        ({"propertyNames": {"anyOf": [{"const": "x"}, {"const": "y"}]}}, [{"y": 1}], [{"z": 1}]),
        (STRING | {"pattern": r'^[^"]\P{P}$'}, ["\\a", "\né"], ['"a', 'a"', "a\\"]),
        (STRING | {"pattern": r'^(?!.*\\)(?!")'}, ['a"'], ["a\\", '"']),
        (STRING | {"not": {"const": '"'}}, ['""'], ['"']),
        (STRING | {"format": "regex"}, [r"\d"], [r"\G", "["]),
        (record(a={"const": None, "title": None}) | {"enum": None}, [{"a": None}], [{"a": 1}]),
        (INTEGER | {"not": {"const": 0}}, [-1, 1], [0]),
        (INTEGER | {"maximum": 2**64}, [2**62], [2**64 + 1]),
        (INTEGER | {"minimum": 2**53 + 1}, [2**53 + 9], [2**53]),
        (INTEGER | {"exclusiveMaximum": 2**54}, [2**53], [2**54]),
        ({"enum": [1, [2**53 + 1], 2**63]}, [1], [[2**53], 9223372036854776000]),
        (INTEGER | {"minimum": 10**18, "maximum": 10**18}, [10**18], [10**18 + 1]),
        (
            {"allOf": [record(a={"const": "\x01"}), {"propertyNames": {"pattern": "^[a-z]$"}}]},
            [{"a": "\x01", "b": 1}],
            [{"a": "\x01", "B": 1}],
        ),
        (STRING | {"pattern": r'^(\s|[^"])$'}, [" ", "a"], ['"']),
        (
            {"patternProperties": {'^[^"]$': {}}, "additionalProperties": False},
            [{"a": 1}],
            [{'"': 1}],
        ),
        ({"anyOf": [OUT_OF_REACH, INTEGER]}, [1], ["ab"]),
        ({"oneOf": [OUT_OF_REACH, INTEGER]}, [1], ["ab"]),
        ({"oneOf": SHAPES}, [{"radius": 1}, {"side": 1}], [{"radius": 1, "side": 1}]),
        ({"type": "array", "contains": {"const": 1}}, [[1, 2]], [[], [2]]),
        ({"propertyNames": {"enum": ["x", "y"]}}, [{"x": 1}, {"x": 1, "y": 1}], [{"z": 1}]),
        ({"propertyNames": {"pattern": "^[a-z]+$", "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
        ({"properties": {"A": {}}, "propertyNames": {"pattern": "^a"}}, [{"a": 1}], [{"A": 1}]),
        (set_of(STRING, minItems=2), [["a", "b"]], [["a", "a"], ["a", "b", "a"], ["a"]]),
        (set_of({"type": "number"}), [[0, 0.5]], [[1, 1.0]]),
        (set_of(SHAPES[0]), [[{"radius": 1}]], [[{"radius": 1}] * 2]),
        (
            record(tags=set_of(STRING), rows={"type": "array", "items": set_of(INTEGER)}, list={}),
            [{"tags": ["[", "]"], "rows": [[1, 2], [1, 2]], "list": [1, 1]}],
            [{"tags": [], "rows": [[1], [2, 2]], "list": 0}],
        ),
        (
            {"$id": "https://example.com/a", "$defs": {"x": {"$anchor": "n", "const": 1}}}
            | {
                "items": [{"$ref": "#n"}, {"$ref": "b"}],
                "definitions": {"b": {"$id": "b"} | STRING},
            },
            [[1, "b"]],
            [[2, "b"], [1, 1]],
        ),
    ],
)
def test_a_rewritten_keyword_holds(schema, good, bad):
    held = constraint(json_schema=schema)
    assert [value for value in good + bad if allows(held, value)] == good


def test_a_key_cannot_be_disguised_or_counted_twice():
    assert not can_write(constraint(json_schema=record(a=INTEGER)), r'{"a": 1, "\u0061": "x"}')
    escaping = constraint(json_schema=record(a={"const": "\x01"}))
    assert can_write(escaping, r'{"a": "\u0001", "b": 1}')
    assert not can_write(escaping, r'{"a": "\u0001", "\u0061": 1}')
    counted = constraint(json_schema={"type": "object", "minProperties": 2})
    assert can_write(counted, '{"a": 1, "b": 1}') and not can_write(counted, '{"a": 1, "a": 1}')


@pytest.mark.parametrize("lead", ["", 'An odd " and {"x": "', "[a list of a list, ", '{"\\'])
def test_a_set_is_watched_inside_a_grammar(lead):
    schema = record(tags=set_of(STRING))
    held = constraint(grammar=f"start: {json.dumps(lead + '=')} %json {json.dumps(schema)}")
    assert can_write(held, lead + '={"tags": ["a", "b"]}')
    assert not can_write(held, lead + '={"tags": ["a", "a"]}')


@pytest.mark.parametrize(
    "items",
    [
        {"enum": ["a", "ab", 1, 10, True, None]},
        {"anyOf": [{"enum": ["a", "b"]}, {"type": "null"}]},
        INTEGER | {"minimum": -2, "maximum": 12, "multipleOf": 2},
        STRING | {"maxLength": 1},
        STRING | {"pattern": "^a+$"},
        INTEGER,
    ],
)
def test_a_set_is_never_led_to_a_dead_end(items):
    schema = set_of(items, minItems=3)
    for text in walks(constraint(json_schema=schema), 25):
        validate(text, schema)


def test_a_set_that_runs_out_of_items_says_so():
    with pytest.raises(OptionError, match="only by repeating an item"):
        walk(constraint(json_schema=set_of(STRING | {"pattern": "^a$"}, minItems=2)), 0)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a=OUT_OF_REACH), "at '#/properties/a', the pattern"),
        ({"anyOf": [OUT_OF_REACH, {"type": "null"}]}, "at '#/anyOf/0', the pattern"),
        ({"$ref": "#/$defs/A", "$defs": {"A": {"maxContains": 1}}}, "at '#/$defs/A', maxContains"),
        ({"items": {"not": {"pattern": "a"}}}, "at '#/items', not, oneOf and if cannot"),
        ({"propertyNames": {"anyOf": [{"const": "a", "minLength": 2}]}}, "at '#', anyOf"),
        (set_of(SHAPES[0], minItems=2), "at '#', uniqueItems"),
        ({"items": {"$ref": "https://example.com/a"}}, "at '#/items', the $ref"),
        ({"items": {"properties": []}}, "at '#/items', properties must be an object"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_place(schema, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        constraint(json_schema=schema)


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"json_schema": {"oneOf": [{"minimum": at} for at in range(4000)]}}, "1 second"),
        ({"json_schema": {"contains": {}, "minContains": 10**9}}, "4,000,000"),
        ({"json_schema": {"contains": {"const": "a" * 9999}, "minContains": 999}}, "4,000,000"),
        ({"json_schema": {"prefixItems": [{"format": "ipvanynetwork"}] * 3000}}, "4,000,000"),
        ({"grammar": "start:" + ' %json {"format": "ipvanynetwork"}' * 2000}, "4,000,000"),
    ],
)
def test_a_costly_rewrite_is_refused(options, limit):
    with pytest.raises(OptionError, match=f"rewriting it is over the limit of {limit}"):
        constraint(**options)
