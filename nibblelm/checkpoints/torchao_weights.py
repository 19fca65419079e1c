"""Weights that torchao has quantized. Symmetric int4 and int8 are read, and the rest refused.

torchao takes seconds to import, so that waits until a model needs it.
"""

import copy
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from nibblelm.checkpoints.checkpoint import StoredTensors
from nibblelm.checkpoints.foreign_formats import already_quantized
from nibblelm.errors import NibbleError
from nibblelm.models.grid import GridMatrix, Rows
from nibblelm.models.mixers.mixer import Shape

_BITS = {"int4": 4, "int8": 8}
_READABLE = ("IntxUnpackedToInt8Tensor", "Int8Tensor")
_DAMAGE = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)

Unpacked = tuple[GridMatrix, torch.dtype]  # with the type that the model computes in


def with_quantized(
    tensors: StoredTensors, unpackers: Mapping[str, Callable[[], Unpacked]]
) -> StoredTensors:
    """Those that have an unpacker are then read as the floats that torchao computes with."""

    def read(name: str) -> Tensor:
        if name not in unpackers:
            return tensors.read(name)
        matrix, dtype = unpackers[name]()
        return matrix.dequantize().to(dtype)

    @lru_cache(maxsize=1)  # a per-layer table is asked for again and again
    def unpack_table(name: str) -> Unpacked:
        return unpackers[name]()

    def read_rows(name: str, rows: Tensor) -> Tensor:
        if name not in unpackers:
            return tensors.read_rows(name, rows)
        matrix, dtype = unpack_table(name)
        return matrix.map_rows(lambda whole: whole[rows]).dequantize().to(dtype)

    def read_quantized(name: str, rows: Rows) -> GridMatrix:
        matrix, _ = unpackers[name]() if isinstance(rows, slice) else unpack_table(name)
        return matrix.map_rows(lambda whole: whole[rows])

    for unpack in islice(unpackers.values(), 1):
        unpack()  # a scheme that must be refused is most likely every tensor's
    quantized = {name: partial(read_quantized, name) for name in unpackers}
    return StoredTensors(tensors.shapes, read, quantized, read_rows)


def is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter)


def from_flattened(tensors: StoredTensors, metadata: Mapping[str, str]) -> StoredTensors:
    """For safetensors, which hold `X.weight` as `X._weight_qdata`, `X._weight_scale` and so on."""
    parts: dict[str, list[str]] = {}
    for stored in tensors.shapes:
        module, flattened, _ = stored.rpartition("._weight_")
        if flattened:
            parts.setdefault(f"{module}.weight", []).append(stored)
    if not parts:
        return tensors

    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    def unpack(name: str) -> Unpacked:
        stored = {part: tensors.read(part) for part in parts[name]}
        description = {"tensor_names": json.dumps([name]), name: metadata[name]}
        try:
            return unpack_tensor(name, unflatten_tensor_state_dict(stored, description)[0][name])
        except _DAMAGE:
            raise _damaged(name) from None

    shapes: dict[str, Shape] = dict(tensors.shapes)
    for name in parts:
        try:
            _require_readable(name, json.loads(metadata[name])["_type"])
            shapes[name] = shapes[name.removesuffix("weight") + "_weight_qdata"]
        except _DAMAGE:
            raise _damaged(name) from None
        for part in parts[name]:
            del shapes[part]
    unpackers = {name: partial(unpack, name) for name in parts}
    return with_quantized(replace(tensors, shapes=shapes), unpackers)


def unpack_tensor(name: str, tensor: Any) -> Unpacked:
    _require_readable(name, type(tensor).__name__)
    if getattr(tensor, "act_pre_scale", None) is not None:
        raise already_quantized(f"{name} rescales its inputs, as SmoothQuant and AWQ do")
    bits = _bits(name, getattr(tensor, "target_dtype", torch.int8))
    block_rows = tensor.block_size[0]  # more than one where rows share their scales
    scales = tensor.scale.reshape(len(tensor.qdata) // block_rows, -1)
    scales = scales.repeat_interleave(block_rows, dim=0)
    return _symmetric(name, tensor.qdata, scales, tensor.zero_point, bits), tensor.dtype


def module_unpacker(name: str, module: Any) -> Callable[[], Unpacked] | None:
    """For a linear or an embedding in memory, if it computes with a quantized weight."""
    quantizer = getattr(module, "weight_fake_quantizer", None)
    if quantizer is not None and quantizer.enabled:
        return partial(_fake_quantize, name, module.weight, quantizer)
    if is_subclass(module.weight):
        return partial(unpack_tensor, name, module.weight)
    if hasattr(module, "weight_fake_quantizer") or not type(module).__module__.startswith(
        "torchao"
    ):
        return None

    # What the `convert` of torchao's quantizer classes leaves.
    match type(module).__name__:
        case "Int8DynActInt4WeightLinear":
            scales, zeros, dtype = module.scales, module.zeros, module.precision
        case "Int4WeightOnlyEmbedding":
            scales, zeros, dtype = module.scale, module.zero_point, module.output_dtype
        case other:
            raise already_quantized(f"{name} belongs to torchao's {other}")
    return lambda: (_symmetric(name, module.weight, scales, zeros, bits=4), dtype)


def moved_by_adapter(model: str) -> str:
    return (
        f"{model} is quantized, but merging its adapter moves weights off their grid. The matrices "
        "that it changes are exported as a float model's are."
    )


def _fake_quantize(name: str, weight: Tensor, quantizer: Any) -> Unpacked:
    """What a module that is prepared for training would multiply by in its next step."""
    config = quantizer.config
    if not getattr(config, "is_symmetric", False):
        raise already_quantized(f"{name} is trained for asymmetric or floating-point levels")
    bits = _bits(name, config.dtype)
    quantizer = copy.copy(quantizer)  # a call records its scales in the quantizer
    try:
        with torch.no_grad():
            values = quantizer.forward(weight).float()
    except ValueError as error:  # scales that are to be learned, and have not been initialized
        raise NibbleError(f"Cannot quantize {name}: {error}") from None
    scales = quantizer.scale.detach().float()
    codes = torch.unflatten(values, 1, (scales.shape[1], -1)) / scales[..., None]
    codes = codes.nan_to_num(0).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).flatten(1)
    scales = scales.where(values.isfinite().all(), torch.nan)  # to be refused as any NaN is
    return _symmetric(name, codes, scales, None, bits), weight.dtype


def _symmetric(
    name: str, codes: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int
) -> GridMatrix:
    if zero_points is not None and zero_points.any():
        raise already_quantized(f"{name} is asymmetric, with zero points")
    lowest, highest = (int(extreme) for extreme in codes.aminmax())
    if lowest < -(2 ** (bits - 1)) or highest >= 2 ** (bits - 1):
        raise _damaged(name)
    return GridMatrix(codes.to("cpu", torch.int8), scales.detach().to("cpu", torch.float32), bits)


def _bits(name: str, dtype: object) -> int:
    kind = str(dtype).rpartition(".")[2].lower()  # torch.int4, or torchao's stand-in for it
    if kind not in _BITS:
        raise already_quantized(f"{name} is {kind}")
    return _BITS[kind]


def _require_readable(name: str, kind: str) -> None:
    if kind == "DTensor":
        raise NibbleError(f"{name} is sharded over processes. Save the model, and export that.")
    if kind not in _READABLE:
        raise already_quantized(f"{name} is stored as {kind}")


def _damaged(name: str) -> NibbleError:
    return NibbleError(
        f"The quantized tensor {name} is damaged, or lacks the metadata that torchao saves with "
        "it. Save the model again with save_pretrained."
    )
