"""Writing quantized weights as an artifact: the program, then the archive that describes it."""

from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

import msgspec

from nibblelm.artifact.archive import append_members, program_size
from nibblelm.artifact.integrity import ProgramFile
from nibblelm.artifact.manifest import (
    FORMAT_VERSION,
    CacheLayer,
    Calibration,
    Manifest,
    ProgramInfo,
    StoredMatrix,
)
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.export.backend import Backend, ProgramSettings, WrittenProgram
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix
from nibblelm.quant.plan import Format
from nibblelm.quant.recipe import Recipe


@dataclass(frozen=True)
class QuantizedModel:
    checkpoint: Checkpoint
    recipe: Recipe
    plan: dict[str, Format]
    weights: Weights[Matrix]
    calibration: Calibration | None = None


def write_artifact(
    path: Path,
    model: QuantizedModel,
    backend: Backend,
    context: int,
    members: dict[str, bytes],
    progress: Progress,
) -> Manifest:
    settings = ProgramSettings(context, model.checkpoint.text)
    written = backend.write_program(model.weights, settings, path, progress)
    manifest = _describe(path, written, model, backend, context)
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
        "cache:attention",
        f"tokenizer:{checkpoint.text.tokenizer}",
        *(f"encoding:{format.encoding}" for format in plan.values()),
    }
    matrices = (
        StoredMatrix(
            name, rows=rows, columns=columns, bytes=written.matrix_bytes[name], **asdict(plan[name])
        )
        for name, (rows, columns) in spec.matrix_shapes().items()
    )
    return Manifest(
        format_version=FORMAT_VERSION,
        features=tuple(sorted(features)),
        exported_by=f"nibblelm {version('nibblelm')}",
        model=checkpoint.name,
        backend=backend.name,
        program=ProgramInfo(
            size,
            ProgramFile(path, size).digest(),
            written.max_step_tokens,
            written.memory_bytes,
            written.package,
        ),
        spec=asdict(spec),
        vocab_size=spec.vocab_size,
        max_context=context if backend.fixed_context else spec.context,
        default_context=context,
        cache=(CacheLayer("attention", spec.n_kv_heads, spec.head_dim),) * spec.n_layers,
        recipe=model.recipe.as_json(),
        calibration=model.calibration,
        adapter=checkpoint.adapter,
        activations=backend.activations,
        matrices=tuple(matrices),
        text=checkpoint.text,
    )
