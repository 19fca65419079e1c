"""An ExecuTorch program, written an instruction at a time.

Nothing is traced or partitioned, which takes ExecuTorch's exporter many minutes on a deep model.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from torch import Tensor

TOKENS = 0
"""In a shape, the number of tokens in the call. XNNPACK also writes 0 for a size that it infers."""

Shape = tuple[int, ...]

_ALIGNMENT = 64
_OVERREAD_BYTES = 16  # XNNPACK's kernels may read this far past a tensor
_SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double}


@dataclass(frozen=True)
class Value:
    """A tensor or a number in the method's table of values."""

    index: int
    shape: Shape = ()
    dtype: torch.dtype = torch.float32


class Program:
    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.planned_bytes = 0
        self._values: list[schema.EValue] = []
        self._instructions: list[schema.Instruction] = []
        self._operators: dict[str, int] = {}
        self._graphs: list[bytes] = []
        self._constants = [schema.Buffer(b"")]  # index 0 means "not a constant"
        self._named_data = NamedDataStore()

    def variable(self, *shape: int, dtype: torch.dtype = torch.float32) -> Value:
        """A tensor with memory of its own, which keeps its content from call to call."""
        high, low = divmod(self.planned_bytes, 1 << 32)
        size = math.prod(self._bounds(shape)) * dtype.itemsize + _OVERREAD_BYTES
        self.planned_bytes += size + -size % _ALIGNMENT
        return self._tensor(shape, dtype, 0, schema.AllocationDetails(1, low, high))

    def constant(self, tensor: Tensor) -> Value:
        self._constants.append(schema.Buffer(_bytes(tensor)))
        return self._tensor(tuple(tensor.shape), tensor.dtype, len(self._constants) - 1, None)

    def delegate_constant(self, tensor: Tensor, packed_with: str = "") -> str:
        """Store a tensor that XNNPACK can release once it has repacked it, and return its key.

        An app may cache the packed weights of all its models by key, so the key covers all that
        goes into them: the shape, and the constant whose key is `packed_with`.
        """
        data = _bytes(tensor)
        key = hashlib.sha256(f"{tuple(tensor.shape)}{packed_with}".encode() + data).hexdigest()
        self._named_data.add_named_data(key, data, _ALIGNMENT)
        return key

    def call(self, operator: str, *arguments: Value | float | None, out: Value) -> Value:
        self._call(operator, *arguments, out, out)  # the second is the return value
        return out

    def integer(self, operator: str, *arguments: Value | int) -> Value:
        result = self._value(0)
        self._call(operator, *arguments, result)
        return result

    def delegate(self, graph: bytes, arguments: Sequence[Value]) -> None:
        call = schema.DelegateCall(len(self._graphs), [value.index for value in arguments])
        self._graphs.append(graph)
        self._instructions.append(schema.Instruction(call))

    def write(
        self, path: Path, inputs: Sequence[Value], output: Value, facts: Mapping[str, Sequence[int]]
    ) -> None:
        """Write the instructions as `forward`, and each fact as a method that returns it."""
        forward = _method("forward", self._values, [v.index for v in inputs], [output.index])
        forward.chains[0].instructions = self._instructions
        forward.operators = [schema.Operator(*name.partition(".")[::2]) for name in self._operators]
        forward.delegates = [_delegate(index) for index in range(len(self._graphs))]
        forward.non_const_buffer_sizes = [0, self.planned_bytes]
        constant_methods = [
            _method(name, [_scalar(number) for number in numbers], [], list(range(len(numbers))))
            for name, numbers in facts.items()
        ]
        program = schema.Program(
            version=EXECUTORCH_SCHEMA_VERSION,
            execution_plan=[forward, *constant_methods],
            constant_buffer=self._constants,
            backend_delegate_data=[schema.BackendDelegateInlineData(g) for g in self._graphs],
            segments=[],
            constant_segment=schema.SubsegmentOffsets(0, []),
        )
        content = PTEFile(program, named_data=self._named_data.get_named_data_store_output())
        with path.open("wb") as file:
            serialize_pte_binary(content, extract_delegate_segments=True).write_to_file(file)

    def _call(self, operator: str, *arguments: Value | float | None) -> None:
        index = self._operators.setdefault(operator, len(self._operators))
        call = schema.KernelCall(index, [self._value(argument).index for argument in arguments])
        self._instructions.append(schema.Instruction(call))

    def _value(self, argument: Value | float | None) -> Value:
        if isinstance(argument, Value):
            return argument
        self._values.append(_scalar(argument))
        return Value(len(self._values) - 1)

    def _tensor(self, shape: Shape, dtype: torch.dtype, buffer: int, allocation: Any) -> Value:
        dynamism = schema.TensorShapeDynamism
        tensor = schema.Tensor(
            scalar_type=scalar_type_enum(dtype),
            storage_offset=0,
            sizes=self._bounds(shape),
            dim_order=list(range(len(shape))),
            requires_grad=False,
            layout=0,
            data_buffer_idx=buffer,
            allocation_info=allocation,
            shape_dynamism=dynamism.DYNAMIC_BOUND if TOKENS in shape else dynamism.STATIC,
        )
        self._values.append(schema.EValue(tensor))
        return Value(len(self._values) - 1, shape, dtype)

    def _bounds(self, shape: Shape) -> list[int]:
        return [self.max_tokens if size == TOKENS else size for size in shape]


def _method(name: str, values: list[Any], inputs: list[int], outputs: list[int]) -> Any:
    return schema.ExecutionPlan(
        name=name,
        container_meta_type=schema.ContainerMetadata("", ""),
        values=values,
        inputs=inputs,
        outputs=outputs,
        chains=[schema.Chain(inputs, outputs, instructions=[], stacktrace=None)],
        operators=[],
        delegates=[],
        non_const_buffer_sizes=[0],
    )


def _delegate(index: int) -> Any:
    graph = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, index)
    return schema.BackendDelegate("XnnpackBackend", graph, compile_specs=[])


def _scalar(number: float | None) -> Any:
    return schema.EValue(schema.Null() if number is None else _SCALARS[type(number)](number))


def _bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()
