"""From a checkpoint and a recipe to quantized weights, with or without calibration."""

import math
import os
import zlib
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.artifact.manifest import Calibration
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.calibration_text import read_tokens, sample_tokens
from nibblelm.export.fused import FUSED
from nibblelm.export.writing import QuantizedModel, write_artifact
from nibblelm.models.device import CPU
from nibblelm.progress import Progress, silent
from nibblelm.quant.budget import spend
from nibblelm.quant.calibration import Calibrator
from nibblelm.quant.plan import Format, plan_formats
from nibblelm.quant.recipe import Recipe, parse_recipe
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.rounding import RoundedWeights
from nibblelm.quant.sensitivity import estimate_losses
from nibblelm.quant.store import WeightStore

# Upper bounds on what a file holds beside its weights.
_FIXED_BYTES = 100_000  # the manifest and the standard probes
_PROBE_BYTES = 30_000


def quantize_model(
    checkpoint: Checkpoint,
    recipe: Recipe,
    backend: Backend,
    context: int,
    calibrate: str | os.PathLike[str],
    user_probes: int,
    folder: Path,
    progress: Progress,
    device: torch.device = CPU,
) -> QuantizedModel:
    """The weights are kept in `folder`, which must outlive the result."""
    plan = plan_formats(recipe, checkpoint.spec, checkpoint.dtype, backend.storage)
    store = WeightStore(checkpoint.spec, folder)
    spare_bytes = _spare_bytes(checkpoint, recipe, plan, backend, context, user_probes)
    has_int4 = any(format.encoding == "int4" for format in plan.values())

    if calibrate == "off" and recipe.has_budget and has_int4:
        raise NibbleError(
            "The quality preset and --max-size measure which layers are sensitive, "
            "so they cannot go with --calibrate off."
        )
    if calibrate not in ("auto", "off") and not has_int4:
        raise NibbleError(
            "Calibration serves 4-bit weights, and this recipe has none. Drop --calibrate."
        )
    if calibrate == "off" or not has_int4:
        store.save_all(RoundedWeights(checkpoint, plan, backend.scales), progress)
        return QuantizedModel(checkpoint, recipe, plan, store)

    if calibrate == "auto":
        origin, tokens = "sampled", _sample(checkpoint, folder / "sampler.pte", progress)
    else:
        origin, tokens = "file", read_tokens(checkpoint, Path(calibrate))
    rotated = RotatedWeights(checkpoint)
    if spare_bytes:
        losses = estimate_losses(rotated, tokens, progress, device)
        plan = spend(spare_bytes, plan, checkpoint.spec, losses, backend.storage)
    Calibrator(rotated, plan, backend.scales, device).fill(store, tokens, progress)
    return QuantizedModel(checkpoint, recipe, plan, store, Calibration(origin, tokens.numel()))


def _sample(checkpoint: Checkpoint, path: Path, progress: Progress) -> Tensor:
    """Sample through an int8 artifact, which is nearly the float model and many times faster."""
    recipe = parse_recipe("int8")
    plan = plan_formats(recipe, checkpoint.spec, checkpoint.dtype)
    model = QuantizedModel(checkpoint, recipe, plan, RoundedWeights(checkpoint, plan, FUSED.scales))
    for _ in progress(1, "Building an int8 sampler"):
        write_artifact(path, model, FUSED, checkpoint.spec.context, {}, silent)
    tokens = sample_tokens(checkpoint, path, progress)
    path.unlink()
    return tokens


def _spare_bytes(
    checkpoint: Checkpoint,
    recipe: Recipe,
    plan: dict[str, Format],
    backend: Backend,
    context: int,
    user_probes: int,
) -> int:
    """What the recipe's budget leaves over once `plan` is paid for."""
    spec, shapes = checkpoint.spec, checkpoint.spec.matrix_shapes()
    planned = sum(
        backend.storage.cost(spec, name, plan[name], shape) for name, shape in shapes.items()
    )
    if recipe.max_size_mb is None:
        weights = sum(rows * columns for rows, columns in shapes.values())
        return max(int((recipe.bits_per_weight or 0) * weights / 8) - planned, 0)

    layer = checkpoint.layer(0)
    biases = sum(
        linear.bias.nbytes for linear in layer.linears().values() if linear.bias is not None
    )
    gains = (layer.attention_norm, layer.ffn_norm, layer.q_norm, layer.k_norm)
    least = (
        planned
        + backend.overhead_bytes(spec, context)
        + spec.n_layers * (sum(gain.nbytes for gain in gains if gain is not None) + biases)
        + (2 * Format("fp16").stored_bytes(spec.dim, spec.dim) if spec.tied else 0)
        + len(zlib.compress(checkpoint.tokenizer_file))
        + _FIXED_BYTES
        + user_probes * _PROBE_BYTES
    )
    if least > recipe.max_size_mb * 1e6:
        raise NibbleError(
            f"--max-size is {recipe.max_size_mb:g} MB, but this recipe needs "
            f"{math.ceil(least / 1e4) / 100:,.2f} MB for {checkpoint.name}. "
            "Raise it, or choose larger groups or a smaller model."
        )
    return int(recipe.max_size_mb * 1e6) - least
