"""The .pt files that llama2.c's training script writes."""

import pickle
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from nibblelm.errors import NibbleError
from nibblelm.models.config import Positive, checked, convert, read_json, refuse_unimplemented
from nibblelm.models.layout import Layout, StoredTensors
from nibblelm.models.spec import ModelSpec
from nibblelm.runtime.manifest import Count

LAYOUT = Layout(
    embedding="tok_embeddings",
    norm="norm",
    head="output",
    layer="layers.{}.",
    attention_norm="attention_norm",
    q="attention.wq",
    k="attention.wk",
    v="attention.wv",
    out="attention.wo",
    ffn_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
    adjacent_rope=True,
)
SYNONYMS = {"n_local_heads": "n_kv_heads", "rope_base": "rope_theta"}


class _Params(msgspec.Struct, frozen=True):
    dim: Count
    n_layers: Count
    n_heads: Count
    n_kv_heads: Count | None = None
    max_seq_len: Count = 2048
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0


def open_tensors(path: Path, params_path: Path | None) -> tuple[ModelSpec, StoredTensors]:
    state, fields = _load(path)
    if params_path is not None:
        fields |= read_json(params_path, dict[str, Any])
    where = str(params_path or f"model_args of {path}")
    refuse_unimplemented(fields, where)
    params = convert({SYNONYMS.get(key, key): fields[key] for key in fields}, _Params, where)

    def rows(name: str) -> int:
        if name not in state or state[name].dim() != 2:
            raise NibbleError(f"{path} lacks the matrix {name}.")
        return len(state[name])

    spec = ModelSpec(
        family="llama",
        vocab_size=rows("tok_embeddings.weight"),
        dim=params.dim,
        hidden_dim=rows("layers.0.feed_forward.w1.weight"),
        n_layers=params.n_layers,
        n_heads=params.n_heads,
        n_kv_heads=params.n_kv_heads or params.n_heads,
        head_dim=params.dim // params.n_heads,
        context=params.max_seq_len,
        norm_eps=params.norm_eps,
        rope_theta=params.rope_theta,
        tied=True,
    )
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    # Each read maps the file anew and copies out of it, so its pages leave with the mapping.
    return checked(spec), StoredTensors(shapes, lambda name: _load(path)[0][name].detach().clone())


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except PermissionError:
        raise
    except pickle.UnpicklingError:
        raise NibbleError(
            f"{path} holds objects other than tensors, and loading those could run code."
        ) from None
    except (RuntimeError, OSError, EOFError):
        raise NibbleError(f"{path} is truncated or is not a PyTorch checkpoint.") from None
    match saved:
        case {"model": dict(state), "model_args": dict(fields)}:
            tensors = {
                name.removeprefix("_orig_mod."): tensor  # torch.compile adds the prefix
                for name, tensor in state.items()
                if not name.endswith("attention.mask")  # a constant, saved without flash attention
            }
            return tensors, fields
    raise NibbleError(
        f"{path} is not a llama2.c checkpoint: it lacks `model` or `model_args`. "
        "For another model, give its Hugging Face id or folder."
    )
