"""Compile the NEON tiles, count their inner loops' instructions, and ask llvm-mca for the cycles.

    python -m benchmarks.arm_loops --llama llama.cpp

It needs no ARM hardware, and measures none: llvm-mca models a core's pipelines, and takes every
load to hit the L1 cache. Use version 19 or later: 14 has no model of the Neoverse cores.
With --llama, each table ends with llama.cpp's Q4_0 loops, disassembled from its ARM builds.
"""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.arm_builds import llama_libraries
from nibblelm.errors import NibbleError

NATIVE = Path(__file__).parents[1] / "native"
# The flags are those of native/kernels.cmake.
COMPILERS = {
    "GCC": "aarch64-linux-gnu-g++ -fno-schedule-insns -frename-registers -mtune=cortex-a55",
    "clang": "clang++-19 --target=aarch64-linux-gnu",
}
FLAGS = "-std=c++17 -O3 -ffp-contract=off -fno-math-errno -fPIC"
ITERATIONS = 100
MULTIPLY_ADDS = {"sdot": 16, "smmla": 32}


class TileSet(NamedTuple):
    name: str
    architecture: str
    tile_tokens: int
    cores: tuple[str, ...]
    strip_tile: tuple[str, int] | None = None  # its name and its tokens
    unpacks: bool = False
    llama_build: str | None = None


class Loop(NamedTuple):
    name: str
    function: str  # how its demangled name starts, less the instruction set
    work: int  # in a pass: multiply-adds, or values unpacked or rounded
    outermost: bool = False
    holds: str = "sdot|smmla|smlal"  # an instruction that tells it from the function's other loops


I8MM_CORES = ("neoverse-n2", "neoverse-v2")
DOTPROD_CORES = ("cortex-a55", "neoverse-n1", *I8MM_CORES)
SETS = [
    TileSet("neon", "armv8-a", 3, ("cortex-a53", "cortex-a72")),
    TileSet(
        "neon-dotprod",
        "armv8.2-a+dotprod",
        6,
        DOTPROD_CORES,
        ("SdotStripTile", 12),
        llama_build="dotprod",
    ),
    TileSet(
        "neon-i8mm",
        "armv8.2-a+dotprod+i8mm",
        6,
        I8MM_CORES,
        ("SmmlaStripTile", 8),
        unpacks=True,
        llama_build="i8mm",
    ),
]

# A pass covers 32 columns of 4 rows, for one token or for 16.
LLAMA_LOOPS = {
    build: [
        Loop("llama.cpp Q4_0 decode", f"ggml_gemv_q4_0_{layout}_q8_0", 4 * 32),
        Loop("llama.cpp Q4_0 prefill", f"ggml_gemm_q4_0_{layout}_q8_0", 16 * 4 * 32),
    ]
    for build, layout in {"dotprod": "4x4", "i8mm": "4x8"}.items()
}


def codec_type(name: str) -> str:
    """Of an encoding such as int5i, as c++filt spells it."""
    codes = "ByteCodes" if name == "int8" else f"NarrowCodes<{name[3]}> "
    return f"{'Integer' if name.endswith('i') else 'Float'}ScaleCodec<{codes}>"


def loops_of(tiles: TileSet) -> list[Loop]:
    """With groups of 32, a block is a pass of a quantized tile's outer loop, scales and all."""
    tokens, block = tiles.tile_tokens, 32 * 32

    def packed(name: str) -> list[Loop]:
        function = f"quantized_tile<{codec_type(name)}, %d, %d, 1, %s>"
        return [
            Loop(f"{name} decode", function % (1, 8, "true"), block, outermost=True),
            Loop(
                f"{name}, {tokens} tokens", function % (tokens, 2, "false"), tokens * 8 * 32, True
            ),
        ]

    def unpacking(name: str) -> Loop:
        function = f"StripReader<>::unpack_as<{codec_type(name)}"
        return Loop(f"{name} unpacking", function, block, True, "mul")

    loops = packed("int4i")
    if tiles.strip_tile:
        name, width = tiles.strip_tile
        loops.append(Loop("int4i prefill", f"{name}::multiply<{width}>", width * 8 * 32))
        loops.append(unpacking("int4i"))
    for other in ("int3i", "int5i", "int6i"):
        loops += [packed(other)[0], *([unpacking(other)] if tiles.strip_tile else [])]
    loops += packed("int4")
    if tiles.unpacks:
        loops.append(Loop("int4 prefill", "pass_tokens<SmmlaBlockTile>", 4 * block))
        loops.append(
            Loop("int4 unpacking", f"multiply_blocks<{codec_type('int4')}", block, holds="zip1")
        )
    return [
        *loops,
        *packed("int8"),
        Loop("fp16 attention", "float_strip<6, 4, float>", 6 * 16, holds="fmla"),
        Loop("int8 attention", f"Int8Attention<>::add_values<{tokens}>", tokens * 8 * 32),
    ]


def output_of(command: list[str], text: str = "") -> str:
    return subprocess.check_output(command, input=text, text=True)


def compile_tiles(compiler: str, tiles: TileSet) -> str:
    source = NATIVE / "kernels/tiles" / f"{tiles.name.replace('-', '_')}.cpp"
    command = shlex.split(f"{compiler} {FLAGS} -march={tiles.architecture} -S -o -")
    assembly = output_of(["c++filt"], output_of([*command, f"-I{NATIVE}", str(source)]))
    unnamed = "nibble::(anonymous namespace)::"
    instruction_set = rf"<{re.escape(unnamed)}(Neon|Dotprod|I8mm)(, )?"
    return re.sub(instruction_set, "<", assembly).replace(unnamed, "")


def loops_in(function: str) -> list[list[str]]:
    """Each run of instructions from a label to a branch back to it, less any calls."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    bodies = []
    for line in function.splitlines():
        if label := re.match(r"(\.L\w+):", line):
            labels[label[1]] = len(instructions)
        elif re.match(r"\t\w", line) and not line.startswith("\tbl\t"):
            instructions.append(line.split("//")[0].strip())
            if (target := instructions[-1].split()[-1]) in labels:
                bodies.append(instructions[labels[target] :])
    return [body for body in bodies if "ret" not in body]


def our_body(assembly: str, loop: Loop) -> list[str]:
    start = re.search(rf"^(void )?(nibble::)?{loop.function}", assembly, re.MULTILINE)
    if not start:
        raise NibbleError(f"The compiler left no function {loop.function}.")
    function = assembly[start.end() : assembly.index(".cfi_endproc", start.end())]
    found = [body for body in loops_in(function) if re.search(loop.holds, " ".join(body))]
    return (max if loop.outermost else min)(found, key=len)


def llama_body(library: Path, loop: Loop) -> list[str]:
    """The shortest loop of the function that does just the stated work."""
    command = ["aarch64-linux-gnu-objdump", "--no-show-raw-insn", f"--disassemble={loop.function}"]
    listing = output_of([*command, str(library)])
    listing = re.sub(r"(\w+) <\S+>", r".L\1", listing)  # addresses become labels
    listing = re.sub(r"^ *(\w+):\t", r".L\1:\n\t", listing, flags=re.MULTILINE)
    for body in sorted(loops_in(listing), key=len):
        if sum(MULTIPLY_ADDS.get(line.split()[0], 0) for line in body) == loop.work:
            return body
    raise NibbleError(f"{library} has no loop of {loop.work} multiply-adds in {loop.function}.")


def cycles(llvm_mca: str, core: str, body: list[str]) -> float:
    command = [llvm_mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
    report = output_of(command, "\n".join(body))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0]) / ITERATIONS


def describe(llvm_mca: str, tiles: TileSet, loop: Loop, bodies: list[list[str]]) -> str:
    columns = [
        [str(len(body)) for body in bodies],
        [str(sum("[sp" in instruction for instruction in body)) for body in bodies],
        *(
            [f"{loop.work / cycles(llvm_mca, core, body):.1f}" for body in bodies]
            for core in tiles.cores
        ),
    ]
    cells = [loop.name, str(loop.work), *(" / ".join(column) for column in columns)]
    return f"| {' | '.join(cells)} |"


def table(tiles: TileSet, llvm_mca: str, llama: Path | None) -> Iterator[str]:
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(compile_tiles, compiler, tiles) for compiler in COMPILERS.values()]
    assemblies = [job.result() for job in jobs]
    header = [f"`{tiles.name}`", "Work", "Instructions", "On the stack", *tiles.cores]
    yield f"\n| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}"
    for loop in loops_of(tiles):
        yield describe(llvm_mca, tiles, loop, [our_body(assembly, loop) for assembly in assemblies])
    if llama and tiles.llama_build:
        library = llama_libraries(llama, tiles.llama_build) / "libggml-cpu.so"
        for loop in LLAMA_LOOPS[tiles.llama_build]:
            yield describe(llvm_mca, tiles, loop, [llama_body(library, loop)])


def main() -> None:
    sets = {tiles.name: tiles for tiles in SETS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--sets", nargs="+", choices=sets, default=[*sets], help="default: all")
    add("--llama", type=Path, metavar="DIR", help="its source, with build-dotprod and build-i8mm")
    add("--llvm-mca", default="llvm-mca-19", metavar="PROGRAM", help="default: %(default)s")
    args = parser.parse_args()

    print(f"Our cells are {' / '.join(COMPILERS)}. Under a core is the work it does in a cycle.")
    try:
        for name in args.sets:
            for line in table(sets[name], args.llvm_mca, args.llama):
                print(line, flush=True)
    except (NibbleError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
