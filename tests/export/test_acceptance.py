import json
import subprocess

import numpy as np
import pytest
import torch

from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.export import acceptance, export_model, fused
from nibblelm.export.acceptance import check_in_new_process
from nibblelm.export.probes import read_probes
from tests.faults import check_fidelity
from tests.tiny import make_hf_model, make_llama2c_checkpoint


def stored_probes(path):
    return json.loads(Artifact.open(path).read("acceptance.json"))["probes"]


def test_the_stored_ids_and_log_probabilities_are_those_of_transformers(
    tiny_artifact, tiny_checkpoint
):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(tiny_checkpoint)
    tokenizer = AutoTokenizer.from_pretrained(tiny_checkpoint)
    probes = stored_probes(tiny_artifact)
    assert [probe["name"] for probe in probes] == ["prose", "technical", "code", "chat"]
    for probe in probes:
        assert probe["tokens"] == tokenizer.encode(probe["text"])
        ids, log_probs = map(torch.tensor, probe["float_model"].values())
        expected = model(torch.tensor([probe["tokens"][: len(ids)]])).logits[0].log_softmax(-1)
        np.testing.assert_allclose(log_probs[:, :-1], expected.gather(1, ids).detach(), atol=1e-3)
        assert (ids == expected.argmax(1, keepdim=True)).any(1).all()


@pytest.mark.real_model
def test_the_users_probes_are_stored_and_replayed(export, tiny_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(acceptance, "_BATCH_LOGITS", 3 * 128 * 384)  # three probes a batch
    texts = ["a", "café " * 300, "<|im_end|> 0 0 0"]
    (tmp_path / "probes.txt").write_text("\n".join(texts), encoding="utf-8")
    path = export(tiny_checkpoint, quantize="int8", probes=tmp_path / "probes.txt", check=False)
    assert [probe["text"] for probe in stored_probes(path)[4:]] == texts
    report = check_fidelity(path)
    assert (report.failures, len(report.probes)) == ([], 7)


@pytest.mark.real_model
def test_a_model_with_a_short_context_and_no_template_passes(export, tmp_path):
    from nibblelm.checkpoints.source import ModelSource

    checkpoint = make_llama2c_checkpoint(tmp_path, max_seq_len=16)
    report = check_fidelity(export(ModelSource(checkpoint_path=checkpoint), check=False))
    assert report.failures == []
    assert [probe.positions for probe in report.probes] == [16] * 3


@pytest.mark.real_model
def test_a_faulty_export_gets_no_name(tmp_path, monkeypatch):
    model, output = make_hf_model(tmp_path / "model", num_hidden_layers=1), tmp_path / "m.pte"
    sound = fused.FusedDecoder.__init__

    def wrong_frequencies(self, *arguments):
        sound(self, *arguments)
        self.frequencies_0 = self.frequencies_0.flip(0)

    monkeypatch.setattr(fused.FusedDecoder, "__init__", wrong_frequencies)
    with pytest.raises(NibbleError, match=r"(?s)from the simulation.*--no-check"):
        export_model(model, output, calibrate="off", check=True)
    assert list(tmp_path.iterdir()) == [model]


def test_the_new_process_is_given_the_limit(tiny_artifact):
    with pytest.raises(NibbleError, match=r"(?s)limit 0\.001.*more bits.*--no-check"):
        check_in_new_process(tiny_artifact, 0.001)


def test_a_check_that_crashes_is_a_failure(tiny_artifact, monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], -11))
    with pytest.raises(NibbleError, match="Segmentation fault"):
        check_in_new_process(tiny_artifact, None)


@pytest.mark.parametrize(
    ("name", "content", "probes"),
    [
        ("p.txt", "\ufeffone\r\n\r\n  two\r\n", ["one", "  two"]),
        ("p.JSONL", '\ufeff{"text": "a\\nb"}\r\n\r\n{"text": "c"}', ["a\nb", "c"]),
    ],
)
def test_probes_are_read_as_editors_save_them(tmp_path, name, content, probes):
    (tmp_path / name).write_bytes(content.encode())
    assert read_probes(tmp_path / name) == probes


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("p.txt", b" \n", "holds 0 probes"),
        ("p.txt", b"a\n" * 33, "holds 33 probes"),
        ("p.txt", b"a\n" + b"b" * 2001, "Probe 2 .* 2,001 characters"),
        ("p.txt", b"a" * 2_000_000, "limit of 1 MiB"),
        ("p.txt", "a".encode("utf-16"), "not UTF-8"),
        ("p.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2"),
    ],
    ids=range(6),
)
def test_bad_probes_are_refused(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NibbleError, match=cause):
        read_probes(tmp_path / name)
