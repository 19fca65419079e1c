"""From an artifact to the program of its back end."""

from nibblelm.artifact.integrity import Stamp
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError, OptionError
from nibblelm.host import native_section
from nibblelm.runtime.programs.program import Program


def load_program(
    artifact: Artifact, threads: int, kv_cache: str | None = None, verify: bool = True
) -> Program:
    """Without `verify`, a `fused` program is not hashed. The others are unsafe if damaged."""
    if kv_cache not in (None, "fp16", "int8"):
        raise OptionError(f"kv_cache must be 'fp16' or 'int8', not {kv_cache!r}.")
    try:
        if verify or artifact.manifest.backend != "fused":
            artifact.verified()
        with native_section():
            return _load(artifact, threads, kv_cache)
    finally:  # the manifest, the tokenizer and the program must all come from one version
        if Stamp.of(artifact.path) != artifact.stamp:
            raise NibbleError(f"{artifact.path} changed while it was being loaded. Try again.")


def _load(artifact: Artifact, threads: int, kv_cache: str | None) -> Program:
    chosen = kv_cache or artifact.manifest.default_kv_cache
    if artifact.manifest.backend == "aoti":
        from nibblelm.runtime.programs.aoti import AotiProgram

        return AotiProgram(artifact, threads, chosen)
    if artifact.manifest.backend == "xnnpack":
        from nibblelm.runtime.programs.xnnpack import XnnpackProgram

        return XnnpackProgram(artifact, threads, kv_cache)
    from nibblelm.runtime.programs.fused import FusedProgram

    return FusedProgram(artifact, threads, chosen)
