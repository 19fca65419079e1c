"""From a checkpoint and a recipe to quantized weights, with or without calibration."""

import os
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.artifact.manifest import Calibration
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.calibration_text import read_tokens, sample_tokens
from nibblelm.export.fused import FUSED
from nibblelm.export.size_budget import spare_bytes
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
    spare = spare_bytes(checkpoint, recipe, plan, backend, context, user_probes)
    store = WeightStore(checkpoint.spec, folder)
    if not _calibrates(recipe, plan, calibrate):
        store.save_all(RoundedWeights(checkpoint, plan, backend.scales), progress)
        return QuantizedModel(checkpoint, recipe, plan, store)

    if calibrate == "auto":
        origin, tokens = "sampled", _sample(checkpoint, folder / "sampler.pte", progress)
    else:
        origin, tokens = "file", read_tokens(checkpoint, Path(calibrate))
    rotated = RotatedWeights(checkpoint)
    if spare:
        losses = estimate_losses(rotated, tokens, progress, device)
        plan = spend(spare, plan, checkpoint.spec, losses, backend.storage)
    Calibrator(rotated, plan, backend.scales, device).fill(store, tokens, progress)
    return QuantizedModel(checkpoint, recipe, plan, store, Calibration(origin, tokens.numel()))


def _calibrates(recipe: Recipe, plan: dict[str, Format], calibrate: object) -> bool:
    would_gain = any(format.needs_calibration for format in plan.values())
    if calibrate == "off" and recipe.has_budget and would_gain:
        raise NibbleError(
            "The quality preset and --max-size measure which layers are sensitive, "
            "so they cannot go with --calibrate off."
        )
    if calibrate not in ("auto", "off") and not would_gain:
        raise NibbleError(
            "Calibration serves 4-bit weights, and this recipe has none. Drop --calibrate."
        )
    return would_gain and calibrate != "off"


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
