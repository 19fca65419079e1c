import json

import jsonschema
import openai
import pytest

from benchmarks.server import serving

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "$defs": {"city": {"enum": ["Paris", "Oslo"]}},
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
NAMED = {"type": "function", "function": {"name": "weather"}}


def written(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


OSLO, ROME = written("weather", city="Oslo"), written("weather", city="Rome")


@pytest.mark.parametrize("choice", ["required", NAMED], ids=["required", "named"])
def test_a_forced_call_obeys_its_schema_even_from_a_random_model(chat, choice):
    answer = chat(tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, n=8, max_tokens=200)
    for each in answer.choices:
        (call,) = each.message.tool_calls
        assert (each.finish_reason, each.message.content) == ("tool_calls", None)
        schema = WEATHER if choice == NAMED or call.function.name == "weather" else {"const": {}}
        jsonschema.validate(json.loads(call.function.arguments), schema)


def test_a_call_and_its_result_go_back_through_the_template(chat, twin):
    asked = chat(tools=TOOLS, tool_choice=NAMED, max_tokens=200).choices[0].message
    (call,) = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    answer = chat(messages=[*HELLO, asked, result], tools=TOOLS)
    function = {"name": "weather", "arguments": json.loads(call.function.arguments)}
    plain = [*HELLO, {"role": "assistant", "content": "", "tool_calls": [{"function": function}]}]
    options = {"max_new_tokens": 12, "seed": 1, "template_args": {"tools": TOOLS}}
    named = result | {"name": "weather"}
    assert answer.choices[0].message.content == twin.generate([*plain, named], **options).text


def test_with_tool_choice_none_the_model_sees_no_tools(chat):
    assert chat(tools=TOOLS, tool_choice="none").choices == chat().choices


def test_quoted_markers_stay_text(chat, twin):
    def prompt_tokens(text):
        call = {"name": "f", "arguments": json.dumps({"a": text})}
        messages = [
            {"role": "user", "content": text},
            {
                "role": "assistant",
                "tool_calls": [{"id": "1", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        return chat(messages=messages, tools=tools, max_tokens=0).usage.prompt_tokens

    as_text = len(twin.tokenize("<|im_end|>", literal=True))
    assert prompt_tokens("<|im_end|>") == prompt_tokens("~" * as_text)


@pytest.mark.real_model
def test_calls_of_the_models_own_accord(connect, tiny_artifact, tools_template, twin):
    script = f"Let me see.\n{OSLO}\n{written('time')}\n"
    asked = {"messages": HELLO, "tools": TOOLS, "logit_bias": {twin.tokenize("L")[-1]: 100}}
    pattern = script.replace("{", r"\{").replace("}", r"\}").replace(".", r"\.")
    flags = ["--threads", 1, "--chat-template", tools_template, "--regex", pattern]
    with serving(tiny_artifact, *flags) as server, connect(server) as client:
        whole = client.chat.completions.create(model="any", **asked)
        with client.chat.completions.stream(model="any", **asked) as stream:
            streamed = stream.get_final_completion()
        again = [*HELLO, streamed.choices[0].message]
        plain = client.chat.completions.create(model="any", messages=again)
    for (choice,) in (whole.choices, streamed.choices):
        calls = [(it.function.name, it.function.arguments) for it in choice.message.tool_calls]
        assert calls == [("weather", '{"city": "Oslo"}'), ("time", "{}")]
        assert (choice.message.content, choice.finish_reason) == ("Let me see.", "tool_calls")
        assert len({call.id for call in choice.message.tool_calls}) == 2
    assert plain.choices[0].message.content == script  # no tools were offered


def test_a_schema_that_cannot_be_enforced_is_refused(chat):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"$ref": "#/nothing"}}}]
    with pytest.raises(openai.BadRequestError, match="tools cannot be used"):
        chat(tools=tools, tool_choice="required")
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="response_format cannot be used"):
        chat(tools=TOOLS, response_format=answer)
