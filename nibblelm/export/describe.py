"""The manifest of a program that has just been written."""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from nibblelm.export.backend import Backend, WrittenProgram
from nibblelm.models.checkpoint import Checkpoint
from nibblelm.quant.plan import Format
from nibblelm.quant.recipe import Recipe
from nibblelm.runtime.manifest import (
    FORMAT_VERSION,
    CacheLayer,
    Manifest,
    ProgramInfo,
    StoredMatrix,
)


def describe(
    path: Path,
    written: WrittenProgram,
    *,
    backend: Backend,
    checkpoint: Checkpoint,
    recipe: Recipe,
    plan: dict[str, Format],
    default_context: int,
) -> Manifest:
    spec = checkpoint.spec
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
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
        program=ProgramInfo(path.stat().st_size, digest, written.max_step_tokens),
        spec=asdict(spec),
        vocab_size=spec.vocab_size,
        max_context=spec.context,
        default_context=default_context,
        cache=(CacheLayer("attention", spec.n_kv_heads, spec.head_dim),) * spec.n_layers,
        recipe=recipe.as_json(),
        activations=backend.activations,
        matrices=tuple(matrices),
        text=checkpoint.text,
    )
