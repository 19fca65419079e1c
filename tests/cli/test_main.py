import io
import os
import shlex
import signal
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from nibblelm.cli import COMMANDS, build_parser
from nibblelm.cli.output import progress_bars

HEAVY = ("torch", "numpy", "rich", "msgspec", "tokenizers", "huggingface_hub", "jinja2")
READERS = ["generate", "inspect", "bench"]


def test_help_imports_nothing_heavy(cli_process):
    status, out, err = cli_process("--help", without=HEAVY)
    assert (status, err) == (0, "")
    assert all(command in out for command in COMMANDS)


def test_no_command_shows_the_help(cli):
    assert cli() == (2, "", cli("--help").out)


def test_the_version_is_the_projects(cli):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert cli("--version") == (0, f"nibblelm {project['version']}\n", "")


def test_a_log_hears_of_each_stage_as_it_ends(capsys):
    with progress_bars() as progress:
        for stage in ("First", "Second"):
            list(progress(3, stage))
            [line] = capsys.readouterr().err.splitlines()
            assert line.startswith(stage) and "3/3" in line
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("argv", "count"),
    [
        ("check --fidelity-only", "Probe: 13 of 13"),
        ("bench --prefill 8 --decode 2 --repeats 2", "Prefill: 2 of 2"),
    ],
)
def test_only_a_terminal_sees_the_count(cli, tiny_artifact, monkeypatch, argv, count):
    argv = [*argv.split(), "--threads", 1, tiny_artifact]
    assert cli(*argv).err == ""
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert count in cli(*argv).err


def test_a_command_does_not_wait_for_the_others(cli_process):
    status, _, err = cli_process("generate", "--help", without=["nibblelm.cli.server", "logging"])
    assert (status, err) == (0, "")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_help_parse(cli, command):
    module = import_module(f"nibblelm.cli.{command}")
    assert module.EXAMPLES in cli(command, "--help").out
    for example in module.EXAMPLES.replace("\\\n", "").splitlines():
        _, *argv = shlex.split(example[example.index("nibblelm ") :].partition(" | ")[0])
        assert build_parser().parse_args(argv).run is module.run


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("talk", "COMMAND"),
        ("generate", "TARGET"),
        ("generate m.pte --threads 0", "--threads"),
        ("generate m.pte --max-new-tokens many", "--max-new-tokens"),
        ("generate m.pte --temperature nan", "temperature"),
        ("generate m.pte --device cuda", "cuda"),
        ("export --output-pte-path m.pte", "MODEL"),
        ("export smollm2", "--output-pte-path"),
    ],
)
def test_wrong_usage_exits_with_2(cli, argv, cause):
    outcome = cli(*argv.split())
    outcome.assert_refused(cause, status=2)
    assert len(outcome.err.splitlines()) == 2  # the usage and the cause


@pytest.mark.parametrize("command", READERS)
def test_a_missing_file_is_named(cli, command, tmp_path):
    cli(command, tmp_path / "absent.pte").assert_refused("absent.pte")


@pytest.mark.parametrize("command", READERS)
def test_a_truncated_file_is_named(cli, command, tiny_artifact, tmp_path):
    whole = tiny_artifact.read_bytes()
    (tmp_path / "half.pte").write_bytes(whole[: len(whole) // 2])
    cli(command, tmp_path / "half.pte").assert_refused("half.pte", "truncated")


@pytest.mark.parametrize("command", READERS)
def test_a_foreign_file_is_named(cli, command, tiny_checkpoint):
    path = tiny_checkpoint / "config.json"
    cli(command, path).assert_refused(path, "not ")


def test_a_closed_pipe_is_one_line(cli_process, tiny_artifact):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        outcome = cli_process("generate", tiny_artifact, stdout=pipe)
    outcome.assert_refused("closed")
    assert len(outcome.err.splitlines()) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/full")
def test_a_full_disk_behind_stdout_is_one_line(cli_process, tiny_artifact, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with open("/dev/full", "wb") as full:  # noqa: PTH123
        outcome = cli_process("inspect", tiny_artifact, stdout=full)
    outcome.assert_refused("No space left")
    assert len(outcome.err.splitlines()) == 1


@pytest.mark.parametrize("stream", ["stdin", "stdout", "stderr"])
def test_a_closed_stream_is_an_empty_one(cli, tiny_artifact, monkeypatch, stream):
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    monkeypatch.setattr(sys, stream, None)
    assert cli("chat", tiny_artifact).status == 0
    status, out, _ = cli("generate", tiny_artifact, "--max-new-tokens", 2)
    assert status == 0
    assert "First token" not in out


def test_ctrl_c_while_the_commands_are_imported_is_one_line(cli, monkeypatch):
    monkeypatch.setattr("nibblelm.cli.import_module", lambda _: signal.raise_signal(signal.SIGINT))
    cli("list").assert_refused("interrupted")
