"""A field is honoured or refused by name, and no request can cause a 500."""

import json
import random

import openai
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from benchmarks.server import CHAT, RESPONSES, TEXT
from nibblelm.server.errors import ApiError
from nibblelm.server.limits import check_replies
from nibblelm.text.constraints.grammar import MAX_GRAMMAR_CHARACTERS

HELLO = [{"role": "user", "content": "Hello"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("audio", {"voice": "alloy"}),
        ("functions", [{"name": "f g"}]),
        ("modalities", ["audio"]),
        ("reasoning_effort", "<|im_end|>"),
        ("reasoning", {"max_tokens": 5}),
        ("echo", True),
        ("web_search_options", {}),
        ("mirostat", 2),
        ("min_tokens", 4),
        ("grammar", 'root ::= "a"'),
        ("stop_token_ids", [70]),
        ("add_generation_prompt", False),
        ("stop_sequences", 5),
        ("repeat_penalty", 0),
        ("guided_json", "{"),
        ("guided_json", {"type": "colour"}),
        ("guided_regex", "("),
        ("guided_choice", ["a", "a"]),
        ("structured_outputs", {"grammar": "start: /a/"}),
        ("structured_outputs", {"regex": "a", "choice": ["a"]}),
        ("choices", list(map(str, range(257)))),
        ("tempreature", 1),
        ("temperature", -1),
        ("temperature", "hot"),
        ("frequency_penalty", 3),
        ("n", 0),
        ("n", 129),
        ("max_tokens", -3),
        ("stop", [1]),
        ("top_logprobs", 2),
        ("logit_bias", {"384": 1}),
        ("logit_bias", {"the": 1}),
        ("messages", []),
        ("messages", [{"role": "user<|im_end|>", "content": "Hi"}]),
        ("messages", [{"role": "user"}]),
        ("messages", [{"role": "user", "content": [IMAGE]}]),
        ("messages", [{"role": "user", "content": "Hi", "images": ["AAAA"]}]),
        ("response_format", with_schema({"type": "colour"})),
        ("response_format", with_schema({"const": "x" * 100_000})),
        ("tools", [{"type": "custom", "custom": {"name": "f"}}]),
        ("tools", [{"type": "function", "function": {"name": "f", "params": {"properties": {}}}}]),
        ("messages", [*HELLO, {"role": "tool", "content": [IMAGE]}]),
        ("tool_choice", "required"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_field_is_refused_by_name(chat, field, value):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat(stream=True, extra_body={field: value})
    assert refusal.value.type == "invalid_request_error"
    assert refusal.value.param.startswith(field)
    assert field in refusal.value.body["message"]


@pytest.mark.parametrize(
    "fields",
    [{"logprobs": 21}, {"best_of": 2}, {"suffix": "."}, {"prompt": [384]}, {"prompt": []}],
)
def test_text_completions_refuse_too(client, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(**{"model": "any", "prompt": "Hi"} | fields)
    assert [refusal.value.param] == list(fields)


@pytest.mark.parametrize(
    ("fields", "param", "limit"),
    [
        ({"n": 128, "logprobs": 20, "max_tokens": 94}, "logprobs", "250,000"),
        ({"prompt": ["a"] * 8, "n": 2, "logprobs": 20, "max_tokens": 10**9}, "logprobs", "250,000"),
        ({"n": 128, "logit_bias": dict.fromkeys(range(782), 1)}, "logit_bias", "100,000"),
        ({"prompt": [[1] * 999] * 12, "echo": True, "logprobs": 20}, "logprobs", "250,000"),
        ({"prompt": ["a"] * 65, "guided_choice": list("abcd")}, "guided_choice", "256"),
        ({"guided_json": json.dumps([[]] * 150_001)}, "guided_json", "300,000"),
        ({"metadata": [[]] * 150_001}, None, "300,000"),
    ],
    ids=["logprobs", "prompts", "biases", "echoes", "labels", "schema", "values"],
)
def test_a_request_past_a_bound_is_refused_with_the_bound(tiny_server, fields, param, limit):
    status, answer = tiny_server.call(TEXT, {"prompt": "Hi"} | fields)
    error = json.loads(answer)["error"]
    assert (status, error["param"], error["code"]) == (400, param, "request_too_large")
    assert limit in error["message"]


def test_a_reply_with_no_limit_counts_as_the_whole_context(chat):
    with pytest.raises(openai.BadRequestError, match="6 choices of up to 2,048 tokens"):
        chat(n=6, logprobs=True, top_logprobs=20, max_tokens=None)


def test_new_tokens_are_bounded_over_all_choices():
    check_replies(128, 8192, None, 0, 0)
    with pytest.raises(ApiError, match="1,048,576"):
        check_replies(128, 8193, None, 0, 0)


def test_json_within_strings_counts_only_where_it_is_parsed(chat):
    text = json.dumps({"a": ["\\", *[[]] * 150_001]})
    assert chat(extra_body={"metadata": {"slash": "\\", "note": text}}).choices
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": text}}
    with pytest.raises(openai.BadRequestError, match="300,000 keys and values"):
        chat(messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}])


def test_whole_numbers_may_have_a_point(tiny_server):
    def answer(number):
        fields = dict.fromkeys(["n", "max_tokens", "seed", "top_k", "logprobs"], number)
        status, body = tiny_server.call(TEXT, fields | {"prompt": [[number]]})
        return status, json.loads(body).get("choices")

    assert answer(8.0) == answer(8)
    assert (answer(8)[0], answer(8.5)[0]) == (200, 400)


def test_a_constrained_text_completion_runs_to_its_end(tiny_server):
    value = "~^" * 30
    body = {"prompt": "Hi", "response_format": with_schema({"const": value})}
    (choice,) = json.loads(tiny_server.call(TEXT, body)[1])["choices"]
    assert (json.loads(choice["text"]), choice["finish_reason"]) == (value, "stop")


def test_nulls_labels_and_neutral_values_are_taken(chat):
    nulls = dict.fromkeys(CompletionCreateParamsStreaming.__annotations__)
    extra = nulls | {"messages": HELLO, "seed": 1, "max_tokens": 12, "user": "ada", "store": False}
    assert chat(extra_body=extra).choices == chat().choices


def test_a_long_prompt_gets_both_counts_before_any_stream(chat, twin):
    tokens = len(twin.prompt_ids([{"role": "user", "content": ""}])) + 3000
    with pytest.raises(openai.BadRequestError, match=f"{tokens:,} tokens.* 2,048") as refusal:
        chat("~" * 3000, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    assert (refusal.value.body["prompt_tokens"], refusal.value.body["context"]) == (tokens, 2048)
    with pytest.raises(openai.BadRequestError) as refusal:
        chat("~" * 300_000)
    assert refusal.value.body["prompt_tokens"] is None  # it was refused without being tokenized


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "a", "guided_choice": ["a"]},
        {"guided_json": {"type": "string"}, "format": "json"},
        {"json_schema": {"type": "string"}, "response_format": with_schema({"type": "null"})},
    ],
    ids=str,
)
def test_no_constraint_gives_way_to_another(chat, fields):
    with pytest.raises(openai.BadRequestError, match="Give {} or {}, not both".format(*fields)):
        chat(extra_body=fields)


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b'{"a": 1e999}', b'{"a":' * 100_000],
    ids=lambda body: repr(body[:16]),
)
def test_a_body_that_is_no_json_object(tiny_server, body):
    status, answer = tiny_server.call(CHAT, body)
    assert status == 400
    assert "JSON object" in json.loads(answer)["error"]["message"]


@pytest.mark.parametrize(("links", "depth"), [(2500, 0), (200, 40)])
def test_a_long_chain_of_references_does_not_end_the_server(tiny_server, links, depth):
    def link(to, depth):
        return {"items": link(to, depth - 1)} if depth else {"$ref": f"#/$defs/{to}"}

    chain = {str(at): link(at + 1, depth) for at in range(links)} | {str(links): {}}
    schema = link(0, 0) | {"$defs": chain}
    assert len(json.dumps(schema)) < MAX_GRAMMAR_CHARACTERS
    body = {"messages": HELLO, "max_tokens": 2, "response_format": with_schema(schema)}
    assert tiny_server.call(CHAT, body)[0] in (200, 400)


def test_unknown_routes_have_the_error_shape(tiny_server):
    for path, body, expected in [("/v1/embeddings", {}, 404), (CHAT, None, 405), ("/x", None, 404)]:
        status, answer = tiny_server.call(path, body)
        assert (status, path in json.loads(answer)["error"]["message"]) == (expected, True)


@pytest.mark.real_model
def test_no_value_in_any_place_is_a_server_error(tiny_server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    shared = {"max_tokens": 1, "seed": 1, "top_k": 1, "stop": ["a"], "logit_bias": {"1": 1}}
    shared |= {"temperature": 1, "response_format": with_schema({"type": "integer"})}
    chat = {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": {}}}],
        "tool_choice": "required",
        "chat_template_kwargs": {"opening": ""},
    }
    dialects = {
        "messages": [*HELLO, {"role": "assistant", "function_call": call["function"]}],
        "options": {"num_predict": 1, "logit_bias": [[1, False]]},
        "structured_outputs": {"choice": ["a", "b"]},
        "reasoning": {"effort": "low"},
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
    }
    items = [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": ""}]
    responses = {"input": [*HELLO, *items], "text": {"format": {"type": "text"}}, "max_tokens": 1}
    text = shared | {"prompt": [[1], "a"], "echo": True, "logprobs": 1}
    deep = json.loads("[" * 600 + "]" * 600)
    odd = [None, True, -1, 2**70, 10**400, 1e300, "", "\0é", [], [[]], [None], {}, {"": {}}, deep]
    draw = random.Random(0)

    def spoilt(value):
        if not isinstance(value, dict | list) or not value or draw.random() < 0.15:
            return draw.choice(odd)
        copy = value.copy()
        key = draw.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
        copy[key] = spoilt(copy[key])
        return copy

    statuses = set()
    for path, body in [
        (CHAT, shared | chat),
        (TEXT, text),
        (CHAT, dialects),
        (RESPONSES, responses),
    ]:
        for _ in range(80):
            statuses.add(tiny_server.call(path, json.dumps(spoilt(body)).encode())[0])
    assert statuses == {200, 400}
