"""From a checkpoint and a recipe to quantized weights, with or without calibration."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.artifact.manifest import Calibration
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.calibration_text import (
    CalibrationRequest,
    default_tokens,
    read_tokens,
    sample_tokens,
)
from nibblelm.export.fused import FUSED
from nibblelm.export.size_budget import Budget
from nibblelm.export.trained_grids import KeptWeights, TrainedGrids
from nibblelm.export.writing import QuantizedModel, write_artifact
from nibblelm.models.device import CPU
from nibblelm.progress import Progress, silent
from nibblelm.quant.budget import Allocator
from nibblelm.quant.calibration import Calibrator
from nibblelm.quant.codecs import INT6
from nibblelm.quant.plan import Format, for_rotated_model, nearest_recipe, plan_formats
from nibblelm.quant.recipe import Recipe, parse_recipe
from nibblelm.quant.rotation import RotatedWeights
from nibblelm.quant.rounding import RoundedWeights
from nibblelm.quant.sensitivity import Sensitivity, measure_sensitivity
from nibblelm.quant.store import WeightStore

# Gradients are dear, so only every so many sequences get them. Too few would mislead rounding.
SENSITIVITY_STRIDE, LEAST_SENSITIVITY_TOKENS = 4, 2048


def quantize_model(
    checkpoint: Checkpoint,
    recipe: Recipe,
    backend: Backend,
    context: int,
    calibrate: CalibrationRequest,
    further_bytes: int,
    folder: Path,
    progress: Progress,
    device: torch.device = CPU,
) -> QuantizedModel:
    """The weights are kept in `folder`, which must outlive the result.

    A budget leaves room for `further_bytes`, beyond what every file holds.
    """
    spec, trained = checkpoint.spec, TrainedGrids.survey(checkpoint, backend, progress)
    budget = Budget(checkpoint, recipe, backend, context, further_bytes)
    own_plans = _own_plans(trained, budget)
    plans = own_plans or [plan_formats(recipe, spec, checkpoint.dtype, backend.storage)]
    plan = next(filter(budget.allows, plans), plans[-1])
    store, kept = WeightStore(spec, folder), frozenset[str]()
    calibration, notes = None, list[str]()

    if trained.carries_over(plan) and _affords_keeping(plan, trained.kept_by(plan), budget):
        plan = _widen_blindly(plan, trained.kept_by(plan), budget)
        kept = trained.kept_by(plan)
        weights = KeptWeights(checkpoint, plan, backend.scales, backend, kept)
        store.save_all(weights, progress)
        notes = [*trained.why_uncalibrated(plan, calibrate.is_plain), *weights.notes()]
    elif _calibrates(recipe, plan, calibrate):
        plan, calibration = _calibrate(plan, budget, calibrate, store, progress, device)
        notes = [*calibrate.shortfall(calibration)]
    else:
        budget.spare_bytes(plan)  # refuses a plan that is over the limit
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


def _own_plans(trained: TrainedGrids, budget: Budget) -> list[dict[str, Format]]:
    """Those that follow a quantized checkpoint, unless the user has asked for other schemes."""
    recipe = budget.recipe
    if recipe.is_default:
        return trained.own_plans(recipe)
    if recipe.bits_per_weight and recipe.schemes == parse_recipe("int4").schemes:
        return list(filter(budget.allows, trained.own_plans(recipe)[:1]))
    return []


def _affords_keeping(plan: dict[str, Format], kept: frozenset[str], budget: Budget) -> bool:
    """Keeping rules out calibration, so under --bits the other matrices must get 6 bits or more."""
    others = (name for name in plan if plan[name].needs_calibration and name not in kept)
    wide = plan | {name: replace(plan[name], codec=INT6) for name in others}
    return not budget.recipe.is_bits_limit or budget.allows(wide)


def _widen_blindly(
    plan: dict[str, Format], kept: frozenset[str], budget: Budget
) -> dict[str, Format]:
    """Nothing is measured, so all rows that are not kept count as equally sensitive."""
    if not budget.recipe.has_budget:
        return plan
    spec, storage = budget.checkpoint.spec, replace(budget.backend.storage, has_ranges=False)
    names = [name for name in plan if plan[name].needs_calibration and name not in kept]
    losses = {name: torch.ones(rows) for name, (rows, _) in spec.matrix_shapes().items()}
    allocator = Allocator(plan, names, spec, storage, may_narrow=False)
    return allocator.spend(budget.spare_bytes(plan), losses)


def _calibrate(
    plan: dict[str, Format],
    budget: Budget,
    request: CalibrationRequest,
    store: WeightStore,
    progress: Progress,
    device: torch.device,
) -> tuple[dict[str, Format], Calibration]:
    """Fills `store`. The plan comes back with the budget spent."""
    checkpoint, backend, spec = budget.checkpoint, budget.backend, store.spec
    plan = for_rotated_model(plan, spec, backend.storage)
    has_budget = budget.recipe.has_budget
    priced = {name: it for name, it in plan.items() if has_budget and it.needs_calibration}
    allocator = Allocator(plan, priced, spec, backend.storage)
    spare = budget.spare_bytes(allocator.narrowest())

    count = request.tokens or default_tokens(spec)
    if request.text == "auto":
        origin, tokens = "sampled", _sample(checkpoint, count, store.folder, progress)
    else:
        origin, tokens = "file", read_tokens(checkpoint, Path(request.text), count)
    rotated, sensitivity = RotatedWeights(checkpoint, tokens), Sensitivity()
    few = tokens[::SENSITIVITY_STRIDE]
    if priced or few.numel() >= LEAST_SENSITIVITY_TOKENS:
        sensitivity = measure_sensitivity(rotated, few, priced, progress, device)
    plan = allocator.spend(spare, sensitivity.losses)
    Calibrator(rotated, plan, backend.scales, sensitivity, device).fill(store, tokens, progress)
    return plan, Calibration(origin, tokens.numel())


def _calibrates(recipe: Recipe, plan: dict[str, Format], request: CalibrationRequest) -> bool:
    would_gain = any(format.needs_calibration for format in plan.values())
    if request.text == "off" and recipe.has_budget and would_gain:
        raise NibbleError(
            "--bits, --max-size and the quality preset measure which layers are sensitive, "
            "so they cannot go with --calibrate off."
        )
    if not would_gain and not request.is_plain:
        raise NibbleError(
            "Calibration serves weights of under 8 bits, and this recipe has none. "
            f"Drop {'--calibration-tokens' if request.tokens else '--calibrate'}."
        )
    return would_gain and request.text != "off"


def _sample(checkpoint: Checkpoint, count: int, folder: Path, progress: Progress) -> Tensor:
    """Sample through an int8 artifact, which is nearly the float model and many times faster."""
    recipe, path = parse_recipe("int8"), folder / "sampler.pte"
    plan = plan_formats(recipe, checkpoint.spec, checkpoint.dtype)
    model = QuantizedModel(checkpoint, recipe, plan, RoundedWeights(checkpoint, plan, FUSED.scales))
    for _ in progress(1, "Building an int8 sampler"):
        write_artifact(path, model, FUSED, checkpoint.spec.context, {}, silent)
    tokens = sample_tokens(checkpoint, path, count, progress)
    path.unlink()
    return tokens
