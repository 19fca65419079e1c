"""The C functions by which AOTInductor's code calls our operators, written from their schemas.

Each passes its arguments on to `nibblelm_call` in native/operators/aoti_calls.cpp.
"""

from torch._ops import OpOverload
from torch.export import ExportedProgram

_CALL = "AtenTensorHandle nibblelm_call(const char*, const char*, const void* const*)"

# For a schema's type: the C type that AOTInductor passes, and its letter for `nibblelm_call`.
_TYPES = {
    "Tensor": ("AtenTensorHandle", "t"),
    "int": ("int64_t", "i"),
    "float": ("double", "n"),
    "bool": ("int32_t", "f"),
}


def shims(program: ExportedProgram) -> dict[OpOverload, list[str]]:
    """For `custom_ops_to_c_shims`, whose strings are pasted into the code after `extern`."""
    operators = (node.target for node in program.graph.nodes if node.op == "call_function")
    return {operator: [_CALL, _shim(operator)] for operator in dict.fromkeys(operators)}


def _shim(operator: OpOverload) -> str:
    parameters, pointers, kinds = [], [], ""
    for argument in operator._schema.arguments:
        optional = argument.type.kind() == "OptionalType"  # passed as a pointer, null for None
        c_type, kind = _TYPES[str(argument.type).removeprefix("Optional[").removesuffix("]")]
        parameters.append(f"{c_type}{' const*' if optional else ''} {argument.name}")
        pointers.append(argument.name if optional else f"&{argument.name}")
        kinds += kind
    name = operator.name().removeprefix("nibblelm::")
    return f"""\
__attribute__((visibility("hidden"))) AOTITorchError
aoti_torch_cpu_{name}({", ".join(parameters)}, AtenTensorHandle* result) {{
  const void* arguments[] = {{{", ".join(pointers)}}};
  *result = nibblelm_call("nibblelm::{name}.out", "{kinds}", arguments);
  return AOTI_TORCH_SUCCESS;
}}"""
