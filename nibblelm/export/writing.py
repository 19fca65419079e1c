"""Writing quantized weights as an artifact: the program, then the archive that describes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from nibblelm.artifact.acceptance import Probe
from nibblelm.artifact.archive import append_members, program_size
from nibblelm.artifact.integrity import ProgramFile, Stamp
from nibblelm.artifact.manifest import (
    LAYER_TABLE,
    Calibration,
    Manifest,
    ProgramInfo,
    StoredMatrix,
    StoredRange,
    cache_features,
    text_features,
)
from nibblelm.artifact.reader import Artifact
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.export.backend import Backend, ProgramSettings, WrittenProgram
from nibblelm.export.cache_trial import choose_kv_cache
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.codecs import INT8, IntegerCodec
from nibblelm.quant.matrix import Matrix
from nibblelm.quant.plan import Format
from nibblelm.quant.recipe import Recipe
from nibblelm.text.tokenizer import open_tokenizer


@dataclass(frozen=True)
class QuantizedModel:
    checkpoint: Checkpoint
    recipe: Recipe
    plan: dict[str, Format]
    weights: Weights[Matrix]
    calibration: Calibration | None = None
    kept: frozenset[str] = frozenset()  # the matrices that have the checkpoint's own codes
    is_own_recipe: bool | None = None  # whether --quantize was left out, for a quantized model
    notes: tuple[str, ...] = ()


def write_artifact(
    path: Path,
    model: QuantizedModel,
    backend: Backend,
    context: int,
    members: dict[str, bytes],
    progress: Progress,
    probes: Sequence[Probe] = (),
) -> Manifest:
    """With `probes`, a calibrated file gets the int8 KV cache by default if they show no harm."""
    settings = ProgramSettings(context, model.checkpoint.text)
    written = backend.write_program(model.weights, settings, path, progress)
    manifest = _describe(path, written, model, backend, context)
    if probes and model.calibration and not backend.fixed_context:
        checkpoint, program = model.checkpoint, Artifact(path, manifest, Stamp.of(path))
        tokenizer = open_tokenizer(checkpoint.text.tokenizer, checkpoint.tokenizer_file)
        for _ in progress(1, "Trying an int8 KV cache"):
            chosen = choose_kv_cache(program, tokenizer, probes)
            manifest = replace(manifest, default_kv_cache=chosen)
    append_members(
        path,
        {
            "manifest.json": msgspec.json.encode(manifest),
            "tokenizer": model.checkpoint.tokenizer_file,
            **members,
        },
    )
    return manifest


def _describe(
    path: Path, written: WrittenProgram, model: QuantizedModel, backend: Backend, context: int
) -> Manifest:
    checkpoint, spec, plan = model.checkpoint, model.checkpoint.spec, model.plan
    size = program_size(path)
    features = written.features | {
        f"backend:{backend.name}",
        *cache_features(spec.cache_groups),
        f"tokenizer:{checkpoint.text.tokenizer}",
        *text_features(checkpoint.text),
        *(f"encoding:{codec.name}" for format in plan.values() for codec in format.codecs),
    }
    matrices = []
    for name, shape in spec.matrix_shapes().items():
        format = plan[name]
        layout = (format.codec.name, *shape, format.group_size, format.asked_group_size)
        stored, kept = written.matrix_bytes[name], name in model.kept
        ranges = tuple(
            StoredRange(it.codec.name, rows, it.group_size, it.stored_bytes(rows, shape[1]))
            for rows, it in format.ranges
        )
        matrices.append(StoredMatrix(name, *layout, stored, kept, format.hadamard, ranges))
    own = {} if model.is_own_recipe is None else {"from_checkpoint": model.is_own_recipe}
    digest = ProgramFile(path, size).digest()
    return checkpoint.describe(
        context,
        features=tuple(sorted(features)),
        backend=backend.name,
        program=ProgramInfo(
            size, digest, written.max_step_tokens, written.memory_bytes, written.package
        ),
        max_context=context if backend.fixed_context else spec.context,
        recipe=model.recipe.as_json() | own,
        calibration=model.calibration,
        activations=_activations(model, backend),
        matrices=tuple(matrices),
    )


def _activations(model: QuantizedModel, backend: Backend) -> str:
    """Each way in which the linears round their inputs."""
    is_tied = model.checkpoint.spec.tied
    tables = [LAYER_TABLE] if is_tied else [LAYER_TABLE, "embedding"]
    linears = (each for name, it in model.plan.items() if name not in tables for each in it.codecs)
    codecs = [codec for codec in linears if isinstance(codec, IntegerCodec)] or [INT8]
    return ", or ".join(sorted({backend.activations(codec) for codec in codecs}, reverse=True))
