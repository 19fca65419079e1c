"""What a stock app is given beside an `xnnpack` program, and what its runner makes of it."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import nibblelm
from ci.exports import SMOL, exported
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.probes import QUESTION, TEXTS
from nibblelm.export.xnnpack.app import app_files
from tests.stock_runner import run_stock
from tests.tiny import make_llama2c_checkpoint

NEAR_TIE = 1.0  # in logits, which rounded activations make noisy


def described(checkpoint, folder):
    warnings = []
    files = app_files(folder / "m.v2.pte", checkpoint, 128, warnings.append)
    app = json.loads(files[folder / "m.v2.app.json"])
    assert files[folder / app["tokenizer"]] == checkpoint.tokenizer_file
    return app, warnings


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


def test_a_base_model_has_a_bos_and_no_turns(tmp_path):
    source = ModelSource(checkpoint_path=make_llama2c_checkpoint(tmp_path))
    app, warnings = described(open_checkpoint(source), tmp_path)
    assert (app["num_bos"], app["turns"], warnings) == (1, None, [])
    assert app["golden_prompt"]["text"] == QUESTION


def test_a_stock_tokenizer_that_disagrees_is_reported(tiny_checkpoint, tmp_path):
    real = open_checkpoint(ModelSource(str(tiny_checkpoint)))
    tokenizer = json.loads(real.tokenizer_file)
    tokenizer["normalizer"] = {"type": "NFD"}  # which ExecuTorch's lacks
    template = "café {{ messages[0].content }}"
    checkpoint = SimpleNamespace(
        spec=real.spec,
        text=replace(real.text, chat_template=template),
        tokenizer_file=json.dumps(tokenizer).encode(),
    )
    app, [warning] = described(checkpoint, tmp_path)
    assert "ExecuTorch's own tokenizer" in warning
    assert not app["stock_tokenizer_agrees"]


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
