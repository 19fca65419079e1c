import io
import re
import sys
from pathlib import Path

import pytest

import nibblelm.cli
from nibblelm.cli.output import progress_bars, table

RETITLE = "a\x1b]0;title\x07\x9b2J\rb"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_models_escape_sequence_reaches_a_pipe_but_no_terminal(
    cli, tiny_artifact, monkeypatch, command
):
    line = command, tiny_artifact, "--prompt", "Hi", "--regex", r"a\x1b\]0;title\x07\x9b2J\rb"
    assert cli(*line).out == RETITLE + "\n"
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    cli(*line)
    assert screen.getvalue().endswith(r"a\x1b]0;title\x07\x9b2Jb" + "\n")


def test_a_message_is_defused_too(cli, monkeypatch):
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    cli("inspect", f"{RETITLE}.pte")
    assert r"a\x1b]0;title" in screen.getvalue() and "\x1b" not in screen.getvalue()


def test_a_value_cannot_add_a_row_to_a_table():
    assert table([("Model", "x\nCheck  passed")]) == r"Model  x\x0aCheck  passed"


def test_no_command_prints_by_itself():
    modules = list(Path(nibblelm.cli.__file__).parent.glob("*.py"))
    assert len(modules) > len(nibblelm.cli.COMMANDS)
    assert [
        path.name for path in modules if re.search(r"(?<![.\w])print\(", path.read_text())
    ] == []


@pytest.mark.parametrize(("options", "lines"), [({}, 1), ({"log_seconds": 0}, 4)])
def test_a_log_can_show_the_time_left_before_a_stage_ends(capsys, options, lines):
    with progress_bars(**options) as progress:
        assert list(progress(3, "Working")) == [0, 1, 2]
    assert capsys.readouterr().err.count("left:") == lines
