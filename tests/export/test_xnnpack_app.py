"""What a stock app is given beside an `xnnpack` program, and what its runner makes of it."""

import io
import json
import random
import unicodedata
from types import SimpleNamespace

import pytest
from pytorch_tokenizers import CppHFTokenizer
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer

import nibblelm
from ci.exports import SMOL, exported
from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.sentencepiece_json import as_tokenizer_json
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.probes import QUESTION, TEXTS
from nibblelm.export.xnnpack import app_tokenizer
from nibblelm.export.xnnpack.app import app_files
from tests.stock_runner import run_stock
from tests.tiny import CHATML, make_llama2c_checkpoint

NEAR_TIE = 1.0  # in logits, which rounded activations make noisy
LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content }} </s>{% endif %}{% endfor %}"
)
ZEPHYR = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{{ '<|assistant|>\n' }}"
)


def described(checkpoint, folder):
    warnings = []
    for path, data in app_files(folder / "m.v2.pte", checkpoint, 128, warnings.append).items():
        path.write_bytes(data)
    return json.loads((folder / "m.v2.app.json").read_text()), warnings


def stock_tokenizer(app, folder):
    tokenizer = CppHFTokenizer()
    tokenizer.load(str(folder / app["tokenizer"]))
    return tokenizer


def model_with(tokenizer, template, bos_id=None, **text):
    """As much of a checkpoint as the app's files need. `tokenizer` is JSON or SentencePiece's."""
    is_json = isinstance(tokenizer, dict)
    return SimpleNamespace(
        spec=SimpleNamespace(vocab_size=1000),
        text=TextConfig(
            "huggingface" if is_json else "sentencepiece", bos_id, (2,), template, **text
        ),
        tokenizer_file=json.dumps(tokenizer).encode() if is_json else tokenizer,
    )


def sentencepiece(**options):
    model = io.BytesIO()
    like_llama = {
        "model_type": "bpe",
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(TEXTS.values()).splitlines()),
        model_writer=model,
        vocab_size=400,
        hard_vocab_limit=False,
        byte_fallback=True,
        num_threads=1,
        minloglevel=2,
        **like_llama | options,
    )
    return model.getvalue()


def sentencepiece_style(**sections):
    """A tokenizer.json as transformers converts Llama 2's."""
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoders = [spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]
    file = as_tokenizer_json(sentencepiece(), {"<unk>": 0, "<s>": 1, "</s>": 2})
    return file | {"decoder": {"type": "Sequence", "decoders": decoders}} | sections


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return {"normalizer": None, "pre_tokenizer": step}


def two_turns(app, stock, reply_ids):
    """What the runner's KV cache holds after an app has asked U, got a reply and asked V."""
    first, later = app["turns"]["first_user"], app["turns"]["next_user"]
    ids = stock.encode(first["before"] + "U" + first["after"], app["num_bos"], 0)
    return ids + reply_ids + stock.encode(later["before"] + "V" + later["after"], 0, 0)


@pytest.fixture
def byte_level(tiny_checkpoint):
    return json.loads((tiny_checkpoint / "tokenizer.json").read_text())


def test_the_markers_rebuild_what_transformers_renders(tiny_checkpoint, tmp_path):
    from transformers import AutoTokenizer

    reference = AutoTokenizer.from_pretrained(tiny_checkpoint)
    app, warnings = described(open_checkpoint(ModelSource(str(tiny_checkpoint))), tmp_path)
    system, first, later = (app["turns"][key] for key in ("system", "first_user", "next_user"))
    parts = [*(system["before"], "S", system["after"]), "U", first["after"], "A"]
    parts += [later["before"], "V", later["after"]]
    roles = {"S": "system", "U": "user", "A": "assistant", "V": "user"}
    chat = [{"role": role, "content": text} for text, role in roles.items()]
    rendered = reference.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert "".join(parts) == rendered
    assert app["golden_prompt"]["ids"] == reference.encode(app["golden_prompt"]["text"])
    assert (app["num_bos"], sorted(app["stop_ids"]), warnings) == (0, [0, 2], [])
    assert sorted(app["stop_strings"]) == ["<|endoftext|>", "<|im_end|>"]
    assert (app["unicode_form"], app["turns_without_thinking"]) == (None, None)


def test_a_base_model_has_a_bos_and_no_turns(tmp_path):
    source = ModelSource(checkpoint_path=make_llama2c_checkpoint(tmp_path))
    app, warnings = described(open_checkpoint(source), tmp_path)
    assert (app["num_bos"], app["turns"], warnings) == (1, None, [])
    assert app["golden_prompt"]["text"] == QUESTION


@pytest.mark.parametrize("form", ["NFC", "NFKD"])
def test_the_app_normalizes_in_place_of_the_tokenizer(byte_level, form, tmp_path):
    model = model_with(byte_level | {"normalizer": {"type": form}}, CHATML)
    app, warnings = described(model, tmp_path)
    assert (app["unicode_form"], app["stock_tokenizer_agrees"], warnings) == (form, True, [])
    text = "Un été, un cafe\u0301, 좋은 아침, ごはんとパン"
    ids = stock_tokenizer(app, tmp_path).encode(unicodedata.normalize(form, text), 0, 0)
    assert ids == Tokenizer.from_buffer(model.tokenizer_file).encode(text).ids


def test_text_between_a_splits_matches_is_kept(byte_level, tmp_path):
    digits = {"type": "Split", "pattern": {"Regex": r"\d{1,3}"}, "behavior": "Isolated"}
    steps = [digits | {"invert": False}, byte_level["pre_tokenizer"]]
    model = model_with(
        byte_level | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}, CHATML
    )
    app, warnings = described(model, tmp_path)
    expected = Tokenizer.from_buffer(model.tokenizer_file).encode("the 12345 boats").ids
    assert (stock_tokenizer(app, tmp_path).encode("the 12345 boats", 0, 0), warnings) == (
        expected,
        [],
    )


def test_num_bos_adds_the_models_bos_though_the_file_has_no_post_processor(byte_level, tmp_path):
    app, warnings = described(model_with(byte_level, None, bos_id=0), tmp_path)
    stock = stock_tokenizer(app, tmp_path)
    assert (app["num_bos"], warnings) == (1, [])
    assert stock.encode("Hello", 1, 0) == [0, *stock.encode("Hello", 0, 0)]


def test_a_later_turn_of_sentencepiece_has_its_markers(tmp_path):
    data = sentencepiece()
    app, warnings = described(model_with(data, LLAMA_2, bos_id=1), tmp_path)
    assert (app["stop_strings"], app["stock_tokenizer_agrees"], warnings) == (["</s>"], True, [])
    encode, stock = SentencePieceProcessor(model_proto=data).encode, stock_tokenizer(app, tmp_path)
    expected = [1, *encode("[INST] U [/INST] the boat "), 2, 1, *encode("[INST] V [/INST]")]
    assert two_turns(app, stock, encode("the boat")) == expected
    assert "".join(map(stock.decode, encode("the boat\tleft~"))) == " the boat\tleft~"


@pytest.mark.parametrize(
    "options",
    [{}, {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True}],
    ids=["as Llama 2's", "with SentencePiece's defaults"],
)
def test_the_converted_sentencepiece_gives_its_ids_on_random_texts(options, tmp_path):
    data = sentencepiece(**options)
    app, _ = described(model_with(data, None, bos_id=1), tmp_path)
    stock, reference = stock_tokenizer(app, tmp_path), SentencePieceProcessor(model_proto=data)
    parts = [*"aeinrst é한👍\n\t.", "  ", "    ", " the", "count", "ing"]
    pick = random.Random(0).choices
    for text in ("".join(pick(parts, k=8)) for _ in range(500)):
        assert stock.encode(text, 1, 0) == reference.encode(text, add_bos=True), text


@pytest.mark.parametrize(
    ("sections", "rstrip"),
    [
        ({}, False),
        ({}, True),
        (metaspace("first"), False),
        (metaspace("always", split=True), False),
        (metaspace("never"), False),
    ],
    ids=["prepend", "prepend and rstrip", "first", "always", "never"],
)
def test_a_sentencepiece_style_json_gets_spaces_where_the_model_does(sections, rstrip, tmp_path):
    file = sentencepiece_style(**sections)
    file["added_tokens"][2]["rstrip"] = rstrip
    model = model_with(file, ZEPHYR, bos_id=1)
    app, warnings = described(model, tmp_path)
    reference, stock = Tokenizer.from_buffer(model.tokenizer_file), stock_tokenizer(app, tmp_path)
    chat = "<|user|>\nU</s>\n<|assistant|>\na</s>\n<|user|>\nV</s>\n<|assistant|>\n"
    assert two_turns(app, stock, [reference.token_to_id("a")]) == [1, *reference.encode(chat).ids]
    assert "".join(map(stock.decode, reference.encode(" the boat").ids)).endswith(" the boat")
    assert warnings == []


def test_an_app_gets_the_markers_without_thinking(byte_level, tmp_path):
    template = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    app, warnings = described(model_with(byte_level, template), tmp_path)
    for turn in ("first_user", "next_user"):
        after = app["turns"][turn]["after"]
        assert app["turns_without_thinking"][turn]["after"] == after + "<think></think>"
    assert warnings == []


def test_the_models_text_settings_reach_the_app(byte_level, tmp_path):
    template = CHATML + "{% if enable_thinking is false %}<think></think>{% endif %}"
    settings = {"template_args": {"enable_thinking": False}, "stop_strings": ("User:",)}
    model = model_with(byte_level, template, bos_id=0, omits_chat_bos=True, **settings)
    app, warnings = described(model, tmp_path)
    assert app["turns"]["first_user"]["after"].endswith("<think></think>")
    assert app["stop_strings"] == ["<|im_end|>", "User:"]
    assert (app["num_bos"], app["turns_without_thinking"], warnings) == (0, None, [])


def differing(app, step):
    return {it["name"] for it in app["stock_tokenizer_differences"] if it["step"] == step}


def test_the_test_finds_what_the_stock_normalizer_loses(byte_level, tmp_path, monkeypatch):
    monkeypatch.setattr(app_tokenizer, "_UNICODE_FORMS", ())  # so the file keeps its NFC
    app, [warning] = described(
        model_with(byte_level | {"normalizer": {"type": "NFC"}}, CHATML), tmp_path
    )
    names = differing(app, "encoding")
    assert {"accents", "korean", "japanese voicing marks", "turn 2 of a chat"} <= names
    assert not {"prose", "code", "turn 1 of a chat"} & names
    assert all(repr(name) in warning for name in names)
    assert not app["stock_tokenizer_agrees"]


def test_a_unigram_model_is_copied_and_its_faults_are_named(tmp_path):
    data = sentencepiece(model_type="unigram")
    app, [warning] = described(model_with(data, LLAMA_2, bos_id=1), tmp_path)
    assert (tmp_path / app["tokenizer"]).read_bytes() == data
    turns = {f"turn {number} of a chat" for number in (1, 2, 3)}
    assert differing(app, "encoding") == {"the golden prompt", *turns}
    assert {"thai", "stop token 2"} <= differing(app, "decoding")
    assert "m.v2.app.json" in warning


def test_markers_that_change_from_turn_to_turn_are_reported(byte_level, tmp_path):
    template = (
        "{% for m in messages %}<|im_start|>{{ loop.index }} {{ m.content }}<|im_end|>{% endfor %}"
    )
    app, [_] = described(model_with(byte_level, template), tmp_path)
    [difference] = app["stock_tokenizer_differences"]
    assert (difference["name"], difference["step"]) == ("turn 3 of a chat", "encoding")
    assert "List 2 more." in difference["text"]


def test_a_file_that_the_stock_tokenizer_cannot_load_is_reported(byte_level, tmp_path):
    model = model_with(byte_level | {"normalizer": {"type": "Lowercase"}}, CHATML)
    app, [warning] = described(model, tmp_path)
    assert "fails on this model's tokenizer file" in warning
    assert (app["stock_tokenizer_agrees"], differing(app, "loading")) == (
        False,
        {"the tokenizer file"},
    )


@pytest.mark.real_model
def test_the_stock_runner_answers_as_our_runtime_does():
    path = exported("xnnpack")
    question = "What is the capital of France?"
    notes = "\n\n".join([TEXTS["prose"], TEXTS["technical"]] * 5)
    messages = [question, f"{notes}\n\nNow a different question. {question}"]
    replies = run_stock(*(("reply", path.with_suffix(".app.json"), m, 24) for m in messages))

    from transformers import AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(SMOL), nibblelm.load(path)
    for message, pieces in zip(messages, replies, strict=True):
        assert "Paris" in "".join(pieces)
        chat = [{"role": "user", "content": message}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        reply = [token for piece in pieces for token in tokenizer.encode(piece)]
        rows = model.logits(prompt + reply[:-1], start=len(prompt) - 1)
        gaps = [row.max() - row[token] for row, token in zip(rows, reply, strict=True)]
        assert max(gaps) < NEAR_TIE
    assert len(prompt) > 600
