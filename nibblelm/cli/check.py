"""Test that an exported file is intact, is computed right here, and is not gibberish."""

from argparse import ArgumentParser, Namespace

from nibblelm.cli import flags, target
from nibblelm.cli.output import counter, print_json, show, table
from nibblelm.errors import NibbleError

USAGE = "ARTIFACT [options]"
EXAMPLES = """\
  nibblelm check smol.pte
  nibblelm check smol.pte --max-kl 0.15 --json
"""


def add_arguments(parser: ArgumentParser) -> None:
    target.add_artifact(parser)
    add = parser.add_argument
    add(
        "--max-kl",
        type=flags.nats,
        metavar="KL",
        help="the most KL from the float model (default: 1, which passes plain 4-bit rounding)",
    )
    add("--max-probes", type=flags.positive, metavar="N", help="replay only the first N probes")
    add("--skip-checksums", action="store_true", help="do not hash the program")
    flags.add_threads(parser)
    flags.add_json(parser, "the verdicts and each probe's figures")


def run(args: Namespace) -> None:
    from dataclasses import asdict

    from nibblelm.verify.check import check_artifact

    report = check_artifact(
        target.artifact(args.artifact, args),
        max_kl=args.max_kl,
        max_probes=args.max_probes,
        checksums=not args.skip_checksums,
        threads=args.threads,
        progress=counter,
    )
    if args.json:
        print_json({"passed": not report.failures, **asdict(report)})
    else:
        rows = [
            (
                verdict.name.capitalize(),
                f"{'ok' if verdict.passed else 'FAILED'}: {verdict.finding}",
            )
            for verdict in report.verdicts
        ]
        if report.kernels:
            rows.append(("Kernels", report.kernels))
        show(table(rows))
    if failures := report.failures:
        findings = "".join(f"  {verdict.name}: {verdict.finding}\n" for verdict in failures)
        # Verdicts run from causes to symptoms, so the first one's remedy is the one to try.
        raise NibbleError(f"the file failed its check.\n{findings}{failures[0].remedy}")
