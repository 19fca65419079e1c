"""Uses one mutant as a user would, in a process of its own, and says how that ended."""

import os
import re
import select
import signal
import sys
import time
import traceback
from contextlib import suppress

import psutil

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.runtime.programs.aoti import _unpack_library

MAX_CPU_SECONDS, MAX_WALL_SECONDS, MAX_GROWTH_BYTES = 10, 120, 600e6
PROMPT = "Once upon a time there was a little girl who asked why 12 café birds sing. 🙂 Rivers!"
MESSAGES = [{"role": "user", "content": "Why <|im_end|>?"}]


def use(path, variant):
    if path.suffix == ".pt2":
        artifact = Artifact.open(path)
        for member in artifact.members():
            artifact.read(member)
        return _unpack_library(path, path.parent)

    is_fused = Artifact.open(path).manifest.backend == "fused"
    os.environ["NIBBLELM_KERNELS"] = "portable" if variant % 4 == 0 else best_instrumented_kernels()
    model = nibblelm.load(
        path,
        threads=2 if is_fused and variant % 16 == 1 else 1,
        kv_cache="int8" if is_fused and variant % 3 == 0 else None,
    )
    if model.manifest.text.chat_template is not None:
        model.generate(MESSAGES, **model.manifest.text.sampling | {"max_new_tokens": 1, "seed": 0})
    return model.generate(PROMPT, max_new_tokens=2, seed=0, ignore_eos=True)


def best_instrumented_kernels():
    from nibblelm import _native

    return next(name for name in _native.supported_kernels() if "vnni" not in name)


def try_in_child(path, variant):
    """The outcome and all that the child printed. Only "ran" and "refused" are good."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.dup2(writer, sys.stderr.fileno())
        try:
            use(path, variant)
            os._exit(0)
        except nibblelm.NibbleError as error:
            print(ascii(str(error)), file=sys.stderr, flush=True)
            os._exit(10)
        except BaseException:
            traceback.print_exc()
            os._exit(11)
    os.close(writer)
    excess, output = watch(psutil.Process(child), reader)
    os.close(reader)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return excess or {0: "ran", 10: "refused", 11: "raised"}.get(status, "crashed"), output


def watch(child, pipe):
    """Read the pipe to its end, or kill the child and say which limit it passed."""
    output, began = b"", time.monotonic()
    most_memory = psutil.Process().memory_info().rss + MAX_GROWTH_BYTES
    while True:
        if select.select([pipe], [], [], 0.05)[0]:
            if not (more := os.read(pipe, 1 << 16)):
                return None, output.decode(errors="replace")
            output += more
            continue
        with suppress(psutil.ZombieProcess):
            is_late = time.monotonic() - began > MAX_WALL_SECONDS
            hung = is_late or sum(child.cpu_times()) > MAX_CPU_SECONDS
            if hung or child.memory_info().rss > most_memory:
                child.send_signal(signal.SIGKILL)
                return "hung" if hung else "swelled", output.decode(errors="replace")


def died_in_executorch(report):
    """Whether AddressSanitizer's first stack reaches ExecuTorch's libraries before our code."""
    frames = re.findall(r"^ +#\d+ .*", report, re.MULTILINE)
    owners = (re.search(r"libexecutorch|nibble::", frame) for frame in frames)
    return next((owner[0] for owner in owners if owner), None) == "libexecutorch"
