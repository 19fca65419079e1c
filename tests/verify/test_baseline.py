import json

import pytest

import nibblelm
from nibblelm import NibbleError
from tests import faults
from tests.tiny import make_hf_model


def check(path, baseline, **options):
    return nibblelm.check(path, baseline=baseline, fidelity_only=True, **options)


@pytest.fixture(scope="module")
def recorded(tiny_artifact, tmp_path_factory):
    path = tmp_path_factory.mktemp("base") / "new/b.json"
    assert check(tiny_artifact, path, update=True)
    return path.read_text()


@pytest.fixture
def baseline(recorded, tmp_path):
    (path := tmp_path / "baseline.json").write_text(recorded, "utf-8-sig", newline="\r\n")
    return path


def test_other_kernels_pass(tiny_artifact, baseline, monkeypatch):
    monkeypatch.setenv("NIBBLELM_KERNELS", "portable")
    report = check(tiny_artifact, baseline)
    assert report.passed and report.verdicts[-1].name == "baseline"


@pytest.mark.parametrize(
    ("edit", "lines"),
    [
        (lambda it: it.update(model="other"), ["model:", '+ "other"']),
        (lambda it: it["text"].update(stop_ids=[2]), ["stop_ids:", "- [0, 2]", "+ [2]"]),
        (
            lambda it: it["text"].update(chat_template=it["text"]["chat_template"] + "\n{# #}"),
            ["chat_template:", '+ "{# #}"'],
        ),
    ],
)
def test_a_changed_setting_is_shown(tiny_artifact, baseline, tmp_path, edit, lines):
    parts = faults.Parts(tiny_artifact)
    changed = parts.write(tmp_path / "next.pte", members=parts.edited("manifest.json", edit))
    (failure,) = check(changed, baseline).failures
    assert set(lines) <= {line.strip() for line in failure.finding.splitlines()}


@pytest.mark.real_model
def test_other_weights_under_the_same_name_are_noticed(export, tiny_checkpoint, baseline, tmp_path):
    other = export(make_hf_model(tmp_path / tiny_checkpoint.name, seed=1))
    (failure,) = check(other, baseline).failures
    assert "the checkpoint's weights" in failure.finding and "the answer to" in failure.finding
    assert "model:" not in failure.finding


def test_only_losses_on_fixed_texts_identify_the_weights(recorded):
    assert list(json.loads(recorded)["float_losses"]) == ["prose", "technical", "code"]


def test_the_kl_may_rise_only_by_its_tolerance_which_an_update_keeps(
    tiny_artifact, baseline, recorded
):
    fields = json.loads(recorded)
    baseline.write_text(json.dumps(fields | {"kl": fields["kl"] / 1.3}))
    assert "the KL" in check(tiny_artifact, baseline).failures[0].finding
    baseline.write_text(json.dumps(fields | {"kl": fields["kl"] / 1.3, "kl_tolerance": 0.4}))
    assert check(tiny_artifact, baseline) and check(tiny_artifact, baseline, update=True)
    assert json.loads(baseline.read_text()) == fields | {"kl_tolerance": 0.4}


def test_only_a_passing_file_is_recorded_and_only_over_a_baseline(tiny_artifact, tmp_path):
    path = tmp_path / "notes.json"
    with pytest.raises(NibbleError, match=r"no baseline.*--update"):
        check(tiny_artifact, path)
    assert not check(tiny_artifact, path, update=True, max_kl=0) and not path.exists()
    path.write_text("{}")
    with pytest.raises(NibbleError, match="not a baseline"):
        check(tiny_artifact, path, update=True)
    assert path.read_text() == "{}"
