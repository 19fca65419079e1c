"""What other servers' clients send gives the answer of the same request in the plain spelling."""

import json

import pytest

import nibblelm
from benchmarks.server import CHAT
from nibblelm.server.messages import with_speakers_in_text
from nibblelm.server.options import thinking_arguments
from nibblelm.server.parsing import parse
from nibblelm.server.planner import Planner
from nibblelm.server.schemas import ChatRequest, TextRequest
from nibblelm.server.settings import Settings
from tests.tools.templates import TEMPLATES

HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {"enum": ["Oslo", "Rome"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
FUNCTION = {"name": "f", "parameters": {"properties": {}, "additionalProperties": False}}
TOOL, OTHER = ({"type": "function", "function": FUNCTION | {"name": name}} for name in "fg")
FORCED = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 90}
CALL = {"name": "f", "arguments": '{"a": 1}'}
CALLED = [
    HELLO,
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
]
BEGUN = {"role": "assistant", "content": "Well,"}


def answered(result):
    return {"messages": [*CALLED[:2], CALLED[2] | {"content": result}]}


@pytest.fixture
def outcome(tiny_server):
    def outcome(fields):
        limit = {} if fields.keys() & {"n_predict", "options"} else {"max_tokens": 12}
        status, body = tiny_server.call(CHAT, {"messages": [HELLO], "seed": 1} | limit | fields)
        assert status == 200, body
        answer = json.loads(body)
        (choice,) = answer["choices"]
        calls = [call["function"] for call in choice["message"].pop("tool_calls", ())]
        return choice, calls, answer["usage"]["prompt_tokens"]

    return outcome


@pytest.mark.parametrize(
    ("spelt", "plain"),
    [
        ({"stream": "false", "temperature": "2", "n": "1"}, {"temperature": 2}),
        ({"n_predict": 3, "repeat_penalty": 0.2}, {"max_tokens": 3, "repetition_penalty": 0.2}),
        ({"n_predict": -1, "max_tokens": 3}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_ctx": 9, "top_k": 2}}, {"max_tokens": 3, "top_k": 2}),
        ({"top_k": -1, "temperature": 5}, {"top_k": 0, "temperature": 5}),
        ({"do_sample": False, "temperature": 2}, {"temperature": 0}),
        ({"max_tokens": -1, "regex": "a{40}"}, {"max_tokens": None, "regex": "a{40}"}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {"70": 100, "71": -100}}),
        ({"logprobs": 2}, {"logprobs": True, "top_logprobs": 2}),
        ({"guided_json": json.dumps(SCHEMA)}, FORMAT),
        ({"structured_outputs": {"json": SCHEMA, "regex": None}}, FORMAT),
        ({"format": SCHEMA}, FORMAT),
        ({"json_schema": SCHEMA, "response_format": {"type": "json_object"}}, FORMAT),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, FORMAT),
        ({"extra_body": {"guided_choice": ["a", "b"]}}, {"choices": ["a", "b"]}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choices": ["a", "b"]}),
        (FORCED | {"tools": [{"type": "function", **FUNCTION}], "tool_choice": "any"}, FORCED),
        (FORCED | {"tools": [TOOL | {"cache_control": {"type": "ephemeral"}}]}, FORCED),
        (FORCED | {"tool_choice": "f"}, FORCED | {"tool_choice": TOOL}),
        (
            FORCED
            | {
                "tools": [OTHER, TOOL],
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "required", "tools": [TOOL]},
                },
            },
            FORCED,
        ),
        (
            {
                "messages": [
                    HELLO,
                    {"role": "assistant", "function_call": CALL | {"arguments": {"a": 1}}},
                    {"role": "function", "content": "Rain"},
                ]
            },
            {"messages": CALLED},
        ),
        (FORCED | {"tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}]}, FORCED),
        (FORCED | {"tools": [{"function": {"name": "f"}, **FUNCTION}]}, FORCED),
        (
            FORCED
            | {"tools": [FUNCTION | {"parameters": FUNCTION["parameters"] | {"enum": None}}]},
            FORCED,
        ),
        (
            {"messages": [HELLO, {"role": "assistant", "toolCalls": CALLED[1]["tool_calls"]}]},
            {"messages": CALLED[:2]},
        ),
        (answered({"sky": "grå"}), answered('{"sky": "grå"}')),
        (answered(["a", 7]), answered('["a", 7]')),
        (answered([{"type": "file", "size": 7}]), answered('[{"type": "file", "size": 7}]')),
        (
            FORCED | {"tools": [{"function": {"name": "f", "outputSchema": {"properties": {}}}}]},
            FORCED | {"tools": [{"name": "f"}]},
        ),
        (answered(["a", {"type": "json", "json": [7]}]), answered("a\n[7]")),
        (
            {"messages": [HELLO, BEGUN | {"prefix": True}], "add_generation_prompt": False},
            {"messages": [HELLO, BEGUN], "continue_final_message": True},
        ),
    ],
    ids=lambda fields: "+".join(fields),
)
def test_a_spelling_means_what_the_plain_one_does(outcome, spelt, plain):
    assert outcome(spelt) == outcome(plain) != outcome({})


@pytest.mark.parametrize(
    "fields",
    [
        {"store": True, "verbosity": "low", "reasoning_effort": "high", "stop": [""], "tools": []},
        {"chat_id": "1", "features": {"web_search": False}, "files": [], "keep_alive": "5m"},
        {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "repeat_last_n": 64, "grammar": ""},
        {"echo": "false", "mirostat": "0", "raw": False, "penalize_nl": False, "top_n_sigma": 0},
        {"response_format": {"type": "text", "schema": SCHEMA}, "main_gpu": 1},
        {"min_tokens": 0, "best_of": 1, "stop_token_ids": [2], "add_special_tokens": False},
        {"stream_options": {"continuous_usage_stats": True}, "add_generation_prompt": True},
        {"messages": [HELLO | {"tool_calls": None, "tool_call_id": None, "id": 7, "images": []}]},
        {
            "messages": [
                HELLO | {"content": [{"type": "text", "text": "Hello", "cache_control": {}}]}
            ]
        },
        {"messages": [HELLO | {"content": ["Hello"], "type": "text", "name": ""}]},
    ],
    ids=lambda fields: "+".join(fields),
)
def test_what_cannot_change_the_answer_is_ignored(outcome, fields):
    assert outcome(fields) == outcome({})


def test_a_seed_of_minus_one_is_none(outcome):
    assert outcome({"seed": -1, "temperature": 5}) != outcome({"seed": -1, "temperature": 5})


def test_functions_are_answered_in_their_own_form(chat):
    fields = {"functions": [FUNCTION], "function_call": {"name": "f"}, "max_tokens": 90}
    (choice,) = chat(**fields).choices
    call = {"name": "f", "arguments": "{}"}
    assert (choice.message.function_call.to_dict(), choice.finish_reason) == (call, "function_call")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(stream=True, **fields)]
    assert {"function_call": call} in deltas


@pytest.mark.parametrize(
    ("fields", "arguments"),
    [
        ({}, {}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
        ({"think": False}, {"enable_thinking": False}),
        ({"thinking": {"type": "enabled"}}, {"enable_thinking": True}),
        ({"thinking": {"type": "disabled", "budget_tokens": 0}}, {"enable_thinking": False}),
        ({"reasoning": {"summary": "auto"}}, {}),
        ({"reasoning": {"effort": "low"}}, {"enable_thinking": True, "reasoning_effort": "low"}),
    ],
    ids=str,
)
def test_reasoning_reaches_the_template(fields, arguments):
    request, _ = parse(json.dumps({"messages": [HELLO], **fields}).encode(), ChatRequest)
    assert thinking_arguments(request) == arguments


@pytest.mark.parametrize("thought", ["Hmm", [{"type": "text", "text": "Hmm"}]], ids=str)
def test_a_thinking_part_is_the_messages_reasoning(thought):
    message = BEGUN | {"content": [{"type": "thinking", "thinking": thought}, "Well,"]}
    (read,) = parse(json.dumps({"messages": [message]}).encode(), ChatRequest)[0].messages
    assert (read.reasoning_content, read.content) == ("Hmm", ["Well,"])


def test_raw_text_ignores_what_only_a_template_would_read():
    fields = {"prompt": "Hi", "think": False, "chat_template_kwargs": {"a": 1}, "raw": True}
    assert parse(json.dumps(fields).encode(), TextRequest)[0] == TextRequest(prompt="Hi")


@pytest.mark.parametrize("template", ["alternating", "mistral list"])
def test_roles_are_put_in_an_order_that_the_template_takes(tiny_artifact, template):
    model = nibblelm.load(tiny_artifact, threads=1, chat_template=TEMPLATES[template])
    planner = Planner(model, Settings(system="Be brief"))
    body = json.dumps({"messages": [HELLO, HELLO, BEGUN], "max_tokens": 8, "seed": 1}).encode()
    (reply,) = planner.plan(body, ChatRequest).replies
    list(reply.follow())
    plain = [HELLO | {"content": "Be brief\n\nHello\n\nHello"}, BEGUN]
    done = model.generate(plain, max_new_tokens=8, seed=1)
    assert reply.completion.token_ids == done.token_ids
    assert reply.completion.prompt_tokens == done.prompt_tokens


def test_names_that_tell_speakers_apart_go_into_the_text():
    chat = [HELLO | {"name": "Ada"}, BEGUN | {"name": "Bot"}, HELLO | {"name": "Eve"}]
    texts = [message["content"] for message in with_speakers_in_text(chat)]
    assert texts == ["Ada: Hello", "Well,", "Eve: Hello"]
    assert with_speakers_in_text(chat[:2]) == chat[:2]
