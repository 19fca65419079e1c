"""A call that a template renders is read back as itself, and what is no call stays text."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibblelm.text.tools.calls import ToolCall, assistant_message
from nibblelm.text.tools.formats import HERMES, LLAMA
from nibblelm.text.tools.reader import CallReader
from tests.tools.rig import CONTROLS, SOURCES, rig_of, tool

AWKWARD = [
    *("it's", '"', "'", "\\", "\\n", "C:\\new", "\n", " ", "\t", "{", "}", "[", "]", "(", ")", ","),
    *(":", "=", "12", "true", "None", "null", "\U0001f600", "é", "</parameter>", "</function>"),
    *CONTROLS,
]
# These would end a string in the formats that escape nothing. docs/tools.md lists them.
AMBIGUOUS = ['<|"|>,', '<|"|>}', '<|"|>]', "<escape>,", "<escape>}", "<escape>]"]
AMBIGUOUS += ["</parameter></function>", "',", '",', "')", '")']
TEXTS = (
    st.lists(
        st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=3), max_size=6
    )
    .map("".join)
    .filter(lambda text: not any(it in "".join(text.split()) for it in AMBIGUOUS))
)
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXTS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "b c", "x:y", "é-1", "p,q"]), inner, max_size=3)
    ),
    max_leaves=5,
)
FIELDS = {
    "text": ({"type": "string"}, TEXTS),
    "more-text": ({"$ref": "#/properties/text"}, TEXTS),
    "count": ({"anyOf": [{"type": "number"}, {"type": "null"}]}, NUMBERS | st.none()),
    "flag": ({"type": "boolean"}, st.booleans()),
    "items": ({"type": "array"}, st.lists(VALUES, max_size=3)),
    "map": ({"type": "object"}, st.dictionaries(st.sampled_from("ab"), VALUES)),
}
TOOLS = [tool("do.it-now", **{key: it[0] for key, it in FIELDS.items()}), tool("time")]
ARGUMENTS = st.fixed_dictionaries({}, optional={key: it[1] for key, it in FIELDS.items()})
CALLS = st.builds(ToolCall, st.just("do.it-now"), ARGUMENTS) | st.just(ToolCall("time", {}))


def as_json(calls):
    """In Python, True equals 1."""
    return json.dumps([(it.name, it.arguments) for it in calls], sort_keys=True)


def check_round_trip(name, calls, shows_markers):
    rig = rig_of(name, shows_markers)
    calls = calls[:1] if "llama" in name.lower() else calls
    parts, done = rig.reply(rig.rendered(assistant_message("", calls), TOOLS), tools=TOOLS)
    assert as_json(done.tool_calls) == as_json(calls)
    assert (done.text.strip(), done.finish_reason) == ("", "tool_calls")
    assert [it for it in parts if isinstance(it, ToolCall)] == done.tool_calls


@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=12, derandomize=True, deadline=None)
@given(st.lists(CALLS, min_size=1, max_size=2), st.booleans())
def test_a_rendered_call_is_read_back(name, calls, shows_markers):
    check_round_trip(name, calls, shows_markers)


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(CALLS, min_size=1, max_size=3), st.booleans())
def test_many_rendered_calls_are_read_back(name, calls, shows_markers):
    check_round_trip(name, calls, shows_markers)


@pytest.mark.parametrize("name", SOURCES)
def test_awkward_strings_are_read_back(name):
    texts = [
        " ".join(AWKWARD).replace("</parameter> </", ""),
        "\n a \n",
        "12",
        '"a"',
        "",
        "f('a', 'b')",
    ]
    for text in texts:
        check_round_trip(name, [ToolCall("do.it-now", {"text": text, "count": 1})], False)


WEATHER = [tool("weather", city={"type": "string"}, days={"type": "integer"})]
IN_OSLO = [ToolCall("weather", {"city": "Oslo"})]
LISTED = '[{"name": "weather", "arguments": {"city": "Oslo"}}]'
LLAMAS = '{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}'


@pytest.mark.parametrize(
    ("name", "script", "text", "calls"),
    [
        ("llama", f"<|python_tag|>{LLAMAS}<|eom_id|>more", "", IN_OSLO),
        ("llama", f"{LLAMAS}; {LLAMAS}</s>", "", IN_OSLO * 2),
        ("llama", f"Write {LLAMAS}</s>", f"Write {LLAMAS}", []),
        ("llama", '{"name": "Ada"}</s>', '{"name": "Ada"}', []),
        ("granite", f"<|tool_call|>{LISTED}</s>", "", IN_OSLO),
        ("granite", f"<tool_call>{LISTED}</s>", "", IN_OSLO),
        ("phi", f"So. <|tool_call|>{LISTED}<|/tool_call|></s>", "So.", IN_OSLO),
        ("phi", f"<|tool_call|>{LISTED}</s>", "", IN_OSLO),
        ("phi", f"<|tool_call|>{LISTED}", f"<|tool_call|>{LISTED}", []),
        ("plain", f"<tool_call>[\n{LISTED[1:-1]},\n]</tool_call></s>", "", IN_OSLO),
        ("mistral named", '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>', "", IN_OSLO),
        ("lfm2", "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>Wait", "Wait", IN_OSLO),
        (
            "gemma",
            '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>a',
            "",
            IN_OSLO,
        ),
        ("hermes", f"<think><tool_call>{LISTED}</tool_call></think>No</s>", "No", []),
    ],
)
def test_what_models_write_unlike_their_templates(name, script, text, calls):
    _, done = rig_of(name).reply(script, tools=WEATHER)
    assert (done.text, done.tool_calls) == (text, calls)


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("lfm2", "<|tool_call_start|>[weather('Oslo')]<|tool_call_end|>"),
        ("lfm2", "<|tool_call_start|>[weather(city=print(1))]<|tool_call_end|>"),
        ("gemma", "<|tool_call>call:weather{city:Oslo,days:1}<tool_call|>"),
        ("xml", "<tool_call><function=snow><parameter=a>1</parameter></function></tool_call>"),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 1500),
    ],
    ids=lambda value: value[:60],
)
def test_a_bad_call_stays_text(name, script):
    _, done = rig_of(name).reply(script + "</s>", tools=WEATHER)
    assert (done.text, done.tool_calls, done.finish_reason) == (script, [], "stop")


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OSLO, ROME = written("weather", city="Oslo"), written("weather", city="Rome")


@pytest.mark.parametrize(
    ("call_format", "text", "content", "arguments"),
    [
        (HERMES, f"So.\n{OSLO}\n{ROME}\n", "So.", [{"city": "Oslo"}, {"city": "Rome"}]),
        (HERMES, written("weather", city="</tool_call>"), "", [{"city": "</tool_call>"}]),
        (HERMES, '<tool_call>{"name": "weather"}</tool_call> Done', " Done", [{}]),
        (HERMES, "a < b <tool \n", None, []),
        (HERMES, OSLO[:-3], None, []),
        (HERMES, written("unknown"), None, []),
        (HERMES, '<tool_call>{"name": "weather", "arguments": 3}</tool_call>', None, []),
        (HERMES, "<tool_call>no JSON</tool_call>", None, []),
        (HERMES, OSLO.replace("arguments", "parameters"), None, []),
        (HERMES, written("weather", city='"<tool_call>\\'), "", [{"city": '"<tool_call>\\'}]),
        (HERMES, "<tool_call>" + OSLO, "<tool_call>", [{"city": "Oslo"}]),
        *[
            (HERMES, bad + OSLO, bad.rstrip(), [{"city": "Oslo"}])
            for bad in (written("unknown"), ROME.replace('e"}', "e}"), ROME[:-12], "A <tool_call>:")
        ],
        (LLAMA, f" {LLAMAS} ; {LLAMAS}\n", "", [{"city": "Oslo"}] * 2),
        (LLAMA, "; a {}", None, []),
    ],
)
def test_calls_are_read_however_the_text_is_cut(call_format, text, content, arguments):
    for seed in range(20):
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed * 3))
        reader = CallReader(call_format, {"weather": None})
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        found = [item for piece in pieces for item in reader.push(piece)] + reader.finish(True)
        calls = [it.arguments for it in found if not isinstance(it, str)]
        said = "".join(it for it in found if isinstance(it, str))
        assert (said, calls) == (text if content is None else content, arguments)
