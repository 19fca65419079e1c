"""A GGUF file's tokenizer against the one that it was made from, and its settings for text."""

import random

import pytest
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from nibblelm.checkpoints.gguf.text import read_text
from nibblelm.checkpoints.gguf.tokenizer import PRE_TOKENIZERS
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.library.tokenizer import compile_tokenizer
from nibblelm.text.tokenizer import Detokenizer, open_tokenizer
from tests.gguf_files import convert, sentencepiece_keys
from tests.tiny import CHATML, WORDS, make_llama2c_checkpoint

GGML = "tokenizer.ggml."
NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
PIECES = [*WORDS.split(), " ", " ", " ", "\n", "\t", "🦙", "語", "2024"]
TEXTS = ["".join(random.Random(seed).choices(PIECES, k=12)) for seed in range(200)]


@pytest.fixture
def bpe(tiny_checkpoint):
    return convert(tiny_checkpoint).keys


@pytest.fixture(scope="module")
def pieces_file(made_once):
    return made_once("gguf-pieces", make_llama2c_checkpoint) / "tokenizer.model"


@pytest.fixture
def pieces(pieces_file):
    return sentencepiece_keys(pieces_file)


def read(keys, notes=None, **own):
    keys = {"general.architecture": "llama"} | keys | {GGML + key: it for key, it in own.items()}
    keys = {key: value for key, value in keys.items() if value is not None}
    text, content = read_text(keys, "tiny.gguf", 1000, ([] if notes is None else notes).append)
    return text, open_tokenizer(text.tokenizer, content, text.shown_ids)


def append(keys, kind, *tokens):
    first = len(keys[GGML + "tokens"])
    keys[GGML + "tokens"] += tokens
    keys[GGML + "token_type"] += [kind] * len(tokens)
    if GGML + "scores" in keys:
        keys[GGML + "scores"] += [-1000.0] * len(tokens)
    return list(range(first, first + len(tokens)))


def decode(tokenizer, ids):
    return "".join(map(Detokenizer(tokenizer, starts_text=True).push, ids))


def test_byte_level_ids(bpe, tiny_checkpoint):
    (text, ours), theirs = read(bpe), Tokenizer.from_file(str(tiny_checkpoint / "tokenizer.json"))
    for sample in TEXTS:
        assert ours.encode(f"{sample}<|im_end|>") == theirs.encode(f"{sample}<|im_end|>").ids
        assert decode(ours, ours.encode(sample)) == sample
    assert (text.bos_id, text.stop_ids, text.chat_template) == (None, (2, 0), CHATML)
    assert text.special_tokens == {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def test_sentencepiece_ids(pieces, pieces_file):
    (text, ours), theirs = read(pieces), SentencePieceProcessor(str(pieces_file))
    for sample in TEXTS:
        assert ours.encode(sample) == theirs.encode(sample)
        assert decode(ours, ours.encode(sample)) == sample
    assert (text.bos_id, text.stop_ids) == (1, (2,))


def test_scores_that_were_lost_follow_the_ids(pieces, pieces_file):
    notes, theirs = [], SentencePieceProcessor(str(pieces_file))
    _, ours = read(pieces, notes, scores=[-1000.0] * len(pieces[GGML + "scores"]))
    assert list(map(ours.encode, TEXTS)) == theirs.encode(TEXTS)
    assert "one score" in notes[0]


def test_gemma_4_merges_marked_text(pieces):
    tokens = pieces[GGML + "tokens"]
    append(pieces, NORMAL, "\n", "\n\n")
    text, ours = read(
        pieces, model="gemma4", merges=["\n \n", "▁ a"], bos_token_id=1, add_bos_token=False
    )
    assert [tokens[it] for it in ours.encode("a a\n\n~")] == ["a", "▁a", "\n\n", "<0x7E>"]
    assert text.bos_id == 1


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, ["▁a", "</s>", "▁a"]),
        ({GGML + "metaspace.prepend_scheme": "first"}, ["▁a", "</s>", "a"]),
        ({GGML + "add_space_prefix": False}, ["a", "</s>", "a"]),
        ({"general.architecture": "gemma3"}, ["a", "</s>", "a"]),
    ],
)
def test_the_space_in_front(pieces, keys, expected):
    _, ours = read(pieces | keys)
    assert [pieces[GGML + "tokens"][it] for it in ours.encode("a</s>a")] == expected


def test_phi_3s_markers_take_the_whitespace_after_them(pieces):
    append(pieces, CONTROL, "<|user|>")
    for name, strips in (("Phi-3.5 Mini", True), ("Phi 4 Mini", False)):
        _, ours = read(pieces | {"general.name": name})
        assert (ours.encode("<|user|>\n a") == ours.encode("<|user|>a")) == strips


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| getUser| 12345| e|\u0301"),
        ("smollm", "I|'|M| getUser| |1|2|3|4|5| e|\u0301"),
        ("llama-bpe", "I|'M| getUser| |123|45| e|\u0301"),
        ("qwen2", "I|'M| getUser| |1|2|3|4|5| e|\u0301"),
        ("qwen35", "I|'M| getUser| |1|2|3|4|5| e\u0301"),
        ("tekken", "I|'M| get|User| |1|2|3|4|5| e\u0301"),
        ("gpt-4o", "I'M| get|User| |123|45| e\u0301"),
    ],
)
def test_where_each_pre_tokenizer_cuts(bpe, name, words):
    text, (config, ours) = words.replace("|", ""), read(bpe, pre=name)
    cuts = ours.parsed.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in cuts) == words
    assert config.bos_id == (1 if name in ("llama-bpe", "tekken") else None)


@pytest.mark.slow
@pytest.mark.parametrize("name", {it: name for name, it in PRE_TOKENIZERS.items()}.values())
def test_the_c_library_takes_each_pre_tokenizer(bpe, name):
    keys = {"general.architecture": "llama", **bpe, GGML + "pre": name}
    assert compile_tokenizer(*read_text(keys, "tiny.gguf", 1000, print))


def test_normalizing_is_as_the_file_says(bpe):
    for nfc in (False, True):
        _, ours = read(bpe, **{"normalizer.nfc": nfc})
        assert (ours.encode("cafe\u0301") == ours.encode("caf\xe9")) == nfc


def test_stop_tokens_and_controls(bpe):
    html, opener, end = append(bpe, NORMAL, "</s>", "<start_of_turn>", "<end_of_turn>")
    [think] = append(bpe, USER_DEFINED, "<think>")
    own, call, unused = append(bpe, CONTROL, "<|over|>", "[TOOL_CALLS]", "<unused7>")
    [padding] = append(bpe, UNUSED, "[PAD999]")
    text, ours = read(bpe, eot_token_id=own, suppress_tokens=[5, 5000])
    assert set(text.stop_ids) == {0, 2, own, end}
    assert ours.encode("<start_of_turn><think><end_of_turn>") == [opener, think, end]
    assert think in ours.encode_parts(["<think>"]) and end not in ours.encode_parts(
        ["<end_of_turn>"]
    )
    assert decode(ours, [html, think, call, unused, padding]) == "</s><think>[TOOL_CALLS]"
    assert text.suppressed_ids == (5,)


def test_sampling_and_templates(bpe):
    stated = {"temp": 0.5, "top_k": 40, "penalty_repeat": 1.1, "mirostat": 2}
    keys = {f"general.sampling.{key}": value for key, value in stated.items()}
    keys |= {
        "tokenizer.chat_template.tool_use": "T",
        "tokenizer.chat_templates": ["tool_use", "rag"],
    }
    text, _ = read(bpe | keys, notes := [], add_bos_token=True, add_eos_token=True)
    assert text.sampling == {"temperature": 0.5, "top_k": 40, "repetition_penalty": 1.1}
    assert (text.tool_template, text.bos_id) == ("T", 1)
    assert all(word in " ".join(notes) for word in ("sampling.mirostat", "not rag", "an EOS"))


def test_a_tokenizer_that_is_given(tiny_checkpoint, pieces_file, tmp_path):
    model, path, given = (
        convert(tiny_checkpoint),
        tmp_path / "a.gguf",
        tiny_checkpoint / "tokenizer.json",
    )
    unused = open_checkpoint(ModelSource(model.write(path), tokenizer_path=pieces_file))
    assert unused.text.stop_ids == (2, 0) and "is not used" in unused.notes[0]
    model.keys[GGML + "pre"] = "unheard of"
    checkpoint = open_checkpoint(ModelSource(model.write(path), tokenizer_path=given))
    assert checkpoint.tokenizer_file == given.read_bytes() and given in checkpoint.files
