"""How many bytes a recipe's budget leaves for wider weights."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property

from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.models.spec import ModelSpec
from nibblelm.quant.codecs import FP16, INT8
from nibblelm.quant.plan import Format
from nibblelm.quant.recipe import Recipe

# Upper bounds on what a file holds beside its weights.
_FIXED_BYTES = 140_000  # the manifest and our own probes
PROBE_BYTES = 30_000  # for each of the user's


@dataclass(frozen=True)
class Budget:
    checkpoint: Checkpoint
    recipe: Recipe
    backend: Backend
    context: int
    further_bytes: int  # beyond what every file holds

    def allows(self, plan: dict[str, Format]) -> bool:
        return not self.recipe.has_budget or self._left_over(plan) >= 0

    def spare_bytes(self, plan: dict[str, Format]) -> int:
        """Refuses a plan that is over the user's limit."""
        recipe, name = self.recipe, self.checkpoint.name
        if self.allows(plan):
            return self._left_over(plan) if recipe.has_budget else 0
        if recipe.max_size_mb is not None:
            remedy = "choose larger groups or a smaller model"
            if recipe.is_default and any(it.codec == INT8 for it in plan.values()):
                remedy = "round the model's own 8-bit weights again with --quantize int4"
            elif self.checkpoint.is_quantized:
                remedy = "let --bits round the model's own quantized weights again"
            raise NibbleError(
                f"--max-size is {recipe.max_size_mb:g} MB, but this recipe needs "
                f"{math.ceil(self.file_bytes(plan) / 1e4) / 100:,.2f} MB for {name}. "
                f"Raise it, or {remedy}."
            )
        if recipe.is_bits_limit:
            least = math.ceil(800 * self._weight_bytes(plan) / self.checkpoint.spec.parameters)
            raise NibbleError(
                f"--bits is {recipe.bits_per_weight:g}, but with this recipe and the "
                f"{self.backend.name} back end, {name} needs at least {least / 100:g}."
            )
        return 0

    def _left_over(self, plan: dict[str, Format]) -> int:
        if self.recipe.max_size_mb is not None:
            return int(self.recipe.max_size_mb * 1e6) - self.file_bytes(plan)
        bits = (self.recipe.bits_per_weight or 0) * self.checkpoint.spec.parameters
        return int(bits / 8) - self._weight_bytes(plan)

    def file_bytes(self, plan: dict[str, Format]) -> int:
        """An upper bound."""
        return self._weight_bytes(plan) + self._other_bytes

    @cached_property
    def _other_bytes(self) -> int:
        spec = self.checkpoint.spec
        return (
            self.backend.overhead_bytes(spec, self.context)
            + 4 * _gains_and_biases(spec)
            + (2 * Format(FP16).stored_bytes(spec.dim, spec.dim) if spec.tied else 0)
            + len(zlib.compress(self.checkpoint.tokenizer_file))
            + _FIXED_BYTES
            + self.further_bytes
        )

    def _weight_bytes(self, plan: dict[str, Format]) -> int:
        spec, storage = self.checkpoint.spec, self.backend.storage
        shapes = spec.matrix_shapes()
        return sum(storage.cost(spec, name, plan[name], shapes[name]) for name in shapes)


def _gains_and_biases(spec: ModelSpec) -> int:
    mixers = [block.mixer for block in spec.blocks]
    biases = (it.rows for mixer in mixers for it in mixer.linears(spec.dim).values() if it.has_bias)
    floats = (shape for block in spec.blocks for shape in block.floats(spec.dim).values())
    return sum(biases) + sum(map(math.prod, floats))
