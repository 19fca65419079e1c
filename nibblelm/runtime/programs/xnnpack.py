"""Running an `xnnpack` .pte, which holds one sequence and gives only its last token's logits."""

import os

from nibblelm import _xnnpack
from nibblelm.artifact.archive import damaged
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.runtime.programs.layouts import FixedLayout
from nibblelm.runtime.programs.native import calling_kernels, reserve, rows_of
from nibblelm.runtime.programs.program import Logits, Pools, Step


class XnnpackProgram(FixedLayout):
    last_row_only = True

    def __init__(self, artifact: Artifact, threads: int, kv_cache: str | None) -> None:
        manifest = artifact.manifest
        super().__init__(manifest, kv_cache)
        self._path = artifact.path
        kernels = os.environ.get("NIBBLELM_KERNELS", "")
        with calling_kernels(self._path):
            self._program = _xnnpack.XnnpackProgram(self._path, threads, kernels)
        if self._program.vocab_size != manifest.vocab_size:
            raise damaged(self._path, "its logits have another shape than its manifest says")
        self._rows = rows_of(reserve((self.max_step_tokens, manifest.vocab_size), "f"))
        self.kernels = f"XNNPACK and {self._program.kernels}"
        self.threads = self._program.threads

    def allocate_cache(self, pools: Pools) -> None:
        if pools.pages != 1:
            raise NibbleError(f"The cache of {self._path} holds only {self.page_tokens:,} tokens.")

    def copy_page(self, source: int, target: int) -> None:
        assert source == target

    copy_window_page = copy_page

    def time_operators(self, on: bool) -> dict[str, float]:
        times = self._program.time_operators(on)
        whole = times.pop("forward", 0.0)
        ours = {name.partition("::")[2].partition(".")[0]: times[name] for name in times}
        return {"XNNPACK": whole - sum(ours.values()), **ours} if whole else {}

    def step(self, step: Step) -> list[Logits]:
        """Run it in pieces, each of which ends at a row that is wanted."""
        ends = [row + 1 for row in step.logit_rows]
        if len(step.tokens) not in ends:
            ends.append(len(step.tokens))
        with calling_kernels(self._path):
            for start, end, logits in zip([0, *ends], ends, self._rows, strict=False):
                self._program.forward(step.tokens[start:end], step.positions[start], logits)
        return self._rows[: len(step.logit_rows)]
