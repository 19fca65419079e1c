"""Tokenizers, chat templates and prompts, against the libraries that define them."""

import random
import re

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from nibblelm import NibbleError
from nibblelm.artifact.manifest import TextConfig
from nibblelm.errors import PromptTooLongError
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import Detokenizer, _any_of, open_tokenizer
from tests.tiny import make_llama2c_checkpoint

CONTROLS = ["<s>", "</s>"]
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
    {% if not message.content %}{% continue %}{% endif %}
{{ message.role | tojson }}: {% generation %}{{ message.content | trim }}{% endgeneration %}
{{ eos_token }}
{%- endfor %}
{% if add_generation_prompt %}bot:{% endif %}"""


def byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROLS)
    tokenizer.add_tokens(["<think>", "a b\u4e2d"])
    return tokenizer


def metaspace():
    """Llama 2's tokenizer.json in small."""
    pieces = [*CONTROLS, "\u2581", "a", "\u2581a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer.add_special_tokens(["<s>", tokenizers.AddedToken("</s>", rstrip=True)])
    return tokenizer


def ours(reference):
    if isinstance(reference, tokenizers.Tokenizer):
        return open_tokenizer("huggingface", reference.to_str().encode())
    return open_tokenizer("sentencepiece", reference.serialized_model_proto())


def encoder(reference, template=TEMPLATE):
    tokenizer = ours(reference)
    specials = {"bos_token": "<s>", "eos_token": "</s>"}
    config = TextConfig("huggingface", tokenizer.control_ids["<s>"], (), template, specials)
    return PromptEncoder(tokenizer, config, vocab_size=1000, context=500)


def streamed(tokenizer, ids, starts_text=True):
    detokenizer = Detokenizer(tokenizer, starts_text)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    path = make_llama2c_checkpoint(tmp_path_factory.mktemp("llama2c")).with_name("tokenizer.model")
    return sentencepiece.SentencePieceProcessor(str(path))


@pytest.fixture(params=["byte_level", "metaspace", "sentencepiece"])
def reference(request, pieces):
    return {"byte_level": byte_level, "metaspace": metaspace}.get(request.param, lambda: pieces)()


def test_random_byte_level_ids_stream_to_the_one_shot_decoding():
    reference, rng = byte_level(), random.Random(0)
    tokenizer = ours(reference)
    for _ in range(1000):
        ids = rng.choices(range(reference.get_vocab_size() + 5), k=12)
        assert streamed(tokenizer, ids) == reference.decode(ids)


def test_random_sentencepiece_ids_stream_to_the_one_shot_decoding(pieces):
    tokenizer, rng, start = ours(pieces), random.Random(0), pieces.encode("a")
    for _ in range(1000):
        ids = start + rng.choices(range(3, pieces.get_piece_size()), k=12)
        # SentencePiece marks each byte of a broken character, and Unicode each broken character.
        texts = [streamed(tokenizer, ids), pieces.decode(ids)]
        assert texts[0].replace("\ufffd", "") == texts[1].replace("\ufffd", "")
        assert ("\ufffd" in texts[0]) == ("\ufffd" in texts[1])


def test_characters_and_spaces_survive_streaming(reference):
    tokenizer, rng = ours(reference), random.Random(0)
    for _ in range(100):
        text = " ".join(rng.choices(["a", "the", "\u00e9t\u00e9", "\u4e2d", "\U0001f600"], k=6))
        assert streamed(tokenizer, tokenizer.encode(text)) == text


def test_a_continuation_keeps_its_leading_space(reference):
    tokenizer = ours(reference)
    rest = tokenizer.encode("a a")[len(tokenizer.encode("a")) :]
    assert streamed(tokenizer, rest, starts_text=False) == " a"


def test_control_tokens_and_spare_rows_decode_to_nothing(reference):
    tokenizer = ours(reference)
    assert streamed(tokenizer, [*tokenizer.control_ids.values(), 99_999]) == ""


def test_every_kind_of_text_prompt_gets_one_bos(reference):
    bos, chat = ours(reference).control_ids["<s>"], [{"role": "user", "content": "a"}]
    results = [encoder(reference).encode(prompt) for prompt in ("", "a", "<s>a", chat)]
    results.append(encoder(reference, "{{ messages[0].content }}").encode(chat))
    assert [(ids[0], ids.count(bos)) for ids in results] == [(bos, 1)] * 5


def test_only_raw_prompts_spell_control_tokens(reference):
    tokenizer, prompts = ours(reference), encoder(reference)
    eos = tokenizer.control_ids["</s>"]
    assert prompts.encode("a</s>a").count(eos) == 1
    ids = prompts.encode([{"role": "</s>", "content": "1</s>2<s>"}])
    assert (ids.count(eos), ids.count(ids[0])) == (1, 1)
    assert "1</s>2<s>" in streamed(tokenizer, ids)


@pytest.mark.parametrize("contents", [("<", "/s>"), ("a</s \n", ">"), ("<", "/", "s>")])
def test_a_control_token_spelt_across_messages_stays_text(reference, contents):
    prompts = encoder(reference, "{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    ids = prompts.encode([{"role": "user", "content": content} for content in contents])
    assert ours(reference).control_ids["</s>"] not in ids
    assert streamed(ours(reference), ids).endswith("</s>")


def test_template_arguments_and_tool_calls_reach_the_template_as_text():
    template = "{{ tools[0].name }} {{ messages[0].tool_calls | tojson }} {{ messages[0].content }}"
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "<s>"}]}
    ids = encoder(byte_level(), template).encode([call], {"tools": [{"name": "</s>"}]})
    assert streamed(ours(byte_level()), ids) == '</s> [{"name": "<s>"}] '


@pytest.mark.parametrize(
    ("prompt", "arguments", "cause"),
    [
        ("a", {"tools": []}, "need messages"),
        ([{"role": "user", "content": "a"}], {"messages": []}, "the prompt itself"),
        ([{"role": "user", "content": "a"}], {"tools": ["\udcff"]}, "UTF-8"),
        ([{"role": "user", "content": "a"}], {"tools": ["a" * 100_000]}, "characters"),
    ],
)
def test_bad_template_arguments_are_refused(prompt, arguments, cause):
    with pytest.raises(NibbleError, match=cause):
        encoder(byte_level()).encode(prompt, arguments)


@pytest.mark.parametrize("length", [600, 100_000])
def test_a_prompt_that_does_not_fit_has_its_own_error(length):
    with pytest.raises(PromptTooLongError):
        encoder(byte_level()).encode([{"role": "user", "content": "a" * length}])


@pytest.mark.parametrize("make", [byte_level, metaspace])
def test_messages_are_encoded_as_transformers_does(make):
    contents = [" a <b> \u00e9 ", "", "<think>a\n\na"]
    messages = [{"role": "<us\u00e9r>", "content": content} for content in contents]
    expected = PreTrainedTokenizerFast(
        tokenizer_object=make(), bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert encoder(make()).encode(messages) == expected


def test_parts_are_encoded_as_the_whole_text_is(reference):
    tokenizer, text = ours(reference), "<s>a a</s> a<s> a"
    assert tokenizer.encode_parts(tokenizer.split(text)) == tokenizer.encode(text)


def test_saved_truncation_and_padding_are_ignored():
    reference = byte_level()
    reference.enable_truncation(4)
    reference.enable_padding(length=20)
    assert len(ours(reference).encode("abcdefgh")) == 8


@pytest.mark.parametrize("kind", ["huggingface", "sentencepiece"])
def test_a_damaged_tokenizer_is_named(kind):
    with pytest.raises(NibbleError, match="tokenizer cannot be read"):
        open_tokenizer(kind, b"{not one")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ([], "empty"),
        (None, "A prompt is"),
        (b"a", "A prompt is"),
        ([1000], "not a token id"),
        ([-1], "not a token id"),
        ([1.5], "not a token id"),
        ("a\udcff", "UTF-8"),
        ("a" * 600, "601 tokens.*500"),
        ("a" * 100_000, "100,000 characters"),
        ([{"role": "user"}], "Message 0 has no 'content'"),
        ([{"role": "user", "content": 3}], "must be a string"),
        ([{"role": "tool", "content": "a"}], "no tools here"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_refused_with_its_cause(prompt, cause):
    with pytest.raises(NibbleError, match=cause):
        encoder(byte_level()).encode(prompt)


@pytest.mark.parametrize(
    ("template", "cause"),
    [(None, "no chat template"), ("{% if", "not valid Jinja"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_bad_template_is_refused_with_its_cause(template, cause):
    with pytest.raises(NibbleError, match=cause):
        encoder(byte_level(), template).encode([{"role": "user", "content": "a"}])


@pytest.mark.parametrize("seed", range(30))
def test_a_tree_of_spellings_matches_as_a_list_with_the_longest_first(seed):
    rng, letters = random.Random(seed), "ab<|]^-\\\n"[: 2 + seed % 8]
    spellings = {"".join(rng.choices(letters, k=rng.randint(1, 5))) for _ in range(1 + seed)}
    listed = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    text = "".join(rng.choices([*letters, *sorted(spellings)], k=300))
    assert _any_of(spellings).split(text) == re.split(f"({listed})", text)
