"""The `nibblelm` command.

A command is a module named in `COMMANDS`, with a docstring (its help), `USAGE`, `EXAMPLES`,
`add_arguments(parser)`, `run(args)` and perhaps `ALIASES`. Every one is imported for
`nibblelm --help`, so each imports what is slow inside `run`.
"""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import nibblelm
from nibblelm.cli import inputs, torchchat
from nibblelm.cli.flags import UsageError
from nibblelm.cli.output import notify, show
from nibblelm.errors import NibbleError

COMMANDS = (
    "export",
    "generate",
    "chat",
    "batch",
    "server",
    "check",
    "eval",
    "inspect",
    "bench",
    "download",
    "list",
    "where",
    "remove",
)

DESCRIPTION = "Quantize a language model to one small file, and run it fast on a CPU."
EXAMPLES = """\
  nibblelm chat smollm2
  nibblelm export HuggingFaceTB/SmolLM2-135M-Instruct --output-pte-path smol.pte
  nibblelm generate smol.pte --prompt "The capital of France is"
"""


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status. Wrong usage exits with 2, as argparse does."""
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # whoever started us has closed it
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115, PTH123
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return fail("interrupted")


def _run(argv: Sequence[str]) -> int:
    parser = build_parser(argv)
    if not argv:
        parser.exit(2, parser.format_help())
    args = torchchat.parse(parser, argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model may write what a locale cannot
    # SIGTERM unwinds like Ctrl-C, so that a file being written is cleaned up.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        inputs.protect(args)
        args.run(args)
        sys.stdout.flush()
    except UsageError as error:
        args.parser.error(str(error))
    except NibbleError as error:
        return fail(str(error))
    except BrokenPipeError:
        return fail("stopped, because the reader of the output closed it")
    except OSError as error:
        return fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        return fail("out of memory. Try a smaller context, batch or model.")
    except ImportError as error:  # also how a library fails that finds no memory to load into
        return fail(f"cannot load {error.name or 'a library'}: {str(error).strip()}")
    except UnicodeEncodeError as error:
        return fail(f"{error.object!a} cannot be written in {error.encoding}. Use another name.")
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return fail(f"unexpected error: {error!r}. PYTHONDEVMODE=1 shows where it arose.")
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0


def build_parser(argv: Sequence[str] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="nibblelm",
        description=DESCRIPTION,
        epilog=f"examples:\n{EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Once a command is named, the others would only slow its start.
    for name in argv[:1] if argv and argv[0] in COMMANDS else COMMANDS:
        module = import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name,
            aliases=getattr(module, "ALIASES", ()),
            usage=f"%(prog)s {module.USAGE}",  # argparse's own would bury an error under every flag
            help=module.__doc__,
            description=module.__doc__,
            epilog=f"examples:\n{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # or each new flag could break a script that shortens an old one
        )
        module.add_arguments(command)
        torchchat.add_flags(command, argv)
        command.set_defaults(run=module.run, parser=command)
    return parser


class _Version(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        show(f"nibblelm {nibblelm.__version__}")
        parser.exit()


def fail(message: str) -> int:
    try:
        sys.stdout.flush()
    except OSError:  # a closed pipe or a full disk, of which Python would complain again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    notify(f"nibblelm: {message}")
    return 1
