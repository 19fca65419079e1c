"""The shape and arithmetic of a decoder, whatever checkpoint it came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nibblelm.models.mixers.mixer import Mixer
from nibblelm.progress import Progress

X = TypeVar("X", bound=Mixer, covariant=True)


@dataclass(frozen=True)
class Block(Generic[X]):
    """x + mixer(norm(x))"""

    layer: int
    mixer: X

    def name_of(self, part: str) -> str:
        return f"layers.{self.layer}.{part}"


@dataclass(frozen=True)
class ModelSpec:
    """An embedding table, a list of blocks, and a head."""

    family: str
    vocab_size: int
    dim: int
    context: int
    norm_eps: float
    tied: bool
    blocks: tuple[Block[Mixer], ...]
    embedding_scale: float = 1.0

    @property
    def n_layers(self) -> int:
        return self.blocks[-1].layer + 1

    @property
    def cached_blocks(self) -> list[Block[Mixer]]:
        """In the order of the cache's layers."""
        return [block for block in self.blocks if block.mixer.cache]

    def layer(self, index: int) -> list[Block[Mixer]]:
        return [block for block in self.blocks if block.layer == index]

    def walk(self, progress: Progress, description: str) -> Iterator[Block[Mixer]]:
        for index in progress(self.n_layers, description):
            yield from self.layer(index)

    def mixers(self, kind: type[X]) -> dict[int, X]:
        return {block.layer: block.mixer for block in self.blocks if isinstance(block.mixer, kind)}

    def matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """[outputs, inputs] by the names that manifests use. A tied model has no "head"."""
        table = (self.vocab_size, self.dim)
        linears = {
            block.name_of(name): (shape.rows, shape.columns)
            for block in self.blocks
            for name, shape in block.mixer.linears(self.dim).items()
        }
        return {"embedding": table, **linears, **({} if self.tied else {"head": table})}

    def describe(self) -> dict[str, Any]:
        """`Manifest.spec`. Released files have these keys, so they must stay."""
        description = {
            "family": self.family,
            "vocab_size": self.vocab_size,
            "dim": self.dim,
            "n_layers": self.n_layers,
            "context": self.context,
            "norm_eps": self.norm_eps,
            "tied": self.tied,
            "embedding_scale": self.embedding_scale,
        }
        for kind in dict.fromkeys(type(block.mixer) for block in self.blocks):
            description |= kind.describe(self.mixers(kind))
        return description
