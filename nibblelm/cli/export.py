"""Quantize a model and write it as one self-contained file."""

import logging
import sys
import warnings
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec
from pathlib import Path

from nibblelm.cli import flags
from nibblelm.cli.output import progress_bars, table
from nibblelm.errors import NibbleError

EXAMPLES = """\
  nibblelm export HuggingFaceTB/SmolLM2-135M-Instruct --output-pte-path smol.pte
  nibblelm export ./my-model --quantize int8 --output-pte-path my-model.pte
  nibblelm export --checkpoint-path stories15M.pt --quantize mobile.json --output-pte-path m.pte
"""

EXPORT_EXTRA = ("torch", "executorch", "torchao", "flatbuffers", "safetensors")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="an alias, a Hugging Face id or a folder")
    add("--output-pte-path", type=Path, required=True, metavar="FILE", help="the file to write")
    add(
        "--quantize",
        "--quant",
        metavar="RECIPE",
        help="int4 (the default), int8, none, or torchchat's JSON, inline or in a file",
    )
    add("--dtype", help="fp32, fp16 or bf16, for what stays in float (default: the checkpoint's)")
    add("--calibrate", choices=["off"], default="off", help="off rounds to the nearest code")
    add("--backend", choices=["fused"], default="fused", help="the operators that the file uses")
    add("--max-seq-length", type=flags.positive, metavar="N", help="the file's default context")
    flags.add_device(parser)
    flags.add_source(parser)


def run(args: Namespace) -> None:
    source = flags.model_source(args)
    if missing := [package for package in EXPORT_EXTRA if find_spec(package) is None]:
        raise NibbleError(
            f"exporting needs {', '.join(missing)}. Install nibblelm with its `export` extra: "
            "in its source folder, pip install '.[export]'"
        )
    hide_library_notices()

    from nibblelm.cli.summary import summary
    from nibblelm.export import export_model

    with progress_bars() as progress:
        manifest = export_model(
            source,
            args.output_pte_path,
            quantize=args.quantize,
            dtype=args.dtype,
            calibrate=args.calibrate,
            backend=args.backend,
            max_seq_length=args.max_seq_length,
            progress=progress,
        )
    print(f"\n{table(summary(args.output_pte_path, manifest))}", file=sys.stderr)


def hide_library_notices() -> None:
    """What torch, torchao and ExecuTorch say about each other on every run. No user can mend it."""
    logging.getLogger("torchao").setLevel(logging.ERROR)  # its CUDA kernels do not load on a CPU
    logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)  # torchao uses an old API
    warnings.filterwarnings("ignore", message=".*LeafSpec", category=FutureWarning)
