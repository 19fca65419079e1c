"""Broken copies of a sound artifact, with valid checksums, as a faulty exporter would write them.

`python -m tests.faults ARTIFACT` prints what `check` measures on the file and on each fault.
"""

import hashlib
import json
import sys
import tempfile
import zipfile
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from nibblelm.artifact.archive import MEMBER_FOLDER, append_members
from nibblelm.artifact.reader import Artifact
from nibblelm.quant.codecs import (
    CODECS,
)
from nibblelm.quant.packing import PackedMatrix, pack, unpack
from nibblelm.runtime.programs.fused import FusedProgram
from nibblelm.runtime.programs.xnnpack import XnnpackProgram
from nibblelm.verify.check import check

check_fidelity = partial(check, fidelity_only=True)  # a random model fails the other verdicts


class Parts:
    """An artifact taken apart."""

    def __init__(self, path):
        self.manifest = Artifact.open(path).manifest
        self.program = path.read_bytes()[: self.manifest.program.bytes]
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            self.members = {name.removeprefix(MEMBER_FOLDER): archive.read(name) for name in names}

    def write(self, path, *, program=None, members=None):
        """Put it together again with these changes. A member of None is left out."""
        program, members = program or self.program, self.members | (members or {})
        manifest = json.loads(members["manifest.json"])
        manifest["program"]["sha256"] = hashlib.sha256(program).hexdigest()
        members["manifest.json"] = json.dumps(manifest).encode()
        path.write_bytes(program)
        append_members(path, {name: data for name, data in members.items() if data is not None})
        return path

    def edited(self, member, edit):
        """The `members` of a copy in which `edit` has changed this JSON member."""
        document = json.loads(self.members[member])
        edit(document)
        return {member: json.dumps(document).encode()}

    def with_matrices(self, change, prefix="layers.", suffix=""):
        """The program with `change` applied to each matrix whose name starts and ends so."""
        program = bytearray(self.program)
        for stored, start in self._matrix_offsets:
            if stored.name.startswith(prefix) and stored.name.endswith(suffix):
                place, swiglu = slice(start, start + stored.bytes), "gate_up" in stored.name
                panels = torch.frombuffer(program[place], dtype=torch.uint8)
                panels = panels.view(-(-stored.rows // 32), -1)
                packed = PackedMatrix(
                    panels, [it.name for it in CODECS].index(stored.encoding), stored.group_size
                )
                matrix = change(unpack(packed, stored.rows, stored.columns, swiglu=swiglu))
                program[place] = pack(matrix, swiglu=swiglu).panels.numpy().tobytes()
        return program

    def with_delegate_codes(self, change, only_one=False):
        """An int4 `xnnpack` program with `change` applied to its feed-forward matrices' bytes."""
        from executorch.exir._serialize._program import deserialize_pte_binary

        down = next(stored for stored in self.manifest.matrices if stored.name.endswith("down"))
        blobs = deserialize_pte_binary(self.program).named_data.buffers
        blobs = [bytes(blob) for blob in blobs if len(blob) == down.rows * down.columns // 2]
        program = bytearray(self.program)
        for blob in [blobs[len(blobs) // 2]] if only_one else blobs:
            start = self.program.index(blob[:4096])
            program[start : start + len(blob)] = change(np.frombuffer(blob, np.uint8)).tobytes()
        return program

    @cached_property
    def _matrix_offsets(self):
        from executorch.exir._serialize._program import deserialize_pte_binary

        program = deserialize_pte_binary(self.program).program
        plan = program.execution_plan[0]
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        weights = (
            bytes(program.constant_buffer[plan.values[call.args[3]].val.data_buffer_idx].storage)
            for call in calls
            if "linear" in plan.operators[call.op_index].name
        )
        # The layers' linears run in the manifest's order, perhaps after a change of basis.
        return [
            (stored, self.program.index(next(w for w in weights if len(w) == stored.bytes)[:4096]))
            for stored in self.manifest.matrices
            if stored.name.startswith("layers.")
        ]


def swapped_nibbles(parts):
    def swap(matrix):
        return replace(matrix, codes=matrix.codes.unflatten(1, (-1, 2, 4)).flip(2).flatten(1))

    return {"program": parts.with_matrices(swap)}


def zeroed_scales(parts, layer=None, matrix=""):
    layer = len(parts.manifest.cache) // 2 if layer is None else layer

    def zero(matrix):
        if matrix.row_scales is not None:  # a multiplier cannot be 0
            return replace(matrix, row_scales=torch.zeros_like(matrix.row_scales))
        return replace(matrix, scales=torch.zeros_like(matrix.scales))

    return {"program": parts.with_matrices(zero, f"layers.{layer}.", matrix)}


def wrong_group_size(parts):
    """Each scale is applied to twice as many columns as it was made for."""

    def widen(matrix):
        return replace(matrix, scales=matrix.scales[:, torch.arange(matrix.scales.shape[1]) & ~1])

    return {"program": parts.with_matrices(widen)}


def wrong_rope_layout(parts):
    """The rows of q and k are laid out for turning adjacent pairs."""
    spec = parts.manifest.spec

    def interleave(matrix):
        heads = torch.arange(len(matrix.codes)).view(-1, spec["head_dim"])
        turned, values = heads.split([spec["n_heads"] + spec["n_kv_heads"], spec["n_kv_heads"]])
        order = torch.cat([turned.unflatten(1, (2, -1)).mT.flatten(), values.flatten()])
        return replace(matrix, codes=matrix.codes[order], scales=matrix.scales[order])

    return {"program": parts.with_matrices(interleave, suffix="qkv")}


def wrong_tokenizer(parts):
    """One of the same kind and size that has learnt only half of the merges."""

    def forget(tokenizer):
        del tokenizer["model"]["merges"][len(tokenizer["model"]["merges"]) // 2 :]

    return {"members": parts.edited("tokenizer", forget)}


def swapped_delegate_nibbles(parts):
    return {"program": parts.with_delegate_codes(lambda codes: codes << 4 | codes >> 4)}


def zeroed_delegate_matrix(parts):
    return {"program": parts.with_delegate_codes(lambda codes: codes & 0 | 0x88, only_one=True)}


def decode_off_by_one(program_type=FusedProgram):
    """A fault of the runtime, for as long as this context lasts."""
    sound = program_type.step

    def step(program, step):
        if len(step.tokens) == 1:
            step = step._replace(positions=[max(step.positions[0] - 1, 0)])
        return sound(program, step)

    return patch.object(program_type, "step", step)


def prefill_reversed(program_type=FusedProgram):
    """Only passes of several tokens go wrong: those before the first wanted row change places."""
    sound = program_type.step

    def step(program, step):
        end = step.logit_rows[0] if step.logit_rows else len(step.tokens)
        return sound(program, step._replace(tokens=step.tokens[:end][::-1] + step.tokens[end:]))

    return patch.object(program_type, "step", step)


FILE_FAULTS = (swapped_nibbles, zeroed_scales, wrong_group_size, wrong_rope_layout, wrong_tokenizer)
XNNPACK_FAULTS = (swapped_delegate_nibbles, zeroed_delegate_matrix)


def main(path):
    def show(name, file, context=None):
        with context or nullcontext():
            report = check_fidelity(file)
        print(
            f"{name:24} simulation {report.simulation_kl:.2g} of {report.simulation_kl_limit:.2g},",
            f"float {report.float_kl:.2g},",
            f"decode {sum(probe.decode_kl for probe in report.probes) / len(report.probes):.2g},",
            f"fails {[verdict.name for verdict in report.failures]}",
        )

    show("sound", path)
    parts = Parts(path)
    fused = parts.manifest.backend == "fused"
    for fault in (decode_off_by_one, prefill_reversed):
        show(fault.__name__, path, fault(FusedProgram if fused else XnnpackProgram))
    with tempfile.TemporaryDirectory() as folder:
        for fault in FILE_FAULTS if fused else XNNPACK_FAULTS:
            show(fault.__name__, parts.write(Path(folder, "faulty.pte"), **fault(parts)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
