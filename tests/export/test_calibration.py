import json
import random
import zipfile
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

import nibblelm
from nibblelm import NibbleError
from nibblelm.artifact.manifest import Calibration
from nibblelm.artifact.reader import Artifact
from nibblelm.artifact.rebuild import rebuild_command
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.cli.summary import summary
from nibblelm.cli.widths import width_rows
from nibblelm.export import calibration_text, export_model
from nibblelm.export.calibration_text import MAX_FILE_BYTES, default_tokens, quick_tokens
from nibblelm.export.fused import FUSED
from nibblelm.export.quantize import quantize_model
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.mixers.gated_mlp import GatedMLP
from nibblelm.models.spec import Block
from nibblelm.progress import silent
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.simulation import simulated_logits
from nibblelm.verify.divergence import kl_divergence, log_softmax
from tests.tiny import WORDS, make_hf_model

LINES = [" ".join(random.Random(seed).choices(WORDS.split(), k=40)) for seed in range(100)]


@pytest.fixture(scope="module")
def checkpoint(tiny_checkpoint):
    return open_checkpoint(ModelSource(str(tiny_checkpoint)))


@pytest.fixture(scope="module")
def calibrated(export_afresh, tiny_checkpoint):
    return export_afresh(tiny_checkpoint, calibrate="auto", check=True)


def read_tokens(checkpoint, path, tokens=2**14):
    return calibration_text.read_tokens(checkpoint, path, tokens)


def kl(path, float_path):
    reference = nibblelm.load(float_path)
    ids = reference.generate("Once", seed=7, max_new_tokens=600, ignore_eos=True).token_ids
    logits = reference.logits(ids), nibblelm.load(path).logits(ids)
    return kl_divergence(*map(log_softmax, logits)).mean()


@pytest.mark.real_model
def test_calibration_comes_closer_to_float(calibrated, tiny_artifact, tiny_float_artifact):
    assert kl(calibrated, tiny_float_artifact) < 0.9 * kl(tiny_artifact, tiny_float_artifact)
    assert Artifact.open(calibrated).manifest.calibration.text == "sampled"
    assert list(calibrated.parent.iterdir()) == [calibrated]


@pytest.mark.real_model
def test_only_a_calibrated_file_needs_integer_scales_and_says_so(calibrated, tiny_artifact):
    new, manifest = {"encoding:int4i", "operator:linear_v2"}, Artifact.open(calibrated).manifest
    assert new <= set(manifest.features)
    assert not new & set(Artifact.open(tiny_artifact).manifest.features)
    assert manifest.activations == "int8 per token"
    assert ("Hadamard transform", "before 2 linears, in blocks of 64") in summary(
        calibrated, manifest
    )


@pytest.mark.real_model
def test_calibration_is_repeatable(export_afresh, tiny_checkpoint, calibrated):
    assert export_afresh(tiny_checkpoint, calibrate="auto").read_bytes() == calibrated.read_bytes()


@pytest.mark.real_model
def test_an_awkward_model_is_calibrated_too(export, tmp_path):
    """Ragged widths, an untied float table, a short context, and a template that refuses."""
    widths = {"hidden_size": 72, "head_dim": 16, "intermediate_size": 100, "vocab_size": 390}
    folder = make_hf_model(
        tmp_path, **widths, tie_word_embeddings=False, max_position_embeddings=24
    )
    (folder / "chat_template.jinja").write_text("{{ raise_exception('No system message') }}")
    recipe = {"linear:int4": {"groupsize": 32}}
    path = export(
        folder,
        quantize=recipe,
        max_size=0.65,
        calibration_tokens=1000,
        calibrate="auto",
        check=True,
    )

    manifest = Artifact.open(path).manifest
    assert "raise_exception" in manifest.text.chat_template
    assert manifest.calibration.tokens == 41 * 24
    encodings = {matrix.name: matrix.encoding for matrix in manifest.matrices}
    assert encodings["embedding"] == "fp32"
    assert encodings["layers.0.down"] in {"int5", "int6", "int8"}  # too ragged for a transform
    assert {"int5i", "int6i"} & set(encodings.values())


@pytest.mark.real_model
def test_a_size_limit_on_8_bits_needs_no_calibration(export, tiny_checkpoint):
    assert export(tiny_checkpoint, quantize="int8", max_size=1).stat().st_size < 1e6


@pytest.mark.real_model
def test_a_budget_is_kept_and_spent_and_the_text_is_not_stored(
    export, tiny_checkpoint, calibrated, tiny_float_artifact, tmp_path
):
    (tmp_path / "text.txt").write_text("\n".join(["Zebediah's secret", *LINES]), encoding="utf-8")
    path = export(tiny_checkpoint, calibrate=tmp_path / "text.txt", max_size=0.49)

    assert path.stat().st_size <= 490_000
    assert path.stat().st_size > calibrated.stat().st_size
    assert kl(path, tiny_float_artifact) < kl(calibrated, tiny_float_artifact)
    with zipfile.ZipFile(path) as archive:
        assert not any(b"Zebediah" in archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_size": 0.01}, "this recipe needs 0.4"),
        ({"max_size": float("nan")}, "above 0"),
        ({"quantize": "quality", "calibrate": "off"}, "cannot go with --calibrate off"),
        ({"quantize": "int8", "calibrate": "text.txt"}, "this recipe has none"),
        ({"bits": 3.4}, "from 3.5 to 8"),
        ({"bits": float("nan")}, "from 3.5 to 8"),
        ({"bits": 5, "max_size": 1}, "only one"),
        ({"bits": 5, "calibrate": "off"}, "cannot go with --calibrate off"),
        ({"bits": 5, "quantize": "int8"}, "needs at least 8.5"),
        ({"bits": 4, "backend": "xnnpack"}, "xnnpack back end, .* needs at least"),
        ({"calibration_tokens": 255}, "from 256 to 262,144"),
        ({"calibration_tokens": 2**18 + 1}, "from 256 to 262,144"),
        ({"calibration_tokens": 512, "calibrate": "off"}, "cannot go with"),
        ({"calibration_tokens": 512, "quantize": "int8"}, "Drop --calibration-tokens"),
        ({"calibrate": "missing.txt"}, "there is no file missing.txt"),
    ],
)
def test_requests_that_cannot_be_met_are_refused(tiny_checkpoint, tmp_path, options, message):
    with pytest.raises(NibbleError, match=message):
        export_model(tiny_checkpoint, tmp_path / "model.pte", **options)
    assert not list(tmp_path.iterdir())


def test_json_lines_give_the_same_tokens_however_they_were_saved(checkpoint, tmp_path):
    clean, messy = tmp_path / "clean.jsonl", tmp_path / "messy.JSONL"
    clean.write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    rows = (json.dumps({"id": 1, "prompt": line}, ensure_ascii=False) for line in LINES)
    messy.write_bytes("\r\n\r\n".join(rows).encode("utf-8-sig"))
    assert read_tokens(checkpoint, messy).equal(read_tokens(checkpoint, clean))


def test_messages_go_through_the_chat_template(checkpoint, tmp_path):
    rows = ({"messages": [{"role": "user", "content": line}]} for line in LINES)
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert read_tokens(checkpoint, tmp_path / "chats.jsonl")[0, 0] == 1  # <|im_start|>


def test_an_answered_chat_gets_no_prompt_for_a_further_answer(checkpoint, tmp_path):
    roles, chats, texts = ("user", "assistant"), tmp_path / "chats.jsonl", tmp_path / "texts.jsonl"
    rows = ({"messages": [{"role": role, "content": line} for role in roles]} for line in LINES)
    chats.write_text("\n".join(map(json.dumps, rows)))
    spelt = ("".join(f"<|im_start|>{role}\n{line}<|im_end|>\n" for role in roles) for line in LINES)
    texts.write_text("\n".join(map(json.dumps, spelt)))
    assert read_tokens(checkpoint, chats).equal(read_tokens(checkpoint, texts))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.txt", b"Hello", "needs at least 2,048"),
        ("latin.txt", "café".encode("latin-1"), "not UTF-8"),
        ("keys.jsonl", b'{"text": "a"}\n{"body": "b"}', "Row 2 .* has no 'text'"),
        ("roles.jsonl", b'""\n{"messages": [{"content": "b"}]}', "Row 2 .* has no 'role'"),
        ("case.jsonl", b'{"messages": [{"role": "User", "content": "b"}]}', "must be 'user'"),
        ("broken.jsonl", b'"a"\n{"text"', "line 2"),
        pytest.param("huge.txt", b"a" * (MAX_FILE_BYTES + 1), "limit of 16 MiB", id="huge"),
    ],
)
def test_a_bad_file_is_named_with_its_fault(checkpoint, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NibbleError, match=message):
        read_tokens(checkpoint, tmp_path / name)


@pytest.fixture(scope="module")
def wider(tmp_path_factory):
    folder = make_hf_model(tmp_path_factory.mktemp("wider"), vocab_size=2048, hidden_size=128)
    (folder / "text.txt").write_text("\n".join(LINES), encoding="utf-8")
    return folder


def test_more_bits_are_spent_and_come_closer_to_float(wider, tmp_path):
    checkpoint, errors = open_checkpoint(ModelSource(str(wider))), []
    spec, request = checkpoint.spec, calibration_text.CalibrationRequest(wider / "text.txt", 2048)
    tokens = read_tokens(checkpoint, wider / "text.txt")[-2:]
    for bits in (3.5, 4.5, 6, 8):
        recipe = parse_recipe(None, bits=bits)
        model = quantize_model(checkpoint, recipe, FUSED, 256, request, 0, tmp_path, silent)
        size = sum(
            model.plan[it].stored_bytes(*shape) for it, shape in spec.matrix_shapes().items()
        )
        assert bits - 0.15 < 8 * size / spec.parameters <= bits
        logits = simulated_logits(model.weights, tokens, lambda x, matrix: x)
        errors.append((logits - decoder_logits(checkpoint, tokens)).square().mean())
    assert all(more < 0.5 * fewer for fewer, more in pairwise(errors))


@pytest.mark.real_model
def test_a_file_of_mixed_widths_says_where_its_bits_went(export, wider):
    with torch.inference_mode():  # which must not keep calibration from its gradients
        path = export(
            wider, bits=5, calibrate=wider / "text.txt", calibration_tokens=1024, check=True
        )
    manifest = Artifact.open(path).manifest
    table, rows = manifest.matrices[0], list(width_rows(manifest))

    assert len(table.ranges) > 1 and sum(it.bytes for it in table.ranges) == table.bytes
    assert {f"encoding:{it.encoding}" for it in table.ranges} <= set(manifest.features)
    assert rows[1] == (
        "",
        f"token ids 0 to {table.ranges[0].rows - 1:,}: {table.ranges[0].encoding[3]}",
    )
    downs = (it.encoding[3] for it in manifest.matrices if it.name.endswith("down"))
    assert rows[-2][0] == "Bits in down" and rows[-1] == ("", f"by layer: {' '.join(downs)}")
    assert "--bits 5 --calibrate FILE --calibration-tokens 1024" in rebuild_command(
        manifest, "m.pt2"
    )


def test_a_file_that_is_shorter_than_asked_for_is_reported(checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(LINES), encoding="utf-8")
    assert read_tokens(checkpoint, tmp_path / "text.txt", 600).shape == (2, 256)
    request = calibration_text.CalibrationRequest(tmp_path / "text.txt", 600)
    assert not list(request.shortfall(Calibration("file", 512)))
    assert "only 256" in next(request.shortfall(Calibration("file", 256)))


@pytest.mark.parametrize(
    ("dim", "layers", "tokens"),
    [
        (32, 2, (4096, 4096)),
        (576, 30, (2**15, 2**15)),
        (2048, 24, (2**14, 5120)),
        (4096, 32, (2**14, 4096)),
    ],
)
def test_larger_models_get_fewer_tokens_but_never_none(checkpoint, dim, layers, tokens):
    blocks = tuple(Block(layer, GatedMLP(5 * dim)) for layer in range(layers))
    spec = replace(checkpoint.spec, dim=dim, blocks=blocks)
    assert (default_tokens(spec), quick_tokens(spec)) == tokens
