"""Llama 3's tokenizer against tiktoken, and the chat formats against Meta's token sequences."""

from codecs import BOM_UTF8

import pytest
import tiktoken
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from nibblelm.checkpoints.text_files import read_meta_text
from nibblelm.errors import NibbleError
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer
from tests.meta_files import RANKS, VOCAB_SIZE, write_ranks
from tests.tiny import WORDS, make_llama2c_checkpoint

PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
BOS, END, START_HEADER, END_HEADER, EOM, EOT = (RANKS + at for at in (0, 1, 6, 7, 8, 9))
AWKWARD = [
    *" \n\t\r\0\x1c\x85\xa0\u3000\u0301ab1",
    "'S",
    "'ll",
    "日本",
    "🙂",
    "xyzzy",
    "<|eot_id|>",
]
CHARACTERS = "".join(map(chr, [*range(0x250), *range(0x900, 0x980), *range(0x2000, 0x2190)]))
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello </s><|eot_id|> there "},
    {"role": "assistant", "content": " Once upon a time\n"},
    {"role": "user", "content": "\nwhy?"},
]


@pytest.fixture(scope="module")
def llama3(tmp_path_factory):
    path = tmp_path_factory.mktemp("llama3") / "tokenizer.model"
    ranks = write_ranks(path)
    reference = tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    text, content = read_meta_text(path, VOCAB_SIZE)
    return reference, text, open_tokenizer(text.tokenizer, content)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from(AWKWARD) | st.sampled_from(WORDS.split()) | st.text(CHARACTERS)).map(
        "".join
    )
)
@example(f"xyzzy aaaaaaaaaaa bababababa{' ' * 9}12345678\n\n\n{WORDS}")
def test_ids_are_tiktokens(llama3, text):
    reference, _, tokenizer = llama3
    ids = tokenizer.encode_parts([text])
    assert ids == reference.encode_ordinary(text)
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_llama_3_format(llama3):
    reference, text, tokenizer = llama3
    encode = reference.encode_ordinary

    def header(role):
        return [START_HEADER, *encode(role), END_HEADER, *encode("\n\n")]

    expected = [BOS]
    for message in CHAT:
        expected += [*header(message["role"]), *encode(message["content"].strip()), EOT]
    encoder = PromptEncoder(tokenizer, text, VOCAB_SIZE, 999)
    assert encoder.encode(CHAT) == expected + header("assistant")
    assert encoder.encode("Hi<|eot_id|>") == [BOS, *encode("Hi"), EOT]
    assert text.stop_ids == (END, EOM, EOT)


def test_llama_2_format(tmp_path):
    path = make_llama2c_checkpoint(tmp_path).with_name("tokenizer.model")
    encode = SentencePieceProcessor(str(path)).encode
    text, content = read_meta_text(path, 384)
    encoder = PromptEncoder(open_tokenizer(text.tokenizer, content), text, 384, 999)
    first = "<<SYS>>\nBe brief.\n<</SYS>>\n\nHello </s><|eot_id|> there"
    last = [1, *encode("[INST] why? [/INST]")]
    assert encoder.encode(CHAT) == [
        1,
        *encode(f"[INST] {first} [/INST] Once upon a time "),
        2,
        *last,
    ]
    assert encoder.encode(CHAT[-1:]) == last
    assert text.stop_ids == (2,)
    for wrong in (CHAT[:1], CHAT[2:]):
        with pytest.raises(NibbleError, match="Llama 2"):
            encoder.encode(wrong)


def test_untidy_and_damaged_ranks(tmp_path):
    path = tmp_path / "tokenizer.model"
    write_ranks(path)
    clean, lines = read_meta_text(path, VOCAB_SIZE), path.read_bytes().splitlines()
    path.write_bytes(BOM_UTF8 + b"\r\n\r\n".join(lines))
    assert read_meta_text(path, VOCAB_SIZE) == clean
    for damaged, message in [
        ([*lines[:9], b"QQ"], "Line 10"),
        (lines[:300] + lines[301:], "lacks some"),
        (lines[:300], "556 tokens"),
    ]:
        path.write_bytes(b"\n".join(damaged))
        with pytest.raises(NibbleError, match=message):
            read_meta_text(path, VOCAB_SIZE)
