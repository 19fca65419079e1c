"""/v1/responses, against the same chat and the openai package's types and stream reader."""

import json
import re

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from benchmarks.server import RESPONSES
from nibblelm.runtime.completion import Completion, Part, Timings
from nibblelm.server.driver import Update
from nibblelm.server.responses import Output
from nibblelm.text.tools.calls import ToolCall

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
CITY = {
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
FUNCTION = {"name": "weather", "parameters": CITY, "strict": True}
FORCED = {
    "tools": [{"type": "function", **FUNCTION}],
    "tool_choice": {"type": "function", "name": "weather"},
    "max_output_tokens": 200,
}
THINKING = {"chat_template_kwargs": {"opening": "<think>"}}
ORDER = (
    "created in_progress ("
    "output_item.added ("
    r"content_part.added ((\w+_text).delta )*\w+_text.done content_part.done |"
    "function_call_arguments.delta function_call_arguments.done "
    ")output_item.done )+(completed|incomplete)"
)


@pytest.fixture
def respond(client):
    def respond(input="Hello", extra=None, **fields):
        fields = {"max_output_tokens": 12, "extra_body": {"seed": 1} | (extra or {})} | fields
        return client.responses.create(model="any", input=input, **fields)

    return respond


def without_ids(response):
    return re.sub(r"_[0-9a-f]{24}", "", json.dumps(response["output"], sort_keys=True))


def test_a_text_is_that_of_the_chat(respond, chat):
    answer, same = respond(metadata={"a": "b"}, temperature=0.5), chat(temperature=0.5)
    Response.model_validate(answer.to_dict())
    assert answer.output_text == same.choices[0].message.content
    assert (answer.usage.input_tokens, answer.usage.output_tokens) == (same.usage.prompt_tokens, 12)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (answer.metadata, answer.temperature) == ({"a": "b"}, 0.5)


def test_items_become_the_messages_of_the_chat(respond, chat):
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Rain?"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "Hm"}],
        },
        *({"type": "function_call", "call_id": it, **call} for it in "12"),
        *({"type": "function_call_output", "call_id": it, "output": it} for it in "12"),
    ]
    calls = [{"id": it, "type": "function", "function": call} for it in "12"]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": "Hm", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": it, "content": it} for it in "12"),
    ]
    answer, same = respond(items, instructions="Be brief."), chat(messages=messages)
    assert answer.output_text == same.choices[0].message.content
    assert answer.usage.input_tokens == same.usage.prompt_tokens


def test_a_function_call_can_be_sent_back(respond):
    answer = respond(**FORCED)
    (call,) = answer.output
    assert (answer.status, call.name, call.arguments) == (
        "completed",
        "weather",
        '{"city": "Oslo"}',
    )
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    turns = [{"role": "user", "content": "Hello"}, call, result]
    assert respond(turns, tools=FORCED["tools"]).usage.input_tokens > answer.usage.total_tokens


def test_a_schema_through_the_stream_reader(client):
    class Verdict(pydantic.BaseModel):
        sound: bool

    with client.responses.stream(model="any", input="Hello", text_format=Verdict) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Verdict)


def test_a_thought_is_an_item_of_its_own(respond, chat):
    answer = respond(extra=THINKING)
    (thought,) = answer.output
    assert thought.content[0].text == chat(extra_body=THINKING).choices[0].message.reasoning_content
    assert answer.usage.output_tokens_details.reasoning_tokens == 12


def test_logprobs_are_those_of_the_chat(respond, chat):
    (part,) = respond(include=["message.output_text.logprobs"], top_logprobs=2).output[0].content
    expected = chat(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert [it.to_dict() for it in part.logprobs] == [it.to_dict() for it in expected]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"top_logprobs": 1}, ["message"]),
        ({"max_output_tokens": 0}, ["message"]),
        ({"choices": ["a", "b"]}, ["message"]),
        (FORCED, ["function_call"]),
        (THINKING, ["reasoning"]),
    ],
    ids=["text", "nothing", "choices", "call", "thought"],
)
def test_events_come_in_order_and_add_up_to_the_whole(tiny_server, fields, kinds):
    body = {"input": "Hello", "seed": 1, "max_output_tokens": 30} | fields
    whole = json.loads(tiny_server.call(RESPONSES, body)[1])
    stream = tiny_server.call(RESPONSES, body | {"stream": True})[1].decode()
    named = re.findall(r"event: (.*)\ndata: (.*)\n\n", stream)
    events = [json.loads(data) for _, data in named]
    for number, ((name, _), event) in enumerate(zip(named, events, strict=True)):
        assert (EVENT.validate_python(event).type, event["sequence_number"]) == (name, number)
    assert re.fullmatch(ORDER, " ".join(name.removeprefix("response.") for name, _ in named))
    final = events[-1]["response"]
    assert without_ids(final) == without_ids(whole)
    assert [item["type"] for item in final["output"]] == kinds
    for item in final["output"]:
        text = "".join(it.get("delta", "") for it in events if it.get("item_id") == item["id"])
        assert text == (item.get("arguments") or item["content"][0]["text"])


def test_each_item_is_done_before_the_next_begins():
    parts = [
        Part("H", True),
        Part("m", True),
        Part("So", False),
        ToolCall("f", {}),
        Part(".", False),
    ]
    done = Completion("So.", "Hm", [], "tool_calls", 1, 0, Timings(0, 0))
    output = Output(token_bytes=bytes)
    events = output.add(Update(0, parts[:3], None, None)) + output.add(
        Update(0, parts[3:], None, done)
    )
    assert re.fullmatch(ORDER, f"created in_progress {' '.join(it for it, _ in events)} completed")
    assert [it["output_index"] for name, it in events if name == "output_item.done"] == [0, 1, 2, 3]
    texts = [item.get("name") or item["content"][0]["text"] for item in output.items]
    assert texts == ["Hm", "So", "f", "."]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("prompt", {"id": "pmpt_1"}),
        ("n", 2),
        ("tools", [{"type": "web_search"}]),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]),
        ("input", [{"type": "reasoning", "summary": []}]),
        ("input", "~" * 3000),
        ("text", {"format": {"type": "json_schema", "schema": {"type": "colour"}}}),
        ("max_output_tokens", -9),
    ],
    ids=lambda value: str(value)[:30],
)
def test_state_and_the_like_are_refused_by_name(respond, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        respond(extra={field: value}, stream=True)
    assert refusal.value.param.startswith(field)


def test_a_large_field_is_not_held_to_be_repeated(respond):
    assert respond(metadata={"note": "a" * 70_000}).metadata is None


def test_the_salt_keeps_prefixes_apart(respond):
    cached = [
        respond("~" * 70, prompt_cache_key=key).usage.input_tokens_details.cached_tokens
        for key in ("one", "one", "two")
    ]
    assert cached[0] == cached[2] == 0 < cached[1]
