"""Where the fields of an ExecuTorch program lie, so that each can be changed by itself."""

import struct
from collections import defaultdict

# The tables of ExecuTorch's schema/program.fbs: each field in order, and its type. A type is a
# `struct` letter, a table, a list of one of those, or a union's tuple. None skips a field.
SCHEMA = {
    "Program": {
        "version": "I",
        "methods": ["Method"],
        "buffers": None,
        "inline_data": None,
        "segments": ["Segment"],
        "constants": "Constants",
        "mutable_data": None,
        "named_data": ["NamedData"],
    },
    "Method": {
        "name": ["B"],
        "containers": None,
        "values": ["Value"],
        "inputs": ["i"],
        "outputs": ["i"],
        "chains": ["Chain"],
        "operators": ["Operator"],
        "delegates": ["Delegate"],
        "planned_bytes": ["q"],
    },
    "Value": {"kind": "B", "content": (None, "Null", "Int", "Bool", "Double", "Tensor")},
    "Null": {},
    "Int": {"value": "q"},
    "Bool": {"value": "B"},
    "Double": {"value": "d"},
    "Tensor": {
        "dtype": "B",
        "storage_offset": "i",
        "sizes": ["i"],
        "dim_order": ["B"],
        "requires_grad": "B",
        "constant": "I",
        "allocation": "Allocation",
        "layout": "B",
        "dynamism": "B",
    },
    "Allocation": {"buffer": "I", "offset": "I", "offset_high": "I"},
    "Chain": {"inputs": None, "outputs": None, "instructions": ["Instruction"]},
    "Instruction": {"kind": "B", "content": (None, "Call", "Call")},
    "Call": {"callee": "i", "arguments": ["i"]},
    "Operator": {"name": ["B"], "overload": ["B"]},
    "Delegate": {"id": ["B"], "graph": "Reference"},
    "Reference": {"location": "B", "index": "I"},
    "Segment": {"offset": "Q", "size": "Q"},
    "Constants": {"segment": "I", "offsets": ["Q"]},
    "NamedData": {"key": ["B"], "segment": "I"},
}


def find_fields(program):
    """{"Table.field": [(offset, letter), ...]}, with lists' lengths and fields' presence too."""
    found = defaultdict(list)

    def read(letter, at):
        return struct.unpack_from("<" + letter, program, at)[0]

    def visit(name, kind, at):
        if isinstance(kind, list):
            at += read("I", at)
            found[f"{name}.length"].append((at, "I"))
            size = 4 if kind[0] in SCHEMA else struct.calcsize(kind[0])
            for index in range(read("I", at)):
                visit(name, kind[0], at + 4 + index * size)
        elif kind in SCHEMA:
            visit_table(kind, at + read("I", at))
        else:
            found[name].append((at, kind))

    def visit_table(table, at):
        layout = at - read("i", at)
        entries = range(layout + 4, layout + read("H", layout), 2)
        for entry, (field, kind) in zip(entries, SCHEMA[table].items(), strict=False):
            if kind and (offset := read("H", entry)):
                found[f"{table}.{field}.presence"].append((entry, "H"))
                if isinstance(kind, tuple):
                    kind = kind[read("B", at + read("H", entry - 2))]
                visit(f"{table}.{field}", kind, at + offset)

    visit("root", "Program", 0)
    return dict(found)
