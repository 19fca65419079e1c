"""Compile the NEON tiles, count their inner loops' instructions, and ask llvm-mca for the cycles.

    python -m benchmarks.arm_loops --llvm-mca llvm-mca-19

It needs no ARM hardware, and measures none: llvm-mca models a core's pipelines, and takes every
load to hit the L1 cache. Use version 19 or later: 14 has no model of the Neoverse cores.
"""

import argparse
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

NATIVE = Path(__file__).parents[1] / "native"
# The flags are those of native/kernels.cmake.
COMPILERS = {
    "GCC": "aarch64-linux-gnu-g++ -fno-schedule-insns -frename-registers",
    "clang": "clang++ --target=aarch64-linux-gnu",
}
FLAGS = "-std=c++17 -O3 -ffp-contract=off -fno-math-errno -fPIC"
ITERATIONS = 100


class TileSet(NamedTuple):
    name: str
    architecture: str
    tile_tokens: int
    cores: tuple[str, ...]
    unpacks: bool = False


class Loop(NamedTuple):
    name: str
    function: str  # how its demangled name starts, less the instruction set
    work: int  # in a pass: multiply-adds, or values unpacked or rounded
    outermost: bool = False
    holds: str = "fmla|fmul"  # an instruction that tells it from the function's other loops


SETS = [
    TileSet("neon", "armv8-a", 3, ("cortex-a53", "cortex-a72")),
    TileSet("neon-dotprod", "armv8.2-a+dotprod", 4, ("cortex-a55", "neoverse-n1", "neoverse-v2")),
    TileSet("neon-i8mm", "armv8.2-a+dotprod+i8mm", 4, ("neoverse-n2", "neoverse-v2"), unpacks=True),
]


def loops_of(tiles: TileSet) -> list[Loop]:
    """With groups of 32, a block is a pass of a quantized tile's outer loop, scales and all."""
    tokens = tiles.tile_tokens
    unpacked = [
        Loop("int4 unpacking", "unpacked_panel<Int4>", 32 * 32, holds="ushr"),
        Loop("int4 prefill, unpacked", "pass_tokens<>", 2 * 32 * 32),
    ]
    return [
        Loop("int4 decode", "quantized_tile<Int4, 1, 8, 1>", 32 * 32, outermost=True),
        Loop(
            "int4 prefill", f"quantized_tile<Int4, {tokens}, 2, 1>", tokens * 8 * 32, outermost=True
        ),
        *(unpacked if tiles.unpacks else []),
        Loop("int8 decode", "quantized_tile<Int8, 1, 8, 1>", 32 * 32, outermost=True),
        Loop(
            "int8 prefill", f"quantized_tile<Int8, {tokens}, 2, 1>", tokens * 8 * 32, outermost=True
        ),
        Loop("fp16 attention", "float_strip<6, 4, nibble::Half>", 6 * 16),
        Loop("int8 attention", "float_strip<6, 4, signed char>", 6 * 16),
        Loop("quantize", "quantize<>", 32, outermost=True),
    ]


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.check_output(command, input=text, text=True)


def compile_tiles(compiler: str, tiles: TileSet) -> str:
    source = NATIVE / "kernels/tiles" / f"{tiles.name.replace('-', '_')}.cpp"
    command = shlex.split(f"{compiler} {FLAGS} -march={tiles.architecture} -S -o -")
    assembly = output_of(["c++filt"], output_of([*command, f"-I{NATIVE}", str(source)]))
    unnamed = "nibble::(anonymous namespace)::"
    return re.sub(rf"<{re.escape(unnamed)}\w+(, )?", "<", assembly).replace(unnamed, "")


def loop_body(assembly: str, loop: Loop) -> list[str]:
    """The instructions from a label to a branch back to it, less any calls."""
    start = re.search(rf"^void nibble::{loop.function}", assembly, re.MULTILINE)
    if not start:
        raise SystemExit(f"The compiler left no function {loop.function}.")
    function = assembly[start.end() : assembly.index(".cfi_endproc", start.end())]

    instructions: list[str] = []
    labels: dict[str, int] = {}
    bodies = []
    for line in function.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\t\w", line):
            instructions.append(line.split("//")[0].strip())
            if (target := instructions[-1].split()[-1]) in labels:
                bodies.append(instructions[labels[target] :])
    found = [body for body in bodies if "ret" not in body and re.search(loop.holds, " ".join(body))]
    body = (max if loop.outermost else min)(found, key=len)
    return [instruction for instruction in body if not instruction.startswith("bl\t")]


def cycles(llvm_mca: str, core: str, body: list[str]) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = output_of(command, "\n".join(body))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def describe(llvm_mca: str, tiles: TileSet, loop: Loop, assemblies: list[str]) -> list[str]:
    bodies = [loop_body(assembly, loop) for assembly in assemblies]
    columns = [
        [str(len(body)) for body in bodies],
        [str(sum("[sp" in instruction for instruction in body)) for body in bodies],
        *(
            [f"{loop.work / cycles(llvm_mca, core, body):.1f}" for body in bodies]
            for core in tiles.cores
        ),
    ]
    return [loop.name, str(loop.work), *(" / ".join(column) for column in columns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--llvm-mca", default="llvm-mca")
    llvm_mca = parser.parse_args().llvm_mca

    print(f"Cells are {' / '.join(COMPILERS)}. Under a core is the work it does in a cycle.")
    for tiles in SETS:
        with ThreadPoolExecutor() as pool:
            jobs = [pool.submit(compile_tiles, compiler, tiles) for compiler in COMPILERS.values()]
        assemblies = [job.result() for job in jobs]
        header = [f"`{tiles.name}`", "Work", "Instructions", "On the stack", *tiles.cores]
        print(f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
        for loop in loops_of(tiles):
            print(f"| {' | '.join(describe(llvm_mca, tiles, loop, assemblies))} |")


if __name__ == "__main__":
    main()
