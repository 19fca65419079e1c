"""The steps of an export, in order."""

import os
from pathlib import Path
from typing import Any

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.export.archive import append_members
from nibblelm.export.describe import describe
from nibblelm.export.fused import FUSED
from nibblelm.files import replacing
from nibblelm.models.checkpoint import Checkpoint, open_checkpoint
from nibblelm.models.source import ModelSource
from nibblelm.progress import Progress, silent
from nibblelm.quant.plan import plan_formats
from nibblelm.quant.recipe import parse_recipe
from nibblelm.quant.rounding import RoundedWeights
from nibblelm.runtime.manifest import Manifest

BACKENDS = {backend.name: backend for backend in (FUSED,)}
DEFAULT_CONTEXT_LIMIT = 8192


def export_model(
    model: str | os.PathLike[str] | ModelSource,
    output: str | os.PathLike[str],
    *,
    quantize: str | dict[str, Any] | Path | None = None,
    dtype: str | None = None,
    calibrate: str = "off",
    backend: str = "fused",
    max_seq_length: int | None = None,
    progress: Progress = silent,
) -> Manifest:
    """Quantize `model` and write it to `output`, which changes only if all goes well.

    The arguments are the `export` command's flags.
    """
    output = Path(output)
    source = model if isinstance(model, ModelSource) else ModelSource(os.fspath(model))
    recipe = parse_recipe(quantize, dtype)
    if backend not in BACKENDS:
        raise NibbleError(f"There is no back end {backend!r}. Choose from {', '.join(BACKENDS)}.")
    if calibrate != "off":
        raise NibbleError(f"calibrate must be 'off', not {calibrate!r}.")
    if output.is_dir():
        raise NibbleError(f"{output} is a folder. Name the file to write.")
    target = BACKENDS[backend]

    with replacing(output) as draft:
        checkpoint = open_checkpoint(source)
        context = _default_context(checkpoint, max_seq_length)
        plan = plan_formats(recipe, checkpoint.spec, checkpoint.dtype)
        weights = RoundedWeights(checkpoint, plan, target.scales)
        written = target.write_program(weights, draft, progress)
        manifest = describe(
            draft,
            written,
            backend=target,
            checkpoint=checkpoint,
            recipe=recipe,
            plan=plan,
            default_context=context,
        )
        members = {
            "manifest.json": msgspec.json.encode(manifest),
            "tokenizer": checkpoint.tokenizer_file,
        }
        append_members(draft, members)
    return manifest


def _default_context(checkpoint: Checkpoint, asked: int | None) -> int:
    longest = checkpoint.spec.context
    if asked is None:
        return min(longest, DEFAULT_CONTEXT_LIMIT)
    if not 1 <= asked <= longest:
        raise NibbleError(
            f"--max-seq-length is {asked:,}, but {checkpoint.name} takes 1 to {longest:,} tokens."
        )
    return asked
