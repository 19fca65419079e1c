"""One call of the XNNPACK delegate, written a node at a time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as xnn
from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import (
    serialize_xnnpack_binary,
)
from torch import Tensor

from nibblelm.export.xnnpack.encodings import ENCODINGS
from nibblelm.export.xnnpack.program import TOKENS, Program, Shape, Value
from nibblelm.quant.matrix import Matrix, QuantizedMatrix

_NO_ID = 2**32 - 1
_EXTERNAL_INPUT, _EXTERNAL_OUTPUT = 1, 2
_KEEP_DIMS = 0x40
_FLOATS = {torch.float32: "fp32", torch.float16: "fp16"}


@dataclass(frozen=True)
class Node:
    """A tensor inside a graph. In a sum or a product, the right side broadcasts to the left."""

    graph: Graph
    id: int
    shape: Shape

    def __add__(self, other: Node | Tensor) -> Node:
        return self.graph.apply(xnn.XNNAdd, self, other)

    def __mul__(self, other: Node | Tensor) -> Node:
        return self.graph.apply(xnn.XNNMultiply, self, other)

    def __sub__(self, other: Node | Tensor) -> Node:
        return self.graph.apply(xnn.XNNSubtract, self, other)

    def maximum(self, other: Node | Tensor) -> Node:
        return self.graph.apply(xnn.XNNMaximum, self, other)

    def minimum(self, other: Node | Tensor) -> Node:
        return self.graph.apply(xnn.XNNMinimum, self, other)

    def tanh(self) -> Node:
        return self.graph.apply(xnn.XNNTanh, self)

    def square(self) -> Node:
        return self.graph.apply(xnn.XNNSquare, self)

    def rsqrt(self) -> Node:
        return self.graph.apply(xnn.XNNReciprocalSquareRoot, self)

    def sigmoid(self) -> Node:
        return self.graph.apply(xnn.XNNSigmoid, self)

    def reshape(self, *shape: int) -> Node:
        return self.graph.add(
            xnn.XNNStaticReshape, shape, input_id=self.id, num_dims=len(shape), new_shape=shape
        )

    def narrow(self, axis: int, start: int, size: int) -> Node:
        if size == self.shape[axis]:
            return self
        offsets, shape = _with((0,) * len(self.shape), axis, start), _with(self.shape, axis, size)
        return self.graph.add(
            xnn.XNNStaticSlice,
            shape,
            input_id=self.id,
            num_dims=len(shape),
            offsets=offsets,
            sizes=shape,
        )

    # The rest work along the last axis.

    def mean(self) -> Node:
        """The delegate's only reduction is pooling, so each row becomes a one-channel image."""
        *rows, width = self.shape
        images = self.reshape(*rows, 1, width, 1)
        means = self.graph.add(
            xnn.XNNGlobalAvgPooling2d, (*rows, 1, 1, 1), input_id=images.id, flags=_KEEP_DIMS
        )
        return means.reshape(*rows, 1)

    def join(self, other: Node) -> Node:
        shape = _with(self.shape, -1, self.shape[-1] + other.shape[-1])
        ids = (self.id, other.id, _NO_ID, _NO_ID, _NO_ID)
        inputs = {f"input{number}_id": id for number, id in enumerate(ids, 1)}
        return self.graph.add(xnn.XNNConcatenate2, shape, axis=len(shape) - 1, **inputs)

    def pad(self, width: int) -> Node:
        if width == self.shape[-1]:
            return self
        none = (0,) * len(self.shape)
        return self.graph.add(
            xnn.XNNStaticConstantPad,
            _with(self.shape, -1, width),
            input_id=self.id,
            pre_paddings=none,
            post_paddings=_with(none, -1, width - self.shape[-1]),
            padding_value=0.0,
        )


class Graph:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._graph = xnn.XNNGraph("0", [], [], 0, [], [], [xnn.ConstantDataOffset(0, 0)])
        self._arguments: list[Value] = []
        self._rounded: dict[Node, Node] = {}

    def read(self, value: Value) -> Node:
        node = self._define(value.shape, _FLOATS[value.dtype])
        self._expose(node, value, _EXTERNAL_INPUT, self._graph.input_ids)
        return node if value.dtype == torch.float32 else self.apply(xnn.XNNConvert, node)

    def source(self, node: Node) -> Value | None:
        """The value that `node` merely reads, if any. Such a node cannot also be a result."""
        tensor = self._graph.xvalues[node.id].xvalue_union
        return self._arguments[tensor.external_id] if tensor.flags == _EXTERNAL_INPUT else None

    def run(self, results: dict[Value, Node]) -> None:
        """End the graph, and have the program call it to fill these values."""
        for value, node in results.items():
            self._expose(node, value, _EXTERNAL_OUTPUT, self._graph.output_ids)
        self._graph.num_externs = len(self._arguments)
        self._program.delegate(serialize_xnnpack_binary(self._graph, bytearray()), self._arguments)

    def linear(self, x: Node, weight: Matrix, bias: Tensor | None = None) -> Node:
        if isinstance(weight, QuantizedMatrix):
            x = self._round(x, weight.codes.shape[1])
        matrix = self._matrix(weight)
        return self.add(
            xnn.XNNFullyConnected,
            _with(x.shape, -1, matrix.shape[0]),
            input1_id=x.id,
            filter_id=matrix.id,
            bias_id=_NO_ID if bias is None else self._constant(bias).id,
        )

    def apply(self, kind: Any, x: Node, other: Node | Tensor | None = None) -> Node:
        """An operator that works element by element."""
        if other is None:
            return self.add(kind, x.shape, input_id=x.id)
        other = self._constant(other) if isinstance(other, Tensor) else other
        return self.add(kind, x.shape, input1_id=x.id, input2_id=other.id)

    def add(self, kind: Any, shape: Shape, flags: int = 0, **fields: Any) -> Node:
        result = self._define(shape)
        self._graph.xnodes.append(xnn.XNode(kind(**fields, output_id=result.id, flags=flags), 0))
        return result

    def _round(self, x: Node, padded_width: int) -> Node:
        """`x` in int8, computed once however many linears read it."""
        if x not in self._rounded:
            padded = x.pad(padded_width)
            codes = self._define(padded.shape, "qdint8", scales=xnn.PerTokenDynamicQuant(1))
            self._graph.xnodes.append(xnn.XNode(xnn.XNNConvert(padded.id, codes.id, 0), 0))
            self._rounded[x] = codes
        return self._rounded[x]

    def _matrix(self, weight: Matrix) -> Node:
        if isinstance(weight, Tensor):
            return self._constant(weight)
        assert isinstance(weight, QuantizedMatrix), "XNNPACK has no ranges of rows"
        encoding = ENCODINGS[weight.codec]
        scales = self._store(weight.scales.to(encoding.scale_type))
        codes = self._store(encoding.pack(weight.codes, first_is_low=True), scales)
        quantization = encoding.quantization(weight, scales)
        return self._define(tuple(weight.codes.shape), encoding.datatype, codes, quantization)

    def _constant(self, tensor: Tensor) -> Node:
        return self._define(tuple(tensor.shape), _FLOATS[tensor.dtype], self._store(tensor))

    def _store(self, tensor: Tensor, scales: int = 0) -> int:
        """The index of a new constant. Codes give that of their `scales`, and 0 stands for none."""
        constants = self._graph.constant_data
        key = self._program.delegate_constant(tensor, packed_with=constants[scales].named_key)
        constants.append(xnn.ConstantDataOffset(2**64 - 1, tensor.nbytes, key))
        return len(constants) - 1

    def _define(self, shape: Shape, kind: str = "fp32", data: int = 0, scales: Any = None) -> Node:
        node = Node(self, len(self._graph.xvalues), shape)
        # XNNPACK takes the real sizes from each call's inputs.
        sizes = [1 if size == TOKENS else size for size in shape]
        datatype = xnn.XNNDatatype[f"xnn_datatype_{kind}"]
        value = xnn.XNNTensorValue(datatype, len(sizes), sizes, data, _NO_ID, 0, node.id)
        if scales is not None:
            value = xnn.XNNQuantizedTensorValue(value, scales)
        self._graph.xvalues.append(xnn.XValue(value))
        return node

    def _expose(self, node: Node, value: Value, flag: int, ids: list[int]) -> None:
        tensor = self._graph.xvalues[node.id].xvalue_union
        tensor.external_id, tensor.flags = len(self._arguments), flag
        self._arguments.append(value)
        ids.append(node.id)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)
