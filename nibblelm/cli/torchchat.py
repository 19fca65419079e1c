"""The commands and flags of torchchat that we lack, each answered with what to use in its place."""

from argparse import SUPPRESS, Action, ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from nibblelm.cli.output import notify

REFUSED = {
    "--gui": "run `nibblelm server`, and open the address that it prints",
    "--chat": "use the command `nibblelm chat`",
    "--dso-path": "export a .pt2, and give --aoti-package-path",
    "--output-dso-path": "use --output-aoti-package-path",
    "--snapshot-path --quantized-state-path": "export a .pte, and give --pte-path",
    "--output-snapshot-path": "use --output-pte-path",
    "--dcp-dir": "merge the shards into one file, and give --checkpoint-path",
    "--params-table": "give the model's params.json with --params-path",
    "--draft-checkpoint-path --draft-quantize --speculate-k": "name the small model with --draft",
    "--distributed --pp --pipeline-parallel --tp --tensor-parallel --chpt-from": (
        "a model runs in one process, on as many cores as --threads says"
    ),
    "--image-prompts --modality": "models read only text, so leave it out",
    "--attention-backend": "each back end has one attention kernel, so leave it out",
    "--accumulate-tokens": "text is printed as it comes, so leave it out",
    "--max-seq-length": "it belongs to `export`; to run a model, use --context",
    "--seed": "this command has no use for a seed, so leave it out",
    "--profile": "use it with `generate`, `chat` or `batch`",
}
# These ask for nothing that would change the result, so the command goes on.
NEEDLESS = {
    "--compile --compile-prefill --max-autotune": "an exported model runs compiled kernels anyway",
    "--dynamic-shapes": "every export takes prompts of any length",
    "--sequential-prefill": "prompts are always read in chunks",
    "--is-chat-model": "the model's chat template decides that",
    "-v --verbose": "all that there is to report goes to stderr anyway",
}


class _Refuse(Action):
    def __call__(
        self, parser: ArgumentParser, args: Namespace, values: Any, flag: str | None = None
    ) -> None:
        parser.error(f"{flag} is not supported: {self.const}")


class _Report(Action):
    def __call__(
        self, parser: ArgumentParser, args: Namespace, values: Any, flag: str | None = None
    ) -> None:
        notify(f"{flag} has no effect: {self.const}.")


def add_flags(parser: ArgumentParser, argv: Sequence[str]) -> None:
    """Add those that were typed, hidden from --help. Adding them all would slow every start."""
    typed = {word.partition("=")[0] for word in argv}
    add = partial(parser.add_argument, dest=SUPPRESS, help=SUPPRESS)
    for table, action, nargs in ((REFUSED, _Refuse, "*"), (NEEDLESS, _Report, 0)):
        for names, answer in table.items():
            for name in typed.intersection(names.split()):
                with suppress(ArgumentError):  # a flag of the command's own has the name
                    add(name, action=action, nargs=nargs, const=answer)


def parse(parser: ArgumentParser, argv: Sequence[str]) -> Namespace:
    """As `parse_args`, but for the two habits that no hidden flag can catch."""
    if argv and argv[0] == "browser":
        parser.error(f"browser is not supported: {REFUSED['--gui']}")
    args, unknown = parser.parse_known_args(argv)
    if unknown and argv[argv.index(unknown[0]) - 1] == "--profile" and unknown[0][:1] != "-":
        args.parser.error("--profile takes no file: it prints its table to stderr")
    if unknown:
        args.parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args
