"""What can be done with a prompt besides answering it: counting, scoring, continuing, caching."""

import pickle

import numpy as np
import pytest
from transformers import AutoTokenizer

import nibblelm
from nibblelm.runtime.model import responder_of
from tests.tiny import CHATML

IDS = np.random.default_rng(0).integers(3, 384, size=300).tolist()
TRIMMING = CHATML.replace("message['content']", "(message['content'] | trim)")


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, context=400)


@pytest.mark.parametrize("words", [500, 5_000, 50_000])  # the last two are refused at a glance
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_prompt_past_the_context_is_counted(model, tiny_checkpoint, words, as_chat):
    text, reference = "the cat " * words, AutoTokenizer.from_pretrained(tiny_checkpoint)
    prompt = [{"role": "user", "content": text}] if as_chat else text
    if as_chat:
        text = reference.apply_chat_template(prompt, tokenize=False, add_generation_prompt=True)
    assert model.prompt_ids(prompt) == (expected := reference.encode(text))
    with pytest.raises(nibblelm.PromptTooLongError) as caught:
        model.generate(prompt)
    if as_chat:
        prompt.pop()["content"] = "shorter"
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.prompt_tokens, error.context) == (len(expected), 400)


def test_a_request_for_no_tokens_warms_the_cache(model):
    done = model.generate(IDS, max_new_tokens=0)
    assert (done.text, done.token_ids, done.finish_reason) == ("", [], "length")
    assert model.generate([*IDS, 5], max_new_tokens=1).cached_tokens == len(IDS)


@pytest.mark.parametrize("new", [0, 20])
@pytest.mark.parametrize("length", [1, 2, 256, 257, 300])
def test_a_prompts_logprobs_are_those_of_its_logits(model, length, new):
    ids, options = IDS[:length], {"logprobs": 2, "max_new_tokens": new, "seed": 1}
    plain, rows = model.generate(ids, **options), model.logits(ids)[:-1].astype(float)
    rows -= np.log(np.exp(rows).sum(axis=1, keepdims=True))
    done = model.generate(ids, prompt_logprobs=True, **options)
    assert done.logprobs == plain.logprobs and plain.prompt_logprobs is None
    assert [it.token_id for it in done.prompt_logprobs] == ids[1:]
    for found, row in zip(done.prompt_logprobs, rows, strict=True):
        assert found.logprob == pytest.approx(row[found.token_id], abs=1e-4)
        assert found.top[0][0] == row.argmax()


@pytest.mark.parametrize("template", [CHATML, TRIMMING])
@pytest.mark.parametrize("text", ["the cat", "the cat ", "a\n\nb\n", "Hi"])
def test_a_message_is_continued_as_in_transformers(tiny_artifact, tiny_checkpoint, template, text):
    model = nibblelm.load(tiny_artifact, threads=1, chat_template=template)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
    rendered = AutoTokenizer.from_pretrained(tiny_checkpoint).apply_chat_template(
        chat, chat_template=template, continue_final_message=True, tokenize=False
    )
    options = {"seed": 1, "max_new_tokens": 8}
    done, raw = (
        model.generate(chat, continue_final_message=True, **options),
        model.generate(rendered, **options),
    )
    assert (done.text, done.prompt_tokens) == (raw.text, raw.prompt_tokens)


def test_a_continued_message_cannot_end_its_turn(model):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "a<|im_end|>"}]
    ids = responder_of(model).prompts.encode(chat, continues_message=True)
    assert ids.count(*model.tokenize("<|im_end|>")) == 1


def test_a_schema_holds_the_new_text_and_so_cannot_finish_json(model):
    def continued(text):
        chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]
        return model.generate(chat, continue_final_message=True, json_schema={"const": [1]}).text

    assert continued("[Answer]") == "[1]"
    with pytest.raises(nibblelm.OptionError, match="cannot finish JSON"):
        continued('Sure: {"a":')


def test_raw_text_has_no_message_to_continue(model):
    with pytest.raises(nibblelm.OptionError, match="needs messages"):
        model.generate("Hi", continue_final_message=True)
