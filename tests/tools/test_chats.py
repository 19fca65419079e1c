"""Tools, calls and results reach the model through any template, and as text."""

import json
import re

import pytest

import nibblelm
from nibblelm import NibbleError, OptionError
from nibblelm.text.tools.calls import ToolCall, assistant_message
from tests.tools.rig import CONTROLS, HELLO, SOURCES, Rig, rig_of, tool
from tests.tools.templates import CONTENT, WITHOUT_TOOLS, each_call, template

WEATHER = tool("weather", ["city"], city={"enum": ["Oslo", "Rome"]})


def chat_about(text):
    calls = [ToolCall("weather", {"city": f"{city} {text}"}) for city in ("Bergen", "Milan")]
    return [
        {"role": "system", "content": f"Be brief {text}"},
        {"role": "user", "content": f"Umbrella {text}"},
        assistant_message("", calls),
        calls[0].result(f"Drizzle {text}"),
        calls[1].result({"sky": f"Sunshine {text}"}),
    ]


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_the_model_sees_all_of_a_chat(name, choice):
    later = [{"role": "assistant", "content": "Perhaps"}, {"role": "user", "content": "Certain"}]
    words = ["Be brief", "Umbrella", "Bergen", "Milan", "Drizzle", "Sunshine", "Perhaps", "Certain"]
    for chat, count in ((chat_about(""), 6), (chat_about("") + later, 8)):
        prompt = rig_of(name).prompt(chat, tools=[WEATHER], tool_choice=choice)
        assert [prompt.count(word) for word in words[:count]] == [1] * count
        assert prompt.index("Milan") < prompt.index("Sunshine")
        assert ("Does weather." in prompt) == (choice == "auto")


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("shows_markers", [False, True], ids=["hidden", "shown"])
def test_no_text_becomes_a_marker(name, shows_markers):
    rig = rig_of(name, shows_markers)
    usual = rig.prompt_ids(chat_about("a"), tools=[WEATHER])
    own = set(usual) & set(rig.ids.values())
    quoted = " ".join(it for it in CONTROLS if not shows_markers or rig.ids[it] in own)
    ids = rig.prompt_ids(chat_about(quoted), tools=[WEATHER | {"description": quoted}])
    assert [it for it in ids if it in rig.ids.values()] == [it for it in usual if it in own]


@pytest.mark.parametrize(
    ("name", "marker"),
    [("granite", "<|tool_call|>"), ("phi", "<|/tool_call|>"), ("lfm2", "<|tool_call_end|>")],
)
def test_a_call_that_the_template_leaves_out_is_written_with_the_real_token(name, marker):
    rig = rig_of(name)
    assert rig.ids[marker] in rig.prompt_ids(chat_about(""))


@pytest.mark.parametrize("name", ["mistral list", "mistral named"])
def test_mistral_gets_short_ids_that_still_match(name):
    ids = re.findall(r"\b[0-9a-f]{9}\b", rig_of(name).prompt(chat_about(""), tools=[WEATHER]))
    assert ids[:2] == ids[2:]
    assert len(set(ids)) == 2


@pytest.mark.parametrize("name", ["hermes", "llama", "plain"])
def test_results_follow_the_order_of_their_calls(name):
    *asked, first, second = chat = chat_about("")
    prompt = rig_of(name).prompt(chat, tools=[WEATHER])
    assert rig_of(name).prompt([*asked, second, first], tools=[WEATHER]) == prompt


def test_a_remark_never_comes_after_the_result():
    body = each_call("<tool_call>{{ call | tojson }}</tool_call>{{ messages[-1].content }}")
    source = template("{{ message.reasoning_content }}" + body + CONTENT)
    call = ToolCall("weather", {})
    chat = [*HELLO, assistant_message("Looking", [call]), call.result("Rain")]
    prompt = Rig(source, False).prompt(chat, tools=[WEATHER])
    assert prompt.rindex("Looking") < prompt.index("Rain")


@pytest.mark.parametrize("name", ["xml", "mistral named", "plain"])
def test_every_spelling_of_a_tool_and_a_call_gives_one_prompt(name):
    function = {"name": "weather", "arguments": {"city": "Oslo"}}
    as_text = function | {"arguments": json.dumps(function["arguments"])}
    prompts = {
        rig_of(name).prompt(
            [
                {**HELLO[0], "tool_calls": []},
                {"role": "assistant", "content": None, "tool_calls": [call]},
                {"role": "tool", "content": [{"type": "text", "text": "Rain"}]},
            ],
            tools=[spelling],
        )
        for call in (function, {"function": function}, {"type": "function", "function": as_text})
        for spelling in (
            WEATHER,
            {"type": "function", **WEATHER},
            {"type": "function", "function": WEATHER},
        )
    }
    assert len(prompts) == 1


def test_tools_in_the_template_arguments_are_left_to_the_template():
    script = '<tool_call>{"name": "weather"}</tool_call>'
    _, done = rig_of("hermes").reply(script, template_args={"tools": [WEATHER]})
    assert (done.text, done.tool_calls) == (script, [])
    with pytest.raises(NibbleError, match="would drop message 2"):
        rig_of("plain").prompt(chat_about(""), template_args={"tools": [WEATHER]})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tools": WEATHER}, "a list of functions"),
        ({"tools": [print]}, "Tool 0 is not"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, "Tool 1 is not"),
        ({"tools": [{"name": "a b"}]}, "name"),
        ({"tools": [{"name": "a", "params": {}}]}, "params"),
        ({"tools": [WEATHER, WEATHER]}, "2 functions named 'weather'"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [WEATHER], "tool_choice": {"name": "snow"}}, "not in tools"),
        ({"tools": [WEATHER], "tool_choice": "weather"}, "'auto', 'none', 'required' or"),
        ({"tools": [WEATHER], "choices": ["a"]}, "choices cannot go with tools"),
        ({"tools": [WEATHER], "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_bad_options(options, problem):
    with pytest.raises(OptionError, match=problem):
        rig_of("plain").reply("", **options)


@pytest.mark.parametrize("name", ["xml", "plain"])
def test_a_malformed_call_can_be_sent_back(name):
    message = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": "{city: Oslo"}]}
    assert "{city: Oslo" in rig_of(name).prompt([*HELLO, message])


@pytest.mark.parametrize("call", [3, {}, {"name": "f", "arguments": [1]}])
def test_a_bad_call_in_the_chat(call):
    with pytest.raises(NibbleError, match="call of message 1"):
        rig_of("plain").prompt([*HELLO, {"role": "assistant", "tool_calls": [call]}])


def test_a_round_of_calls_from_python(tiny_artifact):
    model = nibblelm.load(tiny_artifact, threads=1, chat_template=WITHOUT_TOOLS["alternating"])
    options = {"tools": [WEATHER], "seed": 0}
    stream = model.stream(HELLO, tool_choice={"name": "weather"}, **options)
    assert list(stream.parts()) == []
    done = stream.completion
    (call,) = done.tool_calls
    assert (call.name, done.finish_reason) == ("weather", "tool_calls")
    assert call.arguments["city"] in ("Oslo", "Rome")

    chat = [*HELLO, done.message, call.result({"sky": "grey"})]
    ids = model.prompt_ids(json.loads(json.dumps(chat)), tools=[WEATHER])
    assert model.generate(chat, max_new_tokens=1, **options).prompt_tokens == len(ids)
    assert b'{"sky": "grey"}' in b"".join(map(model.token_bytes, ids))
    with pytest.raises(OptionError, match="need messages"):
        model.generate("Hello", **options)
