"""Running a `fused` .pte on buffers that the runtime owns."""

import os

from nibblelm import _native
from nibblelm.artifact.archive import damaged
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.runtime.programs.layouts import PagedLayout
from nibblelm.runtime.programs.native import calling_kernels, reserve, rows_of
from nibblelm.runtime.programs.program import Logits, Step


class FusedProgram(PagedLayout):
    def __init__(self, artifact: Artifact, threads: int, kv_cache: str) -> None:
        manifest = artifact.manifest
        self._path = artifact.path
        kernels = os.environ.get("NIBBLELM_KERNELS", "")
        self._file, self._stamp = artifact.program_file(), artifact.stamp
        self._sha256 = manifest.program.sha256
        self._is_overwritten = False
        with calling_kernels(self._path):
            self._program = _native.FusedProgram(self._path, threads, kernels)

        logits_shape = (manifest.program.max_step_tokens, manifest.vocab_size)
        if logits_shape != (self._program.max_tokens, self._program.vocab_size):
            raise damaged(self._path, "its logits have another shape than its manifest says")
        super().__init__(manifest, kv_cache)

        self.kernels = self._program.kernels
        self.threads = threads
        self._logits = reserve(logits_shape, "f")
        self._rows = rows_of(self._logits)

    def time_operators(self, on: bool) -> dict[str, float]:
        times = self._program.time_operators(on)
        return {name.removeprefix("nibblelm::").removesuffix(".out"): times[name] for name in times}

    def step(self, step: Step) -> list[Logits]:
        """The weights are the file's own pages, so a step counts only if it stayed as it was."""
        rows = (step.tokens, step.positions, step.sequences, step.logit_rows)
        while True:
            self._look_at_file()
            try:
                with calling_kernels(self._path):
                    self._program.step(*rows, self._tables(step), self._caches, self._logits)
            finally:
                was_touched = self._look_at_file()
            if not was_touched:
                return self._rows[: len(step.logit_rows)]

    def _look_at_file(self) -> bool:
        """Whether it has been touched since the last look. Raises if its program is another."""
        stamp = self._file.stamp()
        if was_touched := stamp != self._stamp:
            self._is_overwritten = not self._file.has_digest(self._sha256)
            self._stamp = stamp
        if self._is_overwritten or self._program.was_cut_short:
            raise NibbleError(
                f"{self._path.name} was overwritten while it was loaded, so its weights have "
                "changed. Load it again. To replace a file that is in use, rename another over it."
            )
        return was_touched
