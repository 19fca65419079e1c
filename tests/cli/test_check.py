import json

import pytest

from nibblelm._native import supported_kernels


def test_it_needs_no_torch(cli_process, tiny_artifact):
    done = cli_process(
        "check",
        tiny_artifact,
        "--fidelity-only",
        without=("torch", "executorch", "huggingface_hub"),
    )
    assert (done.status, done.err) == (0, "")
    assert "identical to chunked prefill" in done.out


@pytest.mark.parametrize("kernels", supported_kernels())
def test_json_has_the_kernels_and_each_kl(cli, tiny_artifact, monkeypatch, kernels):
    monkeypatch.setenv("NIBBLELM_KERNELS", kernels)
    done = cli(
        "check", tiny_artifact, "--json", "--fidelity-only", "--max-probes", 2, "--skip-checksums"
    )
    report = json.loads(done.out)
    assert (done.status, report["passed"], report["kernels"]) == (0, True, kernels)
    assert [probe["name"] for probe in report["probes"]] == ["prose", "technical"]
    assert all(probe["simulation_kl"] < probe["float_kl"] for probe in report["probes"])
    assert "checksums" not in [verdict["name"] for verdict in report["verdicts"]]


def test_a_failure_has_status_1_and_says_what_to_try(cli, tiny_artifact):
    done = cli("check", tiny_artifact, "--max-kl", 0.001, "--json")
    assert (done.status, json.loads(done.out)["passed"]) == (1, False)
    assert "from the float model, limit 0.001" in done.err
    assert "more bits" in done.err


def test_bad_arguments_are_refused(cli, tiny_artifact, tmp_path):
    cli("check", tmp_path / "absent.pte").assert_refused("absent.pte", "does not exist")
    cli("check", tiny_artifact, "--max-kl", "nan").assert_refused("--max-kl", status=2)
    cli("check", tiny_artifact, "--max-probes", 0).assert_refused("--max-probes", status=2)
