"""The shape and arithmetic of a decoder, whatever checkpoint it came from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from nibblelm.artifact.manifest import LAYER_TABLE, Layer, cache_groups
from nibblelm.models.mixers.mixer import Mixer, Shape
from nibblelm.progress import Progress

X = TypeVar("X", bound=Mixer, covariant=True)


@dataclass(frozen=True)
class Block(Generic[X]):
    """scale * (x + post_norm(mixer(norm(x))))"""

    layer: int
    mixer: X
    has_norm: bool = True
    has_post_norm: bool = False
    has_scale: bool = False  # only with a post-norm

    def floats(self, dim: int) -> dict[str, Shape]:
        """Its small tensors and its mixer's."""
        own = {"norm": self.has_norm, "post_norm": self.has_post_norm, "scale": self.has_scale}
        shapes = {name: (1 if name == "scale" else dim,) for name in own if own[name]}
        return {**shapes, **self.mixer.floats(dim)}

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
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    layer_table_width: int = 0  # of a second table, whose rows `PerLayerInput` blocks share out

    @property
    def n_layers(self) -> int:
        return self.blocks[-1].layer + 1

    @property
    def parameters(self) -> int:
        """Of its matrices."""
        return sum(rows * columns for rows, columns in self.matrix_shapes().values())

    @property
    def cached_blocks(self) -> list[Block[Mixer]]:
        return [block for block in self.blocks if block.mixer.cache]

    @property
    def cache_layers(self) -> list[Layer]:
        return [layer for block in self.blocks if (layer := block.mixer.cache)]

    @property
    def cache_groups(self) -> dict[Layer, int]:
        return cache_groups(self.cache_layers)

    @property
    def can_rotate_stream(self) -> bool:
        """A post-norm's gain stands between a linear and the stream, and cannot be folded away."""
        return all(block.has_norm and not block.has_post_norm for block in self.blocks)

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
        shapes = {"embedding": table, **linears, **({} if self.tied else {"head": table})}
        if self.layer_table_width:
            shapes[LAYER_TABLE] = (self.vocab_size, self.layer_table_width)
        return shapes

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
            **({"logit_cap": self.logit_cap} if self.logit_cap else {}),
        }
        for kind in dict.fromkeys(type(block.mixer) for block in self.blocks):
            description |= kind.describe(self.mixers(kind))
        return description
