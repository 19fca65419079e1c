"""From a checkpoint and a recipe to quantized weights, with or without calibration."""

import os
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.artifact.manifest import Calibration
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.calibration_text import read_tokens, sample_tokens
from nibblelm.export.fused import FUSED
from nibblelm.export.size_budget import file_bytes, spare_bytes
from nibblelm.export.trained_grids import KeptWeights, TrainedGrids
from nibblelm.export.writing import QuantizedModel, write_artifact
from nibblelm.models.device import CPU
from nibblelm.progress import Progress, silent
from nibblelm.quant.budget import spend
from nibblelm.quant.calibration import Calibrator
from nibblelm.quant.plan import Format, for_rotated_model, nearest_recipe, plan_formats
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
    further_bytes: int,
    folder: Path,
    progress: Progress,
    device: torch.device = CPU,
) -> QuantizedModel:
    """The weights are kept in `folder`, which must outlive the result.

    A budget leaves room for `further_bytes`, beyond what every file holds.
    """
    spec, trained = checkpoint.spec, TrainedGrids.survey(checkpoint, backend, progress)
    own_plans = trained.own_plans(recipe) if recipe.is_default else []
    plans = own_plans or [plan_formats(recipe, spec, checkpoint.dtype, backend.storage)]
    plan = plans[0]
    if (most := recipe.max_size_mb) and (
        file_bytes(checkpoint, plan, backend, context, further_bytes) > most * 1e6
    ):
        plan = plans[-1]
    store, kept = WeightStore(spec, folder), trained.kept_by(plan)
    carries_over = trained.carries_over(plan)
    if calibrates := not carries_over and _calibrates(recipe, plan, calibrate):
        plan = for_rotated_model(plan, spec, backend.storage)
    spare = spare_bytes(checkpoint, recipe, plan, backend, context, further_bytes)
    calibration, notes = None, list[str]()

    if carries_over:
        # Nothing is measured, so a budget widens the smallest of the other matrices first.
        plan = spend(spare, plan, spec, dict.fromkeys(plan.keys() - kept, 1.0), backend.storage)
        kept = trained.kept_by(plan)
        weights = KeptWeights(checkpoint, plan, backend.scales, backend, kept)
        store.save_all(weights, progress)
        notes = [*trained.why_uncalibrated(plan, calibrate), *weights.notes()]
    elif calibrates:
        plan, calibration = _calibrate(
            checkpoint, plan, backend, spare, calibrate, store, progress, device
        )
    else:
        store.save_all(RoundedWeights(checkpoint, plan, backend.scales), progress)

    return QuantizedModel(
        checkpoint,
        nearest_recipe(recipe, plan, spec) if own_plans else recipe,
        plan,
        replace(store, unsaved=KeptWeights(checkpoint, plan, backend.scales, backend, kept)),
        calibration,
        kept,
        is_own_recipe=recipe.is_default if trained.grids else None,
        notes=(*notes, *trained.losses(plan, kept, recipe)),
    )


def _calibrate(
    checkpoint: Checkpoint,
    plan: dict[str, Format],
    backend: Backend,
    spare: int,
    calibrate: str | os.PathLike[str],
    store: WeightStore,
    progress: Progress,
    device: torch.device,
) -> tuple[dict[str, Format], Calibration]:
    """Fills `store`. The plan comes back with `spare` bytes spent."""
    if calibrate == "auto":
        origin, tokens = "sampled", _sample(checkpoint, store.folder / "sampler.pte", progress)
    else:
        origin, tokens = "file", read_tokens(checkpoint, Path(calibrate))
    rotated = RotatedWeights(checkpoint)
    if spare:
        losses = estimate_losses(rotated, tokens, progress, device)
        plan = spend(spare, plan, checkpoint.spec, losses, backend.storage)
    Calibrator(rotated, plan, backend.scales, device).fill(store, tokens, progress)
    return plan, Calibration(origin, tokens.numel())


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
