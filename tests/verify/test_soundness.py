import math

import pytest
import torch

import nibblelm
from nibblelm.checkpoints.chat_settings import TextOverrides, settle_chat
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export import soundness
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.turns import turns_of
from nibblelm.verify.soundness import judge_template, prediction_flaw
from tests import bad_releases, faults
from tests.bad_releases import template
from tests.tiny import CHATML

CHANCE = math.log(1000)


@pytest.mark.parametrize(
    ("shares", "flaw"),
    [
        ({"prose": 0.3, "technical": 0.25, "repeat": 0.02}, None),
        ({"prose": 0.6, "technical": 0.7, "repeat": 0.7, "story": 0.2}, None),  # it knows stories
        ({"prose": 0.9, "technical": 1.1, "repeat": 0.1, "long": 0.1}, "guessing"),
        ({"prose": 0.4, "technical": 0.3, "repeat": 0.5}, "cannot copy"),
        ({"prose": 0.5, "technical": 0.45, "code": 0.3, "repeat": 0.5}, "cannot copy"),
    ],
)
def test_which_losses_are_gibberish(shares, flaw):
    found = prediction_flaw({name: share * CHANCE for name, share in shares.items()}, 1000)
    assert flaw in found if flaw else found is None


@pytest.mark.real_model
def test_an_untrained_model_is_written_and_fails_only_for_its_own_flaws(
    export_afresh, tiny_checkpoint
):
    warnings = []
    path = export_afresh(tiny_checkpoint, check=True, warn=warnings.append)
    (warning,) = warnings
    assert "the export is faithful" in warning.lower() and "untrained" in warning
    report = nibblelm.check(path)
    assert (report.passed, bool(report), report.failures[0].name) == (False, False, "prediction")
    assert {verdict.blame for verdict in report.failures} == {"checkpoint"}
    assert nibblelm.check(path, fidelity_only=True).passed


def test_a_released_file_is_judged_on_the_probes_that_it_has(tiny_artifact, tmp_path):
    path = faults.Parts(tiny_artifact).write(tmp_path / "old.pte", members={"soundness.json": None})
    report = nibblelm.check(path)
    assert (report.passed, report.verdicts[-1].name, report.further_probes) == (True, "samples", [])


def test_rows_that_training_never_told_apart_are_found():
    table = torch.randn(9000, 16, generator=torch.Generator().manual_seed(0))
    table[8500] = table[3] + 1e-3
    distances = soundness._nearest_rows(table, {"twin": 3, "own": 4})
    assert distances["twin"] < soundness.UNTRAINED_DISTANCE
    assert distances["own"] > soundness.TRAINED_DISTANCE


def test_the_end_of_a_turn_is_measured_after_a_thought_that_the_template_opens(folder_of):
    def end_loss(opening):
        found = open_checkpoint(ModelSource(str(folder_of("qwen3_5_text"))))
        checkpoint = settle_chat(found, TextOverrides(CHATML + opening))
        tokenizer = open_tokenizer("huggingface", checkpoint.tokenizer_file)
        turns = turns_of(checkpoint.text, tokenizer)
        return soundness._template_evidence(checkpoint, tokenizer, turns).end_loss

    assert end_loss("<think>") == pytest.approx(end_loss("{{ '<think>\n</think>\n\n' }}"), abs=2e-3)


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("turn", "finding"),
    [
        (("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"), None),
        (("[INST] ", " [/INST] ", "<|im_end|>"), "was trained with <|im_start|>"),
        (("### Instruction:\n", "\n\n### Response:\n", "<|im_end|>"), "plain text '### Response:'"),
        (("<|user|>\n", "<|end|>\n<|assistant|>\n", "<|end|>\n"), "<|end|>, which is no token"),
        (("<|im_start|>user\n", "\n<|im_start|>assistant\n", "<|endoftext|>"), "does not stop"),
        (
            ("<|im_start|>user\n", "<|im_end|><empty_output>", "<|im_end|>"),
            "not trained with <empty",
        ),
    ],
    ids=range(6),
)
def test_the_real_model_knows_only_its_own_template(tmp_path, turn, finding):
    checkpoint = open_checkpoint(ModelSource(bad_releases.with_template(tmp_path, template(*turn))))
    tokenizer = open_tokenizer("huggingface", checkpoint.tokenizer_file)
    turns = turns_of(checkpoint.text, tokenizer)
    evidence = soundness._template_evidence(checkpoint, tokenizer, turns)
    verdict = judge_template(
        turns, evidence, checkpoint.text, tokenizer, checkpoint.spec.vocab_size, converses=True
    )
    assert verdict.passed == (finding is None) and (finding or "") in verdict.finding


@pytest.mark.real_model
@pytest.mark.parametrize(
    ("text", "findings"),
    [
        ({"stop_ids": [0]}, {"template": "does not stop", "conversation": "turn marker"}),
        (
            {"stop_ids": [2, 314], "sampling": {"temperature": 7}},
            {"template": "'is' stops generation", "conversation": "temperature is 7"},
        ),
    ],
    ids=["no end of turn", "another model's generation config"],
)
def test_the_real_model_fails_with_the_wrong_settings(smol_artifact, tmp_path, text, findings):
    parts = faults.Parts(smol_artifact)
    members = parts.edited("manifest.json", lambda manifest: manifest["text"].update(text))
    failures = nibblelm.check(parts.write(tmp_path / "bad.pte", members=members)).failures
    assert [it.name for it in failures] == list(findings)
    assert all(findings[it.name] in it.finding for it in failures)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spoil", "verdict", "finding"),
    [
        (bad_releases.never_ends_its_turn, "conversation", "The float model has the same"),
        (bad_releases.unpermuted_q_and_k, "prediction", "cannot copy"),
    ],
)
def test_a_bad_checkpoint_is_exported_with_a_warning(tmp_path, spoil, verdict, finding):
    with pytest.warns(UserWarning, match=f"{verdict}: .*{finding}"):
        path = bad_releases.release(spoil, tmp_path)
    assert nibblelm.check(path, fidelity_only=True).passed
