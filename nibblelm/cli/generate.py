"""Continue a prompt, as raw text."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nibblelm.cli import flags, inputs, profile, target
from nibblelm.cli.output import megabytes, notify, print_json, show, table

if TYPE_CHECKING:
    from nibblelm.runtime.completion import Completion
    from nibblelm.runtime.model import Model

USAGE = "TARGET [options]"
EXAMPLES = """\
  nibblelm generate smol.pte --prompt "The capital of France is"
  nibblelm generate smol.pte --prompt "1, 2, 3," --temperature 0 --stop " 10"
  nibblelm generate smol.pte --num-samples 3 --seed 0 --json
"""
DEFAULT_PROMPT = "Hello, my name is"


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help=f"piped text follows it (default: {DEFAULT_PROMPT!r})")
    add("--num-samples", type=flags.positive, default=1, metavar="N", help="continue it N times")
    flags.add_json(parser, "each completion")
    flags.add_sampling(parser, temperature=0.8, top_k=200)
    profile.add_flag(parser)
    target.add_prompt_cache(parser)
    target.add_arguments(parser)


def run(args: Namespace) -> None:
    options = flags.sampling_options(args)
    prompt = inputs.with_piped_text(args.prompt)
    args.prompt = DEFAULT_PROMPT if prompt is None else prompt
    model = target.load(args)
    with profile.reporting(args, model):
        completions = [print_sample(model, args, options, n) for n in range(args.num_samples)]
    notify(f"\n{table(figures(model, completions))}")
    is_cut = any(done.finish_reason == "length" for done in completions)
    if is_cut and options.keys() & {"json_schema", "regex"}:
        notify("The text was cut short of a match by --max-new-tokens or --context.")


def print_sample(model: Model, args: Namespace, options: dict[str, Any], number: int) -> Completion:
    if args.seed is not None:
        options = options | {"seed": args.seed + number}
    if not args.json:
        return print_stream(model, args.prompt, options)
    completion = model.generate(args.prompt, **options)
    print_json(completion)
    return completion


def print_stream(model: Model, prompt: str, options: dict[str, Any]) -> Completion:
    stream = model.stream(prompt, **options)
    if sys.stdout.isatty():
        show(prompt, end="")
    try:
        for piece, is_reasoning in stream.parts():
            (notify if is_reasoning else show)(piece, end="")
    finally:
        show()
    return stream.completion


def figures(model: Model, completions: list[Completion]) -> Iterator[tuple[str, str]]:
    from nibblelm.verify import speed

    first = completions[0]  # later samples find the prompt in the cache
    for label, probability in (first.choices or {}).items():
        yield repr(label), f"{probability:.1%}"
    yield "First token", f"{first.timings.first_token_seconds * 1e3:,.1f} ms"
    yield "Prefill", str(speed.prefill_rate(first))
    decode = speed.decode_rate(completions)
    if decode.tokens:
        yield "Decode", str(decode)
    if model.drafts and model.drafts.drafted:  # tokens then share a reading of the weights
        yield "Drafts", f"{model.drafts.accepted:,} of {model.drafts.drafted:,} tokens accepted"
    elif decode.tokens:
        bandwidth = decode.per_second * speed.weight_bytes_per_token(model.manifest)
        yield "Bandwidth", f"{bandwidth / 1e9:,.1f} GB/s of weights"
    yield "Peak memory", megabytes(speed.peak_memory())
    yield "Kernels", f"{model.kernels}, threads: {model.threads}"
