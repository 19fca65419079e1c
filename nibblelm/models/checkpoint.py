"""Any supported checkpoint, as one spec and checked weights that load a layer at a time."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.errors import NibbleError
from nibblelm.models import download, huggingface, llama2c
from nibblelm.models.config import read_config
from nibblelm.models.layout import Layout, Shape, StoredTensors
from nibblelm.models.source import HUB_ALIASES, STORIES, STORIES_REPOSITORY, ModelSource, find_alias
from nibblelm.models.spec import ModelSpec
from nibblelm.models.text import read_huggingface_text, read_llama2c_text
from nibblelm.models.weights import Head, Layer, Linear
from nibblelm.runtime.manifest import TextConfig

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

    @cached_property
    def dtype(self) -> torch.dtype:
        # Of a matrix, since some checkpoints keep their gains in higher precision.
        return self._read(f"{self.layout.layer.format(0)}{self.layout.k}.weight").dtype

    def embedding(self) -> Tensor:
        return self._read(f"{self.layout.embedding}.weight")

    def layer(self, index: int) -> Layer[Tensor]:
        names, prefix = self.layout, self.layout.layer.format(index)
        return Layer(
            attention_norm=self._gain(prefix + names.attention_norm),
            qkv=self._linear(prefix, names.q, names.k, names.v),
            out=self._linear(prefix, names.out),
            ffn_norm=self._gain(prefix + names.ffn_norm),
            gate_up=self._linear(prefix, names.gate, names.up),
            down=self._linear(prefix, names.down),
        )

    def head(self) -> Head[Tensor]:
        weight = None if self.spec.tied else self._read(f"{self.layout.head}.weight")
        return Head(self._gain(self.layout.norm), weight)

    def table_basis(self) -> None:
        return None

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
        # A NaN spreads to both extremes, so this finds it without a mask of the tensor's size.
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise NibbleError(f"{name} of {self.name} holds NaN or infinity: it is damaged.")
        return tensor


def open_checkpoint(source: ModelSource) -> Checkpoint:
    """Find the model, downloading what is needed, and check its tensors' names and shapes."""
    for path in (source.checkpoint_path, source.tokenizer_path, source.params_path):
        if path is not None and not path.exists():
            raise NibbleError(f"{path} does not exist.")
    checkpoint = _open(source)
    _check_shapes(checkpoint)
    return _settle_tying(checkpoint)


def _open(source: ModelSource) -> Checkpoint:
    if source.checkpoint_path is not None:
        return _open_path(source.checkpoint_path, source)
    if not source.model:
        raise NibbleError("Name a model, or give --checkpoint-path.")
    alias = find_alias(source.model)
    if Path(source.model).exists():
        return _open_path(Path(source.model), source)
    if alias in STORIES:
        tokenizer = source.tokenizer_path or download.download_stories_tokenizer(source)
        path = download.Repository(STORIES_REPOSITORY, source).require(f"{alias}.pt")
        return _open_llama2c(path, replace(source, tokenizer_path=tokenizer))
    repo_id = HUB_ALIASES[alias] if alias else source.model
    if "/" not in repo_id:
        raise download.unknown_model(repo_id)
    return _open_huggingface(download.Repository(repo_id, source), source)


def _open_path(path: Path, source: ModelSource) -> Checkpoint:
    if path.is_dir():
        return _open_huggingface(download.Folder(path), source)
    if path.suffix.lower() == ".safetensors":
        raise NibbleError(f"{path} is only a part of a model. Give the folder that holds it.")
    return _open_llama2c(path, source)


def _open_huggingface(files: download.ModelFiles, source: ModelSource) -> Checkpoint:
    if source.params_path is not None:
        raise NibbleError(f"{files.name} is described by its config.json. Drop --params-path.")
    # The small files come first, so that a model is refused before its weights are downloaded.
    config = read_config(files.require("config.json"))
    spec = config.spec()
    text, tokenizer = read_huggingface_text(files, source.tokenizer_path, spec.vocab_size)
    tensors = huggingface.open_tensors(files)
    return Checkpoint(files.name, spec, text, tokenizer, huggingface.layout(config), tensors)


def _open_llama2c(path: Path, source: ModelSource) -> Checkpoint:
    spec, tensors = llama2c.open_tensors(path, source.params_path)
    tokenizer_path = source.tokenizer_path or path.with_name("tokenizer.model")
    if not tokenizer_path.exists():
        raise NibbleError(f"There is no tokenizer.model beside {path}. Give --tokenizer-path.")
    text, tokenizer = read_llama2c_text(tokenizer_path, spec.vocab_size)
    return Checkpoint(path.stem, spec, text, tokenizer, llama2c.LAYOUT, tensors)


def _check_shapes(checkpoint: Checkpoint) -> None:
    stored = checkpoint.tensors.shapes
    expected = _expected_shapes(checkpoint.spec, checkpoint.layout)
    head = f"{checkpoint.layout.head}.weight"
    if checkpoint.spec.tied and head not in stored:
        del expected[head]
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
    modules: list[tuple[str, Shape, bool]] = [
        (names.attention_norm, (spec.dim,), False),
        (names.q, (q_dim, spec.dim), names.attention_bias),
        (names.k, (kv_dim, spec.dim), names.attention_bias),
        (names.v, (kv_dim, spec.dim), names.attention_bias),
        (names.out, (spec.dim, q_dim), names.attention_bias),
        (names.ffn_norm, (spec.dim,), False),
        (names.gate, (spec.hidden_dim, spec.dim), names.ffn_bias),
        (names.up, (spec.hidden_dim, spec.dim), names.ffn_bias),
        (names.down, (spec.dim, spec.hidden_dim), names.ffn_bias),
    ]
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
