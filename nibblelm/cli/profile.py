"""The --profile flag of the generating commands."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from nibblelm.cli.output import notify, table

if TYPE_CHECKING:
    from nibblelm.runtime.model import Model
    from nibblelm.runtime.profile import Profile


def add_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--profile", action="store_true", help="show where a token's time goes")


@contextmanager
def reporting(args: Namespace, model: Model) -> Iterator[None]:
    """With --profile, measure the block and print the result after it."""
    if not args.profile:
        yield
        return

    from nibblelm.runtime.model import responder_of
    from nibblelm.runtime.profile import measuring

    with measuring(responder_of(model).engine) as profile:
        yield
    if profile.tokens:
        notify(f"\n{table(rows(profile))}")


def rows(profile: Profile) -> Iterator[tuple[str, str]]:
    yield "Profile", f"for each of {profile.tokens:,} prompt and new tokens"
    for name, seconds in [*profile.parts.items(), ("total", profile.total)]:
        yield name, f"{seconds / profile.tokens * 1e6:9,.1f} us  {seconds / profile.total:6.1%}"
