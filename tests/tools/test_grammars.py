"""What a grammar lets through is read as calls that obey their schemas, in every format."""

import random

import jsonschema
import pytest

from nibblelm import OptionError
from nibblelm.options import Options
from nibblelm.text.tools.calls import ToolCall, assistant_message
from tests.tools.rig import HELLO, SOURCES, rig_of, tool
from tests.tools.templates import LISTING_TOOLS, WITHOUT_TOOLS, WRITING_CALLS

FORMATS = [*WRITING_CALLS, "granite", "phi", "plain"]
FORMATS += [name for name in SOURCES if name not in WRITING_CALLS | LISTING_TOOLS | WITHOUT_TOOLS]
PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "within": {"$ref": "#/$defs/place"}},
    "required": ["name"],
}
TRIP = tool(
    "trip",
    required=["city", "code"],
    city={"enum": ["Oslo", "Oslo 2", "L'Aquila", "12"]},
    code={"type": "string", "pattern": '^[A-Z"\\\\]{2}$'},
    days={"type": "integer", "minimum": 1, "maximum": 9},
    flag={"type": ["boolean", "null"]},
    note={"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Any"},
    places={"type": "array", "items": {"$ref": "#/$defs/place"}},
)
TRIP["parameters"]["$defs"] = {"place": PLACE}
EITHER = {"anyOf": [tool("", ["a b"], **{"a b": {"const": it}})["parameters"] for it in (1, "x")]}
WEATHER = tool("weather", ["city"], city={"enum": ["Oslo"]}, note={"type": "string"})
TOOLS = [TRIP, {"name": "either", "parameters": EITHER}, {"name": "time"}]
NO_THOUGHT = {"enable_thinking": False}
SCHEMAS = {it["name"]: it.get("parameters", {"const": {}}) for it in TOOLS}


def random_reply(rig, allowed, draw):
    """It likes what closes a string or a call, or it would seldom end."""
    closers = set(rig.tokenizer.encode("'\"}])")) | set(rig.ids.values())
    tokens, wanted = [], []
    while not tokens or tokens[-1] not in rig.stops:
        choices = allowed(tokens)
        if not wanted and len(choices) > 150 and draw.random() < 0.2:
            wanted = rig.tokenizer.encode("\n</parameter>")
        if wanted and wanted[0] in choices:
            tokens.append(wanted.pop(0))
        else:
            wanted, closing = [], choices & closers
            tokens.append(
                draw.choice(sorted(closing if closing and draw.random() < 0.3 else choices))
            )
    return tokens


@pytest.mark.real_model
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shows_markers", [False, True], ids=["hidden", "shown"])
def test_a_random_model_obeys_the_schemas(name, shows_markers):
    rig, draw = rig_of(name, shows_markers), random.Random(shows_markers)
    options = {"tools": TOOLS, "tool_choice": "required", "template_args": NO_THOUGHT}
    for _ in range(6):
        tokens = random_reply(rig, rig.follower(**options), draw)
        _, done = rig.reply(tokens, **options)
        assert (done.text, done.finish_reason) == ("", "tool_calls")
        for call in done.tool_calls:
            jsonschema.validate(call.arguments, SCHEMAS[call.name])


def written(rig, *cities):
    calls = [ToolCall("weather", {"city": city, "note": "a, b"}) for city in cities]
    tokens = rig.rendered(assistant_message("", calls), [WEATHER])
    return rig.plain.decode(tokens, skip_special_tokens=False).rpartition("</think>")[2].strip()


@pytest.mark.parametrize("name", FORMATS)
def test_a_strict_function_leaves_text_free(name):
    rig = rig_of(name)
    options = {"tools": [WEATHER | {"strict": True}]}
    assert rig.allows("Hi,\n<b> {a}", **options)
    assert not rig.allows(written(rig, "Rome"), **options)
    if "mistral list" not in name and "Nemo" not in name:  # whose templates add an id
        assert rig.allows(written(rig, "Oslo"), **options)


@pytest.mark.parametrize("name", ["hermes", "llama", "gemma", "python"])
def test_tools_beside_a_response_schema(name):
    rig = rig_of(name)
    options = {"tools": [WEATHER], "json_schema": tool("", ["nap"], nap={"const": 1})["parameters"]}
    assert rig.allows('{"nap": 1}', **options)
    assert rig.allows(written(rig, "Oslo"), **options)
    assert not rig.allows("Hi", **options)


@pytest.mark.parametrize("name", ["hermes", "plain", "mistral named"])
def test_how_many_calls(name):
    rig = rig_of(name)
    one, two = written(rig, "Oslo"), written(rig, "Oslo", "Oslo")
    for options, allowed in [
        ({"tool_choice": "required"}, [one, two]),
        ({"tool_choice": {"name": "weather"}}, [one]),
        ({"parallel_tool_calls": False}, ["Hi", one, "Hi " + one]),
    ]:
        scripts = ["Hi", one, "Hi " + one, two]
        assert [it for it in scripts if rig.allows(it, tools=[WEATHER], **options)] == allowed


@pytest.mark.parametrize("shows_markers", [False, True], ids=["hidden", "shown"])
def test_a_thought_may_mention_a_marker(shows_markers):
    rig, options = rig_of("hermes", shows_markers), {"tools": [WEATHER | {"strict": True}]}
    thought = "<think>I need <tool_call> tags.</think>\n\n"
    scripts = ["Hi", written(rig, "Oslo"), written(rig, "Rome")]
    assert [rig.allows(thought + it, **options) for it in scripts] == [True, True, False]


def test_an_object_has_only_the_properties_that_it_lists():
    def allows(inner, value):
        script = f'<tool_call>\n{{"name": "f", "arguments": {{"a": {value}}}}}\n</tool_call>'
        return rig_of("hermes").allows(script, tools=[tool("f", a=inner)], tool_choice="required")

    listed = tool("", b={"type": "integer"})["parameters"]
    assert allows(listed, '{"b": 1}')
    assert not allows(listed, '{"b": 1, "c": 2}')
    assert allows(listed | {"additionalProperties": True}, '{"b": 1, "c": 2}')
    assert allows({"type": "object", "properties": {}}, '{"c": 2}')
    assert allows({"allOf": [listed, tool("", ["c"], c=True)["parameters"]]}, '{"b": 1, "c": 2}')


@pytest.mark.parametrize("name", ["xml", "python", "gemma"])
def test_an_odd_schema_is_left_for_llguidance_to_judge(name):
    odd = [None, False, 3, "", [], [[]], {"": {}}, {"$ref": "#/$defs/a"}, [{"$ref": "#/$defs/a"}]]
    for keyword in ("type", "enum", "const", "anyOf", "$ref", "items", "properties", "required"):
        for value in odd:
            part = {keyword: value}
            for schema in (part, {"properties": {"a": part}, "$defs": {"a": part}}):
                options = Options(
                    tools=[{"name": "f", "parameters": schema}], tool_choice="required"
                )
                turn = rig_of(name).responder.tools.turn(HELLO, options)
                assert turn.constraint(lambda held: held.grammar).startswith("start: ")


def test_a_marker_that_is_spelt_out_is_held_too():
    rig, options = rig_of("gemma"), {"tools": [WEATHER | {"strict": True}]}
    assert not rig.allows(rig.tokenizer.encode_parts([written(rig, "Rome")]), **options)


def test_only_a_strict_or_forced_function_needs_a_schema_that_can_be_enforced():
    rig, odd = rig_of("plain"), tool("odd", a={"$ref": "#/nothing"})
    assert rig.allows(
        '<tool_call>[{"name": "odd", "arguments": {"b": 1}}]</tool_call>', tools=[odd]
    )
    assert not rig.allows('<tool_call>[{"name": "even"}]</tool_call>', tools=[odd])
    assert not rig.allows(written(rig, "Rome"), tools=[odd, WEATHER])
    assert rig.allows(written(rig, "Oslo"), tools=[odd, WEATHER])
    for options in (
        {"tools": [odd | {"strict": True}]},
        {"tools": [odd], "tool_choice": "required"},
    ):
        with pytest.raises(OptionError, match=r"^tools cannot be used"):
            rig.reply("", **options)
    with pytest.raises(OptionError, match=r"^json_schema cannot be used"):
        rig.reply("", tools=[WEATHER], json_schema={"type": "colour"})


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma"])
def test_a_misspelt_keyword_is_refused_as_in_a_response_schema(name):
    with pytest.raises(OptionError, match="maxLength"):
        misspelt = tool("f", a={"type": "string", "maxLenght": 1})
        rig_of(name).reply("", tools=[misspelt], tool_choice="required")


@pytest.mark.parametrize("own", [{"regex": r"\d+"}, {"grammar": 'start: "1" N\nN: /\\d/'}])
def test_a_pattern_beside_held_calls(own):
    rig, options = rig_of("hermes"), {"tools": [WEATHER], "parallel_tool_calls": False, **own}
    scripts = ["12", written(rig, "Oslo"), "Hi"]
    assert [rig.allows(it, **options) for it in scripts] == [True, True, False]


@pytest.mark.parametrize(
    ("branches", "values"),
    [
        ([{"type": "string"}, {"type": "integer"}], {"7": 7, "3 a": "3 a"}),
        ([{"type": "string"}, {"type": "integer", "minimum": 5}], {"7": 7, "1.0.2": "1.0.2"}),
        ([{"type": "string"}, {"type": "array", "maxItems": 0}], {"[]": [], "3": "3"}),
        ([{"type": "string"}, {"const": True}], {"true": True, "false": "false"}),
        ([{"enum": ["3"]}, {"type": "integer", "minimum": 5}], {"3": "3", "7": 7}),
    ],
)
def test_unquoted_text_is_never_read_as_a_value_that_breaks_the_schema(branches, values):
    rig, schema = rig_of("xml"), {"anyOf": branches}
    options = {"tools": [tool("f", ["a"], a=schema)], "tool_choice": "required"}
    read = {}
    for text in (*values, "3", " 3", "7.5", "NaN", "[1]", "[]", "false", "{}"):
        script = f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>"
        if rig.allows(script := script + "\n</tool_call>", **options):
            read[text] = rig.reply(script + "</s>", **options)[1].tool_calls[0].arguments["a"]
            jsonschema.validate(read[text], schema)
    assert values.items() <= read.items()
