import subprocess
import sys
from typing import NamedTuple

import pytest

from nibblelm.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def assert_refused(self, *causes, status=1):
        assert (self.status, self.out) == (status, "")
        assert "Traceback" not in self.err and "unexpected error" not in self.err
        message = self.err.splitlines()[-1] if status == 2 else self.err
        for cause in causes:
            assert str(cause) in message


@pytest.fixture
def cli(capfd):
    """Run a command in this process. What native code writes is captured too."""

    def run(*argv):
        capfd.readouterr()
        try:
            status = main([str(word) for word in argv])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture
def cli_process():
    """Run a command in a new process, in which the packages in `without` cannot be imported."""

    def run(*argv, without=(), stdout=subprocess.PIPE):
        script = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({without!r}));"
            "runpy.run_module('nibblelm', run_name='__main__')"
        )
        done = subprocess.run(
            [sys.executable, "-c", script, *map(str, argv)],
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            timeout=300,
        )
        return Outcome(done.returncode, done.stdout or "", done.stderr)

    return run
