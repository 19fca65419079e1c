"""What an artifact holds, in words. `export` closes with these rows and `inspect` adds to them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from nibblelm.artifact.manifest import LAYER_TABLE, Manifest, StoredMatrix
from nibblelm.cli.output import megabytes

RUNS_IN = {
    "fused": [
        "nibblelm, or an app with libnibblelm (C, Kotlin or Swift)",
        "not a stock ExecuTorch app, which needs an xnnpack file",
    ],
    "xnnpack": ["nibblelm, or any ExecuTorch app that links XNNPACK and the LLM kernels"],
    "aoti": ["PyTorch or libtorch, or nibblelm with torch installed"],
}

# Counts are of the checkpoint's linears, some of which are stored as one matrix.
FUSED_LINEARS = {"qkv": 3, "gate_up": 2}


def summary(path: Path, manifest: Manifest) -> Iterator[tuple[str, str]]:
    matrices = {matrix.name: matrix for matrix in manifest.matrices}
    embedding = matrices.pop("embedding")
    layer_table = matrices.pop(LAYER_TABLE, None)
    tied = "head" not in matrices
    matrices.setdefault("head", embedding)

    formats: Counter[str] = Counter()
    fallbacks: Counter[str] = Counter()
    for name, matrix in matrices.items():
        linears = FUSED_LINEARS.get(name.rpartition(".")[2], 1)
        formats[storage(matrix)] += linears
        if matrix.asked_group_size:
            fallbacks[fallback(matrix, manifest.backend)] += linears
    notes = [f"{linear_count(linears)}: {note}" for note, linears in fallbacks.items()]
    if embedding.asked_group_size:
        notes.append(f"the embedding: {fallback(embedding, manifest.backend)}")

    yield "Model", f"{manifest.model}, {manifest.parameters / 1e6:,.1f}M weights"
    if manifest.source.commit:
        yield "Source", f"{manifest.source.model} at commit {manifest.source.commit}"
    if manifest.source.license:
        yield "Licence", manifest.source.license
    if manifest.adapter is not None:
        yield "Adapter", f"{manifest.adapter}, merged"
    sharing = (
        "stored again for the head" if manifest.backend == "xnnpack" else "shared with the head"
    )
    yield "Embedding", storage(embedding) + (f", {sharing}" if tied else "")
    if layer_table:
        yield "Per-layer embedding", f"{storage(layer_table)}, read only as it is used"
    yield from labelled("Linears", [f"{linears} in {form}" for form, linears in formats.items()])
    yield from labelled("Group-size fallbacks", notes or ["none"])
    yield "Rounding", rounding(manifest)
    yield "Activations", manifest.activations
    yield from labelled("Hadamard transform", transforms(manifest))
    if manifest.backend != "xnnpack":
        yield "KV cache", f"{manifest.default_kv_cache} by default"
    yield "Bits per weight", f"{8 * manifest.weight_bytes / manifest.parameters:.2f}"
    yield "File", f"{path}, {megabytes(path.stat().st_size)}"
    if memory := manifest.program.memory_bytes:
        yield "Memory", f"about {megabytes(memory)} with all {manifest.max_context:,} tokens in use"
    yield from labelled("Runs in", RUNS_IN[manifest.backend])
    if package := manifest.program.package:
        yield "Native code", f"for {package.built_for}; run it only if you trust its source"


def rounding(manifest: Manifest) -> str:
    calibration = manifest.calibration
    if kept := sum(matrix.kept for matrix in manifest.matrices):
        rounded = sum(matrix.group_size is not None for matrix in manifest.matrices) - kept
        if not rounded:
            return "none; the checkpoint's own quantized weights were kept"
        return (
            f"the checkpoint's own quantized weights were kept in {kept} of {kept + rounded} "
            "matrices; the rest to the nearest value"
        )
    if calibration is None:
        return "to the nearest value, uncalibrated"
    origin = "that the model sampled" if calibration.text == "sampled" else "from a file"
    return f"calibrated on {calibration.tokens:,} tokens {origin}"


def transforms(manifest: Manifest) -> list[str]:
    sizes = Counter(matrix.hadamard for matrix in manifest.matrices if matrix.hadamard)
    return [f"before {linear_count(count)}, in blocks of {size}" for size, count in sizes.items()]


def storage(matrix: StoredMatrix) -> str:
    if matrix.ranges:
        encodings = sorted({it.encoding for it in matrix.ranges})
        return f"{len(matrix.ranges)} ranges of rows ({', '.join(encodings)})"
    if matrix.group_size is None:
        return matrix.encoding
    if matrix.group_size >= matrix.columns:
        return f"{matrix.encoding}, a scale per row"
    return f"{matrix.encoding}, groups of {matrix.group_size}"


def fallback(matrix: StoredMatrix, backend: str) -> str:
    if backend == "xnnpack" and storage(matrix) == "int8, a scale per row":
        return f"a scale per row, since XNNPACK's int8 has no groups of {matrix.asked_group_size}"
    asked = matrix.asked_group_size or 0
    reason = "is not a multiple of 32" if asked % 32 else f"does not fit width {matrix.columns}"
    return f"groups of {matrix.group_size}, since {asked} {reason}"


def linear_count(linears: int) -> str:
    return "1 linear" if linears == 1 else f"{linears} linears"


def labelled(label: str, values: list[str]) -> Iterator[tuple[str, str]]:
    for index, value in enumerate(values):
        yield ("" if index else label), value
