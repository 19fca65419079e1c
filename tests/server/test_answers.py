"""Each field, through the official client, against the Python API."""

import json

import numpy as np
import openai
import pydantic
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"max_new_tokens": 12, "seed": 1}


def text_of(answer):
    return answer.choices[0].message.content


def test_models(client, twin):
    (card,) = client.models.list()
    assert card.id == twin.manifest.model
    assert client.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError, match="has only the model"):
        client.models.retrieve("another")


def test_an_answer_is_the_python_apis(chat, twin):
    chat()
    answer, expected = chat(), twin.generate(HELLO, **SAMPLED)
    ChatCompletion.model_validate(answer.to_dict())
    assert text_of(answer) == expected.text
    assert answer.choices[0].finish_reason == expected.finish_reason
    assert answer.usage.to_dict() == {
        "prompt_tokens": expected.prompt_tokens,
        "completion_tokens": len(expected.token_ids),
        "total_tokens": expected.prompt_tokens + len(expected.token_ids),
        "prompt_tokens_details": {"cached_tokens": (expected.prompt_tokens - 1) // 32 * 32},
    }


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"max_completion_tokens": 3}, {"max_new_tokens": 3}),
        ({"max_tokens": 0}, {"max_new_tokens": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"temperature": 2}, None),
        ({"top_p": 0.1}, None),
        ({"top_k": 2}, None),
        ({"min_p": 0.8}, None),
        ({"repetition_penalty": 0.2}, None),
        ({"presence_penalty": -2}, None),
        ({"frequency_penalty": -2}, None),
        ({"logit_bias": {"70": 100}}, None),
        ({"chat_template_kwargs": {"opening": "So"}}, {"template_args": {"opening": "So"}}),
    ],
    ids=str,
)
def test_a_field_is_honoured(chat, twin, fields, options):
    expected = twin.generate(HELLO, **SAMPLED | {"max_new_tokens": 40} | (options or fields))
    assert text_of(chat(max_tokens=40, extra_body=fields)) == expected.text
    assert text_of(chat(max_tokens=40)) != expected.text


def test_stop_strings_and_stop_tokens(chat):
    text = text_of(chat())
    (choice,) = chat(stop=["never", text[5:8]]).choices
    assert (choice.message.content, choice.finish_reason) == (text.split(text[5:8])[0], "stop")
    assert chat(logit_bias={"2": 100}).choices[0].finish_reason == "stop"
    assert (
        chat(logit_bias={"2": 100}, extra_body={"ignore_eos": True}).usage.completion_tokens == 12
    )


def test_without_a_limit_a_reply_runs_to_the_end_of_the_context(chat, twin):
    answer = chat("~" * (twin.context - 300), max_tokens=None, extra_body={"ignore_eos": True})
    assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (twin.context, "length")


def test_n_choices_differ_and_count_their_prompt_once(chat):
    answer, alone = chat(n=3), [chat(seed=seed) for seed in (1, 2, 3)]
    assert [(it.index, it.message.content) for it in answer.choices] == [
        *enumerate(map(text_of, alone))
    ]
    assert answer.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert answer.usage.completion_tokens == sum(it.usage.completion_tokens for it in alone)
    assert len({it.message.content for it in chat(n=3, seed=None, temperature=2).choices}) == 3


def test_a_stream_adds_up_to_the_whole(chat):
    fields = {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 60}
    chat()  # so that both find the prompt cached
    whole = chat(**fields)
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage) == ([], whole.usage)
    for chunk in chunks:
        assert ChatCompletionChunk.model_validate(chunk.to_dict()).id == last.id
    for choice in whole.choices:
        own = [it for chunk in chunks for it in chunk.choices if it.index == choice.index]
        assert own[0].delta.role == "assistant"
        assert "".join(it.delta.content or "" for it in own) == choice.message.content
        assert [it.finish_reason for it in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        assert [
            x for it in own if it.logprobs for x in it.logprobs.content
        ] == choice.logprobs.content
    assert all(chunk.choices and not chunk.usage for chunk in chat(stream=True))


def test_logprobs_are_those_of_the_logits(chat, twin):
    prompt, written = twin.prompt_ids(HELLO), twin.generate(HELLO, **SAMPLED).token_ids
    logits = twin.logits(prompt + written[:-1], start=len(prompt) - 1).astype(np.float64)
    rows = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    (choice,) = chat(logprobs=True, top_logprobs=3).choices
    for entry, token, row in zip(choice.logprobs.content, written, rows, strict=True):
        assert entry.logprob == pytest.approx(row[token], abs=1e-4)
        assert [it.logprob for it in entry.top_logprobs] == pytest.approx(-np.sort(-row)[:3], 1e-4)
    data = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes or ())
    assert data.decode(errors="replace") == choice.message.content


def test_content_parts_and_the_developer_role(chat, twin):
    parts = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]
    answer = chat(messages=[{"role": "developer", "content": parts}, {**HELLO[0], "name": "Ada"}])
    plain = [{"role": "system", "content": "Be\nbrief"}, {**HELLO[0], "name": "Ada"}]
    assert text_of(answer) == twin.generate(plain, **SAMPLED).text


def test_reasoning_comes_apart(chat, twin):
    thinking = {"opening": "<think>"}
    expected = twin.generate(HELLO, **SAMPLED, template_args=thinking).reasoning
    extra = {"chat_template_kwargs": thinking}
    assert chat(extra_body=extra).choices[0].message.reasoning_content == expected
    deltas = [chunk.choices[0].delta.to_dict() for chunk in chat(stream=True, extra_body=extra)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == expected


def test_response_formats(client, chat):
    class Verdict(pydantic.BaseModel):
        sound: bool

    parsed = client.chat.completions.parse(
        model="any", messages=HELLO, response_format=Verdict, n=8
    )
    assert all(isinstance(choice.message.parsed, Verdict) for choice in parsed.choices)
    assert text_of(chat(response_format={"type": "json_object"})).startswith("{")
    assert text_of(chat(response_format={"type": "text"})) == text_of(chat())


def test_text_completions_take_each_kind_of_prompt(client, twin):
    texts = ["Once upon", "The capital"]
    ids = [twin.tokenize(text) for text in texts]
    expected = [
        twin.generate(text, max_new_tokens=16, seed=s).text for text in texts for s in (5, 6)
    ]
    for prompt, count in [(texts[0], 2), (ids[0], 2), (texts, 4), (ids, 4)]:
        answer = client.completions.create(model="any", prompt=prompt, seed=5, n=2)
        Completion.model_validate(answer.to_dict())
        assert [choice.text for choice in answer.choices] == expected[:count]
        assert answer.usage.prompt_tokens == sum(map(len, ids[: count // 2]))


def test_text_completions_stream_with_logprobs(client):
    words = {"type": "json_schema", "json_schema": {"schema": {"const": "the forest and cat"}}}
    fields = {"model": "any", "prompt": "Hi", "logprobs": 2, "max_tokens": 40, "seed": 0}
    fields["extra_body"] = {"response_format": words}
    (whole,) = client.completions.create(**fields).choices
    chunks = [chunk.choices[0] for chunk in client.completions.create(stream=True, **fields)]
    assert json.loads(whole.text) == "the forest and cat"
    assert ("".join(it.text for it in chunks), chunks[-1].finish_reason) == (whole.text, "stop")
    for name, values in whole.logprobs:
        assert [x for it in chunks if it.logprobs for x in getattr(it.logprobs, name)] == values
    scores = whole.logprobs
    for token, offset, top in zip(
        scores.tokens, scores.text_offset, scores.top_logprobs, strict=True
    ):
        assert whole.text.startswith(token if offset else token.lstrip(), offset)
        assert token in top and len(top) in (2, 3)


def test_echo_scores_the_prompt_as_the_logits_do(client, twin):
    prompt = "Caf\xe9 <|im_end|>the forest"
    ids = twin.tokenize(prompt)
    logits = twin.logits(ids).astype(np.float64)
    rows = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    fields = {"model": "any", "prompt": prompt, "logprobs": 1, "max_tokens": 4, "seed": 1}
    (plain,) = client.completions.create(**fields).choices
    (whole,) = client.completions.create(echo=True, **fields).choices
    scores = whole.logprobs
    assert whole.text == prompt + plain.text
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    expected = [*rows[range(len(ids) - 1), ids[1:]], *plain.logprobs.token_logprobs]
    assert scores.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)
    assert scores.text_offset[len(ids)] == len(prompt)
    for token, offset in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False):
        assert ":" in token or prompt.startswith(token, offset)  # "bytes:" and "token_id:" are not

    chunks = [it.choices[0] for it in client.completions.create(echo=True, stream=True, **fields)]
    assert "".join(it.text for it in chunks) == whole.text
    for name in scores.model_fields_set:
        assert [x for it in chunks for x in getattr(it.logprobs, name)] == getattr(scores, name)


@pytest.mark.parametrize(
    ("fields", "new"), [({"max_tokens": 0}, 0), ({"max_tokens": 1, "logit_bias": {"2": 100}}, 1)]
)
def test_an_echo_has_an_entry_for_each_token_even_one_that_stops(client, twin, fields, new):
    texts = ["Once upon", "a"]
    ids = list(map(twin.tokenize, texts))
    answer = client.completions.create(
        model="any", prompt=ids, echo=True, logprobs=0, n=2, **fields
    )
    assert [it.text for it in answer.choices] == [text for text in texts for _ in "12"]
    lengths = [len(it.logprobs.token_logprobs) for it in answer.choices]
    assert lengths == [len(prompt) + new for prompt in ids for _ in "12"]


def test_a_final_message_is_continued(chat, twin):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = twin.generate(twin.prompt_ids(HELLO, {"opening": "Well,"}), **SAMPLED)
    answer = chat(messages=messages, extra_body={"continue_final_message": True})
    assert (text_of(answer), answer.usage.prompt_tokens) == (expected.text, expected.prompt_tokens)


def test_choices_come_with_their_probabilities(client, chat, twin):
    labels = {"choices": ["the cat", "forest"]}
    expected = twin.generate(HELLO, **labels)
    (whole,) = chat(extra_body=labels).choices
    *_, last = chat(stream=True, extra_body=labels)
    assert whole.message.content == expected.text
    assert whole.choices == last.choices[0].choices == expected.choices
    fields = {"model": "any", "prompt": "Hi", "extra_body": labels}
    *_, last = client.completions.create(stream=True, **fields)
    (whole,) = client.completions.create(**fields).choices
    assert whole.choices == last.choices[0].choices == twin.generate("Hi", **labels).choices
