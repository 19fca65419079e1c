"""Quantize a model and write it as one self-contained file."""

import os
from argparse import ArgumentParser, Namespace
from importlib import import_module
from pathlib import Path

from nibblelm.cli import flags
from nibblelm.cli.output import EXPORT_LOG_SECONDS, notify, progress_bars, table
from nibblelm.extras import EXPORTER, require_extra

USAGE = "MODEL (--output-pte-path FILE | --output-aoti-package-path FILE) [options]"
EXAMPLES = """\
  nibblelm export HuggingFaceTB/SmolLM2-135M-Instruct --output-pte-path smol.pte
  nibblelm export smollm2 --bits 4.5 --output-pte-path smol.pte
  nibblelm export smollm2 --max-size 90 --calibrate chats.jsonl --output-pte-path smol.pte
  nibblelm export smollm2 --backend xnnpack --output-pte-path phone.pte
  nibblelm export smollm2 --output-aoti-package-path smol.pt2
  nibblelm export ./my-model --quantize int8 --output-pte-path my-model.pte
  nibblelm export hf:OWNER/REPO/model-Q4_0.gguf --output-pte-path model.pte
  nibblelm export --checkpoint-path stories15M.pt --quantize mobile.json --output-pte-path m.pte
"""


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="an alias, a Hugging Face id, a folder or a GGUF")
    output = parser.add_mutually_exclusive_group(required=True).add_argument
    output("--output-pte-path", type=Path, metavar="FILE", help="the .pte to write")
    output(
        "--output-aoti-package-path",
        type=Path,
        metavar="FILE",
        help="or a .pt2, which runs in PyTorch on this kind of machine; needs a C++ compiler",
    )
    add("--name", metavar="TEXT", help="what the file calls the model (default: its id or folder)")
    add(
        "--quantize",
        "--quant",
        metavar="RECIPE",
        help="int4 (the default), quality, int8, none, or torchchat's JSON, inline or in a file",
    )
    add("--dtype", help="fp32, fp16 or bf16, for what stays in float (default: the checkpoint's)")
    add(
        "--bits",
        type=float,
        metavar="N",
        help="mix widths of 3 to 8 bits, for an average of N from 3.5 to 8, scales included",
    )
    add("--max-size", type=float, metavar="MB", help="mix widths, up to this size of file")
    add(
        "--calibrate",
        default="auto",
        metavar="auto|off|FILE",
        help="fit the rounding to text that the model samples (auto, the default) or to your text "
        "or JSON Lines; off is quick, and several times further from the float model",
    )
    add(
        "--calibration-tokens",
        type=flags.positive,
        metavar="N",
        help="how much text to calibrate on (default: by the model's size)",
    )
    add(
        "--backend",
        choices=["fused", "xnnpack"],
        help="fused (the default) is the fastest; xnnpack also runs in stock ExecuTorch phone apps",
    )
    add(
        "--max-seq-length",
        type=flags.positive,
        metavar="N",
        help="the file's default context; with xnnpack, also its longest (default there: 2,048)",
    )
    add(
        "--stop-token",
        action="append",
        metavar="TEXT",
        help="a token that ends a reply, in place of the checkpoint's; may be repeated",
    )
    flags.add_device(parser, "to calibrate")
    flags.add_template(parser)

    add = parser.add_argument_group("check", "The file gets its name once it passes.").add_argument
    add(
        "--probes",
        type=Path,
        action=flags.Once,
        metavar="FILE",
        help="your own texts, stored for `nibblelm check`",
    )
    add("--max-kl", type=flags.nats, metavar="KL", help="the most that it may differ from float")
    add("--no-check", dest="check", action="store_false", help="write the file unchecked")
    flags.add_source(parser)


def run(args: Namespace) -> None:
    source = flags.model_source(args)
    if args.output_pte_path:
        output, backend = args.output_pte_path, args.backend or "fused"
    elif args.backend:
        raise flags.UsageError("--backend chooses the kind of .pte, and does not apply to a .pt2")
    else:
        output, backend = args.output_aoti_package_path, "aoti"
    chat_template = flags.chat_template(args)
    prepare_to_export("exporting")

    from nibblelm.cli.summary import summary
    from nibblelm.export import export_model
    from nibblelm.export.pipeline import FLAWED_CHECKPOINT

    cautions: list[str] = []
    with progress_bars(EXPORT_LOG_SECONDS) as progress:
        manifest = export_model(
            source,
            output,
            name=args.name,
            quantize=args.quantize,
            dtype=args.dtype,
            bits=args.bits,
            max_size=args.max_size,
            calibrate=args.calibrate,
            calibration_tokens=args.calibration_tokens,
            device=args.device,
            backend=backend,
            max_seq_length=args.max_seq_length,
            chat_template=chat_template,
            template_args=dict(args.template_arg or ()),
            stop_tokens=args.stop_token,
            probes=args.probes,
            check=args.check,
            max_kl=args.max_kl,
            progress=progress,
            warn=cautions.append,
        )
    verdict = ("Check", "passed" if args.check else "skipped; `nibblelm check` runs it")
    if any(caution.startswith(FLAWED_CHECKPOINT) for caution in cautions):
        verdict = ("Check", "FAILED for a flaw of the checkpoint's own, as below")
    notify(f"\n{table([*summary(output, manifest), verdict])}")
    for caution in cautions:
        notify(f"\nWarning: {caution}")


def prepare_to_export(what: str) -> None:
    require_extra(what, "export", *EXPORTER)
    # PyTorch reads this as it loads. Without huge pages, a fifth of calibration is page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    with progress_bars() as progress:  # apart from the later bars, since a download comes between
        for _ in progress(1, "Loading PyTorch"):
            import_module("nibblelm.export")
