"""--eager and --device."""

import json

import pytest
import torch

from nibblelm.checkpoints import download

GREEDY = ("--max-new-tokens", 6, "--temperature", 0, "--threads", 1)


@pytest.mark.parametrize("command", ["generate", "chat", "batch"])
def test_eager_writes_what_an_unquantized_export_does(
    cli, command, tiny_checkpoint, tiny_float_artifact, tmp_path
):
    (tmp_path / "prompts.txt").write_text("Once upon\nThe capital of\n")
    rest = [tmp_path / "prompts.txt"] if command == "batch" else ["--prompt", "Once upon"]

    def texts(*target):
        status, out, err = cli(command, *target, *rest, *GREEDY, "--json", "--profile")
        assert status == 0, err
        return [json.loads(line)["text"] for line in out.splitlines()]

    expected = texts(tiny_float_artifact)
    assert texts(tiny_checkpoint, "--eager", "--device", "cpu") == expected
    assert any(expected)


def test_eager_is_the_float_reference(cli, tiny_checkpoint, tmp_path):
    (tmp_path / "text.txt").write_text("Once upon a time there was a dog. " * 20)
    flags = ("--text", tmp_path / "text.txt", "--chunk-size", 48, "--threads", 1, "--dtype", "half")
    status, out, err = cli(
        "eval", tiny_checkpoint, "--eager", "--reference", tiny_checkpoint, *flags, "--json"
    )
    assert status == 0, err
    assert json.loads(out)["text"]["reference"]["kl"] < 1e-6
    assert "--dtype has no effect" in err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("generate m.pte --eager", "not an exported file"),
        ("chat smollm2 --pte-path m.pte --eager", "not an exported file"),
        ("chat smollm2 --aoti-package-path m.pt2 --eager", "not an exported file"),
        ("generate smollm2 --eager --quantize int8", "--quantize"),
        ("generate smollm2 --eager --calibrate off", "--calibrate"),
        ("generate --eager", "MODEL"),
        ("generate smollm2 --pte-path m.pte --device mps", "kernels are for the CPU"),
        ("generate smollm2 --device xpu", "cpu, cuda, cuda:N, mps or fast"),
    ],
)
def test_flags_that_cannot_apply_are_refused(cli, argv, cause):
    cli(*argv.split()).assert_refused(cause, status=2)


@pytest.mark.parametrize(
    "argv",
    [
        "generate smollm2 --eager",
        "generate smollm2",
        "export smollm2 --output-pte-path m.pte",
        "eval hf:owner/repo/m.pte --text text.txt --reference smollm2",
    ],
)
def test_an_absent_device_is_refused_before_any_download(cli, argv, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(download, "hf_hub_download", lambda *_, **__: pytest.fail("downloaded"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (tmp_path / "text.txt").write_text("Some text.")
    cli(*argv.split(), "--device", "cuda").assert_refused("no device 'cuda'")
