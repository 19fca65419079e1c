"""A GGUF file's tensors under its own names, with what the converter did to them undone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nibblelm.checkpoints.checkpoint import StoredTensors
from nibblelm.checkpoints.gguf import blocks
from nibblelm.checkpoints.gguf.header import TensorInfo
from nibblelm.errors import NibbleError
from nibblelm.models.families.llama import Config
from nibblelm.models.grid import GridMatrix, Rows
from nibblelm.models.layout import Layout
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.mixers.gated_delta import GatedDelta
from nibblelm.models.mixers.mixer import Mixer, Shape
from nibblelm.models.spec import Block, ModelSpec

_MODULES = {
    **dict.fromkeys(("attention_norm", "conv_norm", "delta_norm"), "attn_norm"),
    **{part: f"attn_{part}" for part in ("q", "k", "v", "q_norm", "k_norm")},
    "out": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    **{part: f"ffn_{part}" for part in ("gate", "up", "down")},
    "mlp_post_norm": "post_ffw_norm",
    "input_gate": "inp_gate",
    "input_out": "proj",
    "layer_input_post_norm": "post_norm",
    **dict.fromkeys(("mlp_scale", "layer_input_scale"), "layer_output_scale"),
    "conv_in": "shortconv.in_proj",
    "conv_out": "shortconv.out_proj",
    "delta_qkv": "attn_qkv",
    "gates": "attn_gate",
    "strengths": "ssm_beta",
    "times": "ssm_alpha",
    "answer_gain": "ssm_norm",
    "delta_out": "ssm_out",
}
_OWN_MODULES = {
    "lfm2": {"filter": "shortconv.conv"},
    "phi3": {"qkv": "attn_qkv", "gate_up": "ffn_up"},
    "qwen35": {"filter": "ssm_conv1d", "mlp_norm": "post_attention_norm"},
}
_TENSORS = {
    "input_projection": "per_layer_model_proj.weight",
    "projection_norm": "per_layer_proj_norm.weight",
    "log_rates": "blk.{}.ssm_a",
    "time_bias": "blk.{}.ssm_dt.bias",
}
_STACKS = {  # some files have these in place of their parts
    "attn_qkv": ("q", "k", "v"),
    "attn_qkv_gate": ("delta_qkv", "gates"),
    "ssm_beta_alpha": ("strengths", "times"),
}
_INTERLEAVED = ("llama", "granite", "smollm3")  # whose RoPE pairs neighbouring rows of q and k


def layout(config: Config, architecture: str) -> Layout:
    """A file's gains are whole, also where transformers stores them less 1."""
    return replace(
        config.layout(),
        embedding="token_embd",
        norm="token_embd_norm" if architecture == "lfm2" else "output_norm",
        head="output",
        layer="blk.{}.",
        modules=_MODULES | _OWN_MODULES.get(architecture, {}),
        gain_offset=0,
        tensors=_TENSORS,
        layer_table="per_layer_token_embd",
        unused=(),
    )


@dataclass(frozen=True)
class _View:
    """A tensor as transformers has it, made of a stored one's rows and columns."""

    name: str  # of the stored one
    info: TensorInfo
    shape: Shape
    rows: Tensor  # a vector is stored as one row
    columns: Tensor | None = None
    finish: Callable[[Tensor], Tensor] = lambda tensor: tensor

    @property
    def is_grid(self) -> bool:
        """Whether it is a matrix of codes and scales whose groups are still whole."""
        if len(self.shape) != 2 or self.info.type not in blocks.GRID_TYPES:
            return False
        if self.columns is None:
            return True
        groups = self.columns.view(-1, blocks.GRID_GROUP) // blocks.GRID_GROUP
        return bool((groups == groups[:, :1]).all())

    def reordered(self, order: Tensor) -> "_View":
        """With these of its rows, or of a vector's elements."""
        shape = (len(order), *self.shape[1:])
        if len(shape) > 1:
            return replace(self, shape=shape, rows=self.rows[order])
        return replace(
            self, shape=shape, columns=order if self.columns is None else self.columns[order]
        )

    def read(self) -> Tensor:
        return self.finish(self.read_rows().view(self.shape))

    def read_rows(self, rows: Rows = slice(None)) -> Tensor:
        floats = blocks.read_floats(self.info, self.rows[rows])
        return floats if self.columns is None else floats[:, self.columns]

    def read_grid(self, rows: Rows) -> GridMatrix:
        grid = blocks.read_grid(self.name, self.info, self.rows[rows])
        if self.columns is None:
            return grid
        groups = self.columns[:: blocks.GRID_GROUP] // blocks.GRID_GROUP
        return replace(grid, codes=grid.codes[:, self.columns], scales=grid.scales[:, groups])


def open_tensors(
    stored: Mapping[str, TensorInfo], spec: ModelSpec, names: Layout, architecture: str
) -> StoredTensors:
    """A tensor of the wrong shape is left as it is, for the checkpoint's own check to name."""
    views = {name: _View(name, it, it.shape, torch.arange(it.rows)) for name, it in stored.items()}
    for block in spec.blocks:
        _unstack(views, block, names, spec.dim)
        for part, kind, shape in _block_tensors(block, names, spec.dim):
            name = names.tensor(block, part, kind)
            if part == "filter" and name in views and views[name].shape == shape[::2]:
                views[name] = replace(views[name], shape=shape)  # it is stored without its 1
            if name in views and views[name].shape == shape:
                views[name] = _restored(views[name], block.mixer, part, architecture)
        if isinstance(block.mixer, Attention) and block.mixer.borrows:
            for part in ("k", "v", "k_norm"):  # the model never reads them
                views.pop(names.tensor(block, part), None)
    return StoredTensors(
        shapes={name: view.shape for name, view in views.items()},
        read=lambda name: views[name].read(),
        quantized={name: view.read_grid for name, view in views.items() if view.is_grid},
        row_reader=lambda name, rows: views[name].read_rows(rows),
        bits={name: blocks.code_bits(view.info.type) for name, view in views.items()},
    )


def _block_tensors(
    block: Block[Mixer], names: Layout, dim: int
) -> Iterator[tuple[str, str, Shape]]:
    for part, shape in block.floats(dim).items():
        yield part, "weight", shape
    for name, linear in block.mixer.linears(dim).items():
        for part, rows in names.parts(name, linear).items():
            yield part, "weight", (rows, linear.columns)
            yield part, "bias", (rows,)


def _unstack(views: dict[str, _View], block: Block[Mixer], names: Layout, dim: int) -> None:
    rows = {part: shape[0] for part, _, shape in _block_tensors(block, names, dim)}
    for module, parts in _STACKS.items():
        for kind in ("weight", "bias"):
            name = f"{names.layer.format(block.layer)}{module}.{kind}"
            if name not in views or not rows.keys() >= set(parts):
                continue
            whole, sizes = views.pop(name), [rows[part] for part in parts]
            if whole.shape[0] != sum(sizes):
                raise NibbleError(
                    f"{name} of {whole.info.path} has {whole.shape[0]} rows, but the model's "
                    f"config implies {sum(sizes)}."
                )
            for part, order in zip(parts, torch.arange(sum(sizes)).split(sizes), strict=True):
                views[names.tensor(block, part, kind)] = whole.reordered(order)


def _restored(view: _View, mixer: Mixer, part: str, architecture: str) -> _View:
    if isinstance(mixer, Attention) and part in ("q", "k") and architecture in _INTERLEAVED:
        pairs = torch.arange(view.shape[0]).view(-1, mixer.head_dim // 2, 2)
        return view.reordered(pairs.mT.flatten())
    if not isinstance(mixer, GatedDelta):
        return view
    if part in ("delta_qkv", "filter"):
        first = mixer.channels - mixer.values
        values = first + _value_order(mixer, mixer.value_dim)
        return view.reordered(torch.cat([torch.arange(first), values]))
    if part in ("gates", "strengths", "times", "time_bias", "log_rates"):
        view = view.reordered(_value_order(mixer, view.shape[0] // mixer.value_heads))
    if part == "log_rates":
        return replace(view, finish=lambda negative_rates: negative_rates.float().neg().log())
    if part == "delta_out":
        return replace(view, columns=_value_order(mixer, mixer.value_dim))
    return view


def _value_order(mixer: GatedDelta, size: int) -> Tensor:
    """The file has each key head's first value head, then each one's second, and so on."""
    stored = torch.arange(mixer.value_heads * size).view(-1, mixer.key_heads, size)
    return stored.transpose(0, 1).flatten()
