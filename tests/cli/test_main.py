import os
import shlex
from importlib import import_module

import pytest

from nibblelm.cli import COMMANDS, build_parser

HEAVY = ("torch", "numpy", "rich", "msgspec", "tokenizers", "huggingface_hub", "jinja2")
READERS = ["generate", "inspect", "bench"]


def test_help_imports_nothing_heavy(cli_process):
    status, out, err = cli_process("--help", without=HEAVY)
    assert (status, err) == (0, "")
    assert all(command in out for command in COMMANDS)


def test_a_command_does_not_wait_for_the_others(cli_process):
    status, _, err = cli_process("generate", "--help", without=["nibblelm.cli.server", "logging"])
    assert (status, err) == (0, "")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_examples_in_help_parse(cli, command):
    module = import_module(f"nibblelm.cli.{command}")
    assert module.EXAMPLES in cli(command, "--help").out
    for example in module.EXAMPLES.splitlines():
        _, *argv = shlex.split(example[example.index("nibblelm ") :].partition(" | ")[0])
        assert build_parser().parse_args(argv).run is module.run


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("", "COMMAND"),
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
    cli(*argv.split()).assert_refused(cause, status=2)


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
