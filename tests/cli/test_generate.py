import json
import sys

import pytest

import nibblelm

EXPORT_ONLY = ("torch", "torchao", "executorch", "transformers")
FIGURES = ["First token", "Prefill", "Decode", "Bandwidth", "Peak memory", "Kernels"]
SHORT = ("--max-new-tokens", 12, "--seed", 0)


def test_a_new_process_needs_no_torch_and_prints_only_its_figures(cli_process, tiny_artifact):
    status, out, err = cli_process("generate", tiny_artifact, *SHORT, without=EXPORT_ONLY)
    expected = nibblelm.load(tiny_artifact).generate(
        "Hello, my name is", max_new_tokens=12, temperature=0.8, top_k=200, seed=0
    )
    assert status == 0
    assert out.splitlines() == f"{expected.text}\n".splitlines()
    assert [line.split("  ")[0] for line in err.strip().splitlines()] == FIGURES


@pytest.mark.real_model
def test_five_unseeded_processes_differ(cli_process, tiny_artifact):
    outcomes = [cli_process("generate", tiny_artifact, "--num-samples", 3) for _ in range(5)]
    assert len({outcome.out for outcome in outcomes}) == 5


def test_peak_memory_is_not_the_parents(cli_process, tiny_artifact):
    ballast = b"x" * 300_000_000
    err = cli_process("generate", tiny_artifact, *SHORT).err
    megabytes = float(err.split("Peak memory")[1].split()[0].replace(",", ""))
    assert 10 < megabytes < len(ballast) / 2e6


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.4},
        {"repetition_penalty": 0.2},
        {"seed": 7},
        {"max_new_tokens": 2},
    ],
    ids=str,
)
def test_each_sampling_flag_reaches_the_model(cli, tiny_artifact, option):
    base = {"max_new_tokens": 24, "temperature": 0.8, "top_k": 200, "seed": 0}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (base | option).items()]
    row = json.loads(cli("generate", tiny_artifact, "--prompt", "Once", "--json", *flags).out)
    model = nibblelm.load(tiny_artifact)
    assert row["token_ids"] == list(model.generate("Once", **base | option).token_ids)
    assert row["token_ids"] != list(model.generate("Once", **base).token_ids)


def test_stop_may_be_repeated(cli, tiny_artifact):
    text = json.loads(cli("generate", tiny_artifact, *SHORT, "--json").out)["text"]
    stop = text[4:7]
    out = cli("generate", tiny_artifact, *SHORT, f"--stop={stop}", "--stop=never said").out
    assert out == text[: text.index(stop)] + "\n"


def test_seeded_samples_differ_and_repeat(cli, tiny_artifact):
    def samples():
        out = cli("generate", tiny_artifact, *SHORT, "--num-samples", 3, "--json").out
        return [json.loads(line)["text"] for line in out.splitlines()]

    assert len(set(samples())) == 3
    assert samples() == samples()


def test_the_prompt_is_echoed_only_to_a_terminal(cli, tiny_artifact, monkeypatch):
    argv = ("generate", tiny_artifact, "--prompt", "Once upon", *SHORT)
    piped = cli(*argv).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert cli(*argv).out == f"Once upon{piped}"


@pytest.mark.parametrize("beside", [["no/such-model"], ["--checkpoint-path", "absent.pth"]])
def test_a_model_beside_pte_path_is_not_opened(cli, tiny_artifact, beside):
    status, out, _ = cli("generate", *beside, "--pte-path", tiny_artifact, *SHORT)
    assert (status, out) == (0, cli("generate", tiny_artifact, *SHORT).out)


def test_one_token_has_no_decode_rate(cli, tiny_artifact):
    status, _, err = cli("generate", tiny_artifact, "--max-new-tokens", 1)
    assert status == 0
    assert "Prefill" in err
    assert "Decode" not in err


def test_a_prompt_longer_than_the_context_is_refused(cli, tiny_artifact):
    outcome = cli("generate", tiny_artifact, "--context", 64, "--prompt", "girl " * 100)
    outcome.assert_refused("prompt", "context", 64)


def test_text_outside_the_locale_is_escaped(cli, cli_process, tiny_artifact, monkeypatch):
    argv = ("generate", tiny_artifact, "--num-samples", 3, "--seed", 0)
    assert not cli(*argv).out.isascii()
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    status, out, _ = cli_process(*argv)
    assert (status, out.isascii()) == (0, True)
