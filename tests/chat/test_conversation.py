import random
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

import nibblelm
from ci.exports import SMOL, exported
from nibblelm.artifact.reader import Artifact
from nibblelm.chat.conversation import Conversation
from nibblelm.chat.transcript import Transcript, Turn
from nibblelm.errors import PromptTooLongError
from nibblelm.runtime.model import responder_of
from nibblelm.text.tokenizer import open_tokenizer
from tests.runtime.fakes import FakeProgram
from tests.tiny import CHATML, WORDS

SAMPLED = {"max_new_tokens": 8, "temperature": 1.5, "seed": 3, "ignore_eos": True}
SHORTENS_OLD_TURNS = CHATML.replace(
    "message['content']", "(message['content'] if loop.last else message['content'][:3])"
)


def messages(system, turns, text):
    said = [("system", system)] if system else []
    for turn in turns:
        said += [("user", turn.user), ("assistant", turn.assistant)]
    return [{"role": role, "content": content} for role, content in [*said, ("user", text)]]


def interrupt(part):
    raise KeyboardInterrupt


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1, context=256)


@pytest.fixture
def answering(tiny_artifact):
    """Makes a model that gives every message the same reply, made of the given pieces."""
    artifact = Artifact.open(tiny_artifact)
    manifest = artifact.manifest
    tokenizer = open_tokenizer(manifest.text.tokenizer, artifact.read("tokenizer"))
    opening, rows = tokenizer.encode("<|im_start|>assistant\n"), np.eye(manifest.vocab_size)

    def make(*pieces):
        script = [token for text in (*pieces, "<|im_end|>") for token in tokenizer.encode(text)]

        def logits(tokens):
            return 100 * rows[script[tokens[::-1].index(opening[0]) + 1 - len(opening)]]

        return nibblelm.Model(manifest, FakeProgram(logits=logits), tokenizer, 1, 256)

    return make


@pytest.mark.parametrize("template", [CHATML, SHORTENS_OLD_TURNS], ids=["plain", "rewriting"])
def test_each_turn_equals_a_cold_run_of_its_transcript(tiny_artifact, template):
    warm, cold = (
        nibblelm.load(tiny_artifact, threads=1, context=256, chat_template=template)
        for _ in range(2)
    )
    chat, rng = Conversation(warm, "Once upon a time", **SAMPLED), random.Random(0)
    for _ in range(40):
        text = " ".join(rng.choices(WORDS.split(), k=rng.randint(1, 8)))
        if (chance := rng.random()) < 0.15:
            chat.undo()
        elif chance < 0.3:
            with suppress(KeyboardInterrupt):
                chat.answer(text, interrupt)
        else:
            done = chat.answer(text)
            seen = chat.transcript.turns[chat.dropped_turns : -1]
            cold.clear_cache()
            expected = cold.generate(messages("Once upon a time", seen, text), **SAMPLED)
            assert replace(done, cached_tokens=0) == expected
    assert chat.dropped_turns


def test_a_turn_reads_only_the_new_message_and_its_template(answering):
    model = answering("the little girl")
    chat, spans = Conversation(model), []
    first = chat.answer("Hello")
    with responder_of(model).engine.watch(spans.extend):
        second = chat.answer("why")
    new = model.tokenize("<|im_end|>\n<|im_start|>user\nwhy<|im_end|>\n<|im_start|>assistant\n")
    assert spans[0].start == first.prompt_tokens + len(first.token_ids)
    assert second.prompt_tokens - second.cached_tokens == len(new)


def test_a_reply_in_unusual_tokens_is_read_again_from_the_first_that_differs(answering):
    model = answering("the little", *" girl")
    chat = Conversation(model)
    first = chat.answer("Hello")
    pairs = zip(first.token_ids, model.tokenize(first.text), strict=False)
    same = [sampled == usual for sampled, usual in pairs].index(False)
    assert chat.answer("why").cached_tokens == first.prompt_tokens + same


def test_an_interrupted_reply_is_kept_as_far_as_it_came(answering):
    chat = Conversation(answering("a", " girl"))
    with pytest.raises(KeyboardInterrupt):
        chat.answer("Hello", interrupt)
    assert chat.transcript.turns == (Turn("Hello", "a"),)


def test_reasoning_is_kept_but_not_shown_to_the_model_again(answering):
    model = answering("<think>why</think>cat")
    chat = Conversation(model)
    chat.answer("Hello")
    assert chat.transcript.turns == (Turn("Hello", "cat", "why"),)
    expected = model.prompt_ids(messages(None, [Turn("Hello", "cat")], "a"))
    assert chat.answer("a").prompt_tokens == len(expected)


def test_a_full_context_drops_several_turns_at_once_and_undo_brings_them_back(answering):
    chat, drops = Conversation(answering("cat"), "Once upon a time"), []
    while not drops:
        assert chat.answer("Hello", on_drop=drops.append).finish_reason == "stop"
    assert 1 < drops[0] == chat.dropped_turns < len(chat.transcript.turns) - 1
    chat.answer("Hello", on_drop=drops.append)
    assert len(drops) == 1
    chat.undo()
    chat.undo()
    assert chat.dropped_turns == 0


def test_a_message_that_cannot_fit_changes_nothing(model):
    chat = Conversation(model, **SAMPLED)
    chat.answer("Hello")
    before = chat.transcript
    with pytest.raises(PromptTooLongError):
        chat.answer("cat " * 300)
    assert (chat.transcript, chat.dropped_turns) == (before, 0)


def test_a_restored_chat_longer_than_the_context_goes_on(model):
    chat = Conversation(model, **SAMPLED)
    chat.restore(Transcript("Once", (Turn("Hello", "cat"),) * 1000))
    assert len(chat.answer("why").token_ids) == 8
    assert 900 < chat.dropped_turns < 1000


def test_the_defaults_are_the_models_own_to_the_end_of_the_context(model):
    model.manifest.text.sampling["temperature"] = 0
    done = Conversation(model, ignore_eos=True).answer("Hello")
    prompt = messages(None, [], "Hello")
    assert done.prompt_tokens + len(done.token_ids) == 256
    greedy = model.generate(prompt, temperature=0, max_new_tokens=None, ignore_eos=True)
    assert done.token_ids == greedy.token_ids
    assert Conversation(model, **SAMPLED).answer("Hello").token_ids != done.token_ids[:8]


@pytest.mark.real_model
def test_smollm2_recalls_a_word_as_the_float_model_does():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    # Even in float, a model this small answers some other wordings with an apology.
    told, asked = "Remember the word berryjuice.", "What was the word?"
    # Uncalibrated int4 gets the word wrong, and calibrating takes minutes.
    model = nibblelm.load(exported("int8"))
    chat = Conversation(model, temperature=0, max_new_tokens=24)
    first, second = chat.answer(told), chat.answer(asked)
    assert "berryjuice" in second.text.lower()
    # The last token of a reply that is cut short has not been run.
    assert second.cached_tokens >= first.prompt_tokens + len(first.token_ids) - 1
    chat.reset()
    assert "berryjuice" not in chat.answer(asked).text.lower()

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    prompt = messages(None, [Turn(told, first.text)], asked)
    inputs = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == model.prompt_ids(prompt)
    reference = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    ids = reference.generate(**inputs, do_sample=False, max_new_tokens=24)
    assert "berryjuice" in tokenizer.decode(ids[0, second.prompt_tokens :]).lower()
