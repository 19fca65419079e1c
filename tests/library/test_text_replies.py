"""The library reads any tokens as Python's `Reply` does, piece for piece."""

import random
import sys
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from types import SimpleNamespace

import pytest

from nibblelm.artifact.manifest import TextConfig
from nibblelm.export.library.text import compile_text
from nibblelm.export.library.tokenizer import compile_tokenizer
from nibblelm.runtime.responder import Responder
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.tools.caller import ToolCaller
from tests.library.text_driver import ask
from tests.text.test_text import byte_level, metaspace

pytestmark = pytest.mark.real_model  # for its build

SPECIAL = ["</think>", "<tool_call>", "<|end|>", "<|shown|>", "<|open|>", "<|close|>", "<|end|>a"]
OWN_TAGS = ("<|open|>\u00e9\n", "<|close|>")
WORDS = ["a", " a", "b", " ", "\n", "\u2003", "\x1f", "\u00e9", "\U0001f600", "<", "</", "think>"]
WORDS += ["<think>", "<s>", *SPECIAL, *OWN_TAGS]
ODD_BYTES = b"\x80\x8f\x90\x9f\xa0\xbf\xc0\xc2\xe0\xe2\xed\xf0\xf4\xf5\xff\x00a"
BARE = TextConfig("huggingface", None, ())


@cache
def vocabulary(make):
    tokenizer = make()
    tokenizer.add_special_tokens(SPECIAL)
    data = tokenizer.to_str().encode()
    return data, compile_tokenizer(BARE, data)


def ask_bare(requests):
    data, compiled = vocabulary(byte_level)
    return ask(compiled, compile_text(BARE, open_tokenizer("huggingface", data))[0], requests)


def read_in_python(config, tokenizer, is_chat, with_own_stops, prompt, tokens, stops):
    def submit(request):
        request.tokens += tokens
        request.finished = True

    prompts = SimpleNamespace(encode=lambda *_: list(prompt))
    reply = Responder(
        SimpleNamespace(text=config, vocab_size=1000),
        1000,
        tokenizer,
        prompts,
        engine=SimpleNamespace(
            takes_snapshots=False, saves_states=False, seconds=Counter(), submit=submit
        ),
        tools=ToolCaller(prompts, tokenizer, config),
    ).make_reply(
        [{"role": "user"}] if is_chat else prompt, {"stop": stops, "ignore_eos": not with_own_stops}
    )
    reply.start()
    parts = [it for part in reply.read() for it in (part.text.encode(), part.is_reasoning)]
    done = reply.completion
    return [len(done.token_ids), done.finish_reason == "stop", done.reasoning is not None, *parts]


@pytest.mark.parametrize("make", [byte_level, metaspace])
@pytest.mark.parametrize("tags", [None, OWN_TAGS], ids=["think", "own tags"])
def test_random_tokens_read_as_in_python(make, tags):
    data, compiled = vocabulary(make)
    controls = open_tokenizer("huggingface", data).control_ids
    shown = tuple(
        controls[it] for it in ("<|shown|>", *(("<|open|>", "<|close|>") if tags else ()))
    )
    config = replace(BARE, shown_ids=shown, reasoning_tags=tags, stop_strings=("bb", "a<s>"))
    tokenizer, rng = open_tokenizer("huggingface", data, shown), random.Random(0)
    of_byte = {tokenizer.token_bytes(token): token for token in range(300)}
    opening, closing = tags or ("<think>", "</think>")

    def spell(word):
        """As one token where there is one, or else byte by byte."""
        if rng.random() < 0.15:
            return [of_byte[bytes([it])] for it in rng.choices(ODD_BYTES, k=rng.randint(1, 3))]
        if rng.random() < 0.6:
            return tokenizer.encode(word) + [999] * (rng.random() < 0.1)  # and a spare id
        return [of_byte[bytes([it])] for it in word.encode()]

    def case():
        prompt = rng.choice([["<s>"], ["a"], ["a", opening], [opening, "\n"], [opening, " \n \n"]])
        words = rng.choice([[], [opening], ["\n", opening]]) + rng.choices(
            WORDS, k=rng.randrange(4)
        )
        words += [closing] * rng.randrange(2) + rng.choices(WORDS, k=rng.randrange(8))
        starts = rng.choices(range(len(words) + 1), k=rng.randrange(4))
        stops = ["".join([*words, "a"][at : at + rng.randint(1, 3)]) for at in starts]
        stops = [stop[rng.randrange(2) :] + "b" * rng.randrange(2) or stop for stop in stops]
        prompt, tokens = ([it for word in each for it in spell(word)] for each in (prompt, words))
        return rng.random() < 0.5, rng.random() < 0.5, prompt, tokens, stops

    cases = [case() for _ in range(800)]
    text = compile_text(config, tokenizer)[0]
    answers = ask(compiled, text, [("reply", *it) for it in cases])
    for it, answer in zip(cases, answers, strict=True):
        assert answer == read_in_python(config, tokenizer, *it), it
    outcomes = Counter((stopped, reasoned) for _, stopped, reasoned, *_ in answers)
    assert len(outcomes) == 4 and min(outcomes.values()) > 20
    spellings = ask(compiled, text, [("bytes", token) for token in range(300)])
    assert spellings == [[tokenizer.token_bytes(token)] for token in range(300)]


def test_utf8_is_as_strict_as_pythons():
    rng = random.Random(0)
    samples = [bytes(rng.choices(ODD_BYTES, k=rng.randrange(5))) for _ in range(3000)]
    edges = (0x7F, 0x80, 0x7FF, 0x800, 0xD7FF, 0xD800, 0xDFFF, 0xE000, 0xFFFF, 0x10000, 0x10FFFF)
    samples += [chr(it).encode(errors="surrogatepass") for it in edges] + [b"\xf4\x90\x80\x80"]
    expected = [[it.decode(errors="ignore").encode() == it] for it in samples]
    assert ask_bare([("is_utf8", it) for it in samples]) == expected


def test_spaces_are_pythons():
    spaces = [code for code in range(sys.maxunicode) if chr(code).isspace()]
    texts = [f"{chr(it)} a {chr(it)}" for code in spaces for it in (code - 1, code, code + 1)]
    assert ask_bare([("strip", it) for it in texts]) == [[it.strip().encode()] for it in texts]


def test_dates_are_strftimes():
    pattern = "100%% %a %A %b %B %d %e %H %I %j %m %M %p %S %y %Y %-d %-H %-I %-m."
    moments = random.Random(0).sample(range(2**31), 300)
    expected = [[datetime.fromtimestamp(it, UTC).strftime(pattern).encode()] for it in moments]
    assert ask_bare([("date", it, pattern) for it in moments]) == expected
