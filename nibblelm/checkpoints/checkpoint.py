"""Any supported checkpoint, as one spec and checked weights that load a layer at a time."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.artifact.manifest import TextConfig
from nibblelm.checkpoints.foreign_formats import QUANTIZED_PARTS, already_quantized
from nibblelm.errors import NibbleError
from nibblelm.models.layout import Layout, Shape, StoredTensors
from nibblelm.models.spec import ModelSpec
from nibblelm.models.weights import Head, Layer, Linear, is_finite

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True, repr=False)
class Checkpoint:
    """A `Weights[Tensor]` whose matrices keep their stored dtype."""

    name: str
    spec: ModelSpec
    text: TextConfig
    tokenizer_file: bytes
    layout: Layout
    tensors: StoredTensors
    adapter: str | None = None  # the name of one that `tensors` merges in
    base_dtype: torch.dtype | None = None  # the model's own, where merging gives fp32
    files: tuple[Path, ...] = ()  # all that was read for it, or will be

    @cached_property
    def dtype(self) -> torch.dtype:
        # Of a matrix, since some checkpoints keep their gains in higher precision.
        matrix = f"{self.layout.layer.format(0)}{self.layout.k}.weight"
        return self.base_dtype or self._read(matrix).dtype

    def embedding(self) -> Tensor:
        return self._read(f"{self.layout.embedding}.weight")

    def layer(self, index: int) -> Layer[Tensor]:
        names, prefix = self.layout, self.layout.layer.format(index)
        return Layer(
            index=index,
            attention_norm=self._gain(prefix + names.attention_norm),
            qkv=self._linear(prefix, names.q, names.k, names.v),
            out=self._linear(prefix, names.out),
            ffn_norm=self._gain(prefix + names.ffn_norm),
            gate_up=self._linear(prefix, names.gate, names.up),
            down=self._linear(prefix, names.down),
            q_norm=self._gain(prefix + names.q_norm) if self.spec.qk_norm else None,
            k_norm=self._gain(prefix + names.k_norm) if self.spec.qk_norm else None,
        )

    def head(self) -> Head[Tensor]:
        weight = None if self.spec.tied else self._read(f"{self.layout.head}.weight")
        return Head(self._gain(self.layout.norm) * self.layout.logit_scale, weight)

    def table_basis(self) -> None:
        return None

    def read_from(self, *files: Path | None) -> "Checkpoint":
        """With these among its files."""
        return replace(self, files=tuple(dict.fromkeys(filter(None, (*self.files, *files)))))

    def checked(self) -> "Checkpoint":
        """With every tensor's name and shape checked, and the tying as the tensors have it."""
        _check_shapes(self)
        return _settle_tying(self)

    def _gain(self, module: str) -> Tensor:
        return self._read(f"{module}.weight").float()

    def _linear(self, prefix: str, *modules: str) -> Linear[Tensor]:
        def stacked(kind: str) -> Tensor:
            return torch.cat([self._rows(prefix, module, kind) for module in modules])

        has_bias = f"{prefix}{modules[0]}.bias" in self.tensors.shapes
        return Linear(stacked("weight"), stacked("bias").float() if has_bias else None)

    def _rows(self, prefix: str, module: str, kind: str) -> Tensor:
        rows = self._read(f"{prefix}{module}.{kind}")
        if self.layout.adjacent_rope and module in (self.layout.q, self.layout.k):
            # [head, pair, 2] -> [head, 2, pair]. q and k move alike, so their products stay.
            pairs = torch.unflatten(rows, 0, (-1, self.spec.head_dim // 2, 2))
            return pairs.transpose(1, 2).flatten(0, 2)
        return rows

    def _read(self, name: str) -> Tensor:
        tensor = self.tensors.read(name)
        if tensor.dtype not in FLOAT_TYPES:
            raise NibbleError(
                f"{name} of {self.name} is {tensor.dtype}. Export needs fp32, fp16 or bf16 weights."
            )
        if not is_finite(tensor):
            raise NibbleError(f"{name} of {self.name} holds NaN or infinity: it is damaged.")
        return tensor


def _check_shapes(checkpoint: Checkpoint) -> None:
    stored = checkpoint.tensors.shapes
    expected = _expected_shapes(checkpoint.spec, checkpoint.layout)
    head = f"{checkpoint.layout.head}.weight"
    if checkpoint.spec.tied and head not in stored:
        del expected[head]
    if packed := next((name for name in stored if name.endswith(QUANTIZED_PARTS)), None):
        raise already_quantized(f"{checkpoint.name} has the tensor {packed}")
    for name, shape in expected.items():
        if name not in stored:
            raise NibbleError(f"{checkpoint.name} lacks the tensor {name}.")
        if stored[name] != shape:
            raise NibbleError(
                f"{name} of {checkpoint.name} has the shape {list(stored[name])}, "
                f"but the model's config implies {list(shape)}."
            )
    if unused := sorted(stored.keys() - expected.keys()):
        raise NibbleError(
            f"{checkpoint.name} has {len(unused)} tensor(s) that its config has no use for, "
            f"such as {unused[0]}. The model would give wrong text without them."
        )


def _expected_shapes(spec: ModelSpec, names: Layout) -> dict[str, Shape]:
    q_dim, kv_dim = spec.n_heads * spec.head_dim, spec.n_kv_heads * spec.head_dim
    qkv_bias = names.attention_bias or names.qkv_bias
    modules: list[tuple[str, Shape, bool]] = [
        (names.attention_norm, (spec.dim,), False),
        (names.q, (q_dim, spec.dim), qkv_bias),
        (names.k, (kv_dim, spec.dim), qkv_bias),
        (names.v, (kv_dim, spec.dim), qkv_bias),
        (names.out, (spec.dim, q_dim), names.attention_bias),
        (names.ffn_norm, (spec.dim,), False),
        (names.gate, (spec.hidden_dim, spec.dim), names.ffn_bias),
        (names.up, (spec.hidden_dim, spec.dim), names.ffn_bias),
        (names.down, (spec.dim, spec.hidden_dim), names.ffn_bias),
    ]
    if spec.qk_norm:
        modules += [(name, (spec.head_dim,), False) for name in (names.q_norm, names.k_norm)]
    shapes: dict[str, Shape] = {
        f"{names.embedding}.weight": (spec.vocab_size, spec.dim),
        f"{names.norm}.weight": (spec.dim,),
        f"{names.head}.weight": (spec.vocab_size, spec.dim),
    }
    for prefix in map(names.layer.format, range(spec.n_layers)):
        for module, shape, has_bias in modules:
            shapes[f"{prefix}{module}.weight"] = shape
            if has_bias:
                shapes[f"{prefix}{module}.bias"] = shape[:1]
    return shapes


def _settle_tying(checkpoint: Checkpoint) -> Checkpoint:
    """A model that claims a tied table but stores a different head means that head."""
    head = f"{checkpoint.layout.head}.weight"
    if not checkpoint.spec.tied or head not in checkpoint.tensors.shapes:
        return checkpoint
    tied = torch.equal(checkpoint.tensors.read(head), checkpoint.embedding())
    return replace(checkpoint, spec=replace(checkpoint.spec, tied=tied))
