"""A trial compilation of a grammar, in a child process whose time and memory the system limits.

llguidance meters most of its work, but not all: `a?a?a?...` costs the square of its length, and
terminals made of terminals are exponential. Nothing can stop such a call in its own process.
This file is also the child's script, so its first imports are only those that the child needs.
"""

import os
import resource
import sys
from contextlib import suppress
from types import SimpleNamespace

MAX_SECONDS = 2  # of CPU time
MAX_HEAP_BYTES = MAX_STACK_BYTES = 64 << 20
_STARTED, _COMPILED = b"started\n", b"compiled\n"


def fits_limits(grammar: str, vocab_size: int) -> bool:
    """Whether it compiles, or fails to, within the limits. It takes a `spaced_grammar`."""
    from subprocess import PIPE, Popen

    import llguidance

    from nibblelm.host import native_section

    folder = llguidance.__path__[0]
    command = [sys.executable, "-S", "-P", __file__, folder, str(vocab_size)]
    with native_section():  # a fork at this moment would keep the child's pipes open
        # In a session of its own, since Ctrl-C is for the host to handle.
        child = Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, start_new_session=True)
    progress, errors = child.communicate(grammar.encode() + b"\n")
    # The exit status is lost to a host that ignores SIGCHLD, so the child says how far it came.
    if _STARTED not in progress:
        raise ChildProcessError(errors.decode(errors="replace").strip().rpartition("\n")[2])
    return _COMPILED in progress


def plain_tokenizer(tokens: list[bytes], special_ids: list[int], eos_id: int) -> SimpleNamespace:
    """llguidance's TokenizerWrapper without a way to encode text, which only forcing needs."""
    return SimpleNamespace(
        is_tokenizer_wrapper=True,
        tokens=tokens,
        special_token_ids=special_ids,
        eos_token_id=eos_id,
        bos_token_id=None,
    )


def _compile_from_stdin(llguidance_folder: str, vocab_size: int) -> None:
    sys.path.append(llguidance_folder)
    library = __import__("_lib")  # the package around the extension takes 100 ms to import
    # Bytes alone are quick to index. A grammar may name any of the model's ids, so those exist too.
    tokens = [bytes([byte]) for byte in range(256)] + [b""] * vocab_size
    tokenizer = library.LLTokenizer(plain_tokenizer(tokens, [], len(tokens) - 1), slices=[])
    grammar = sys.stdin.readline()
    for kind, limit in [
        (resource.RLIMIT_CPU, MAX_SECONDS),
        (resource.RLIMIT_DATA, MAX_HEAP_BYTES),
        (resource.RLIMIT_STACK, MAX_STACK_BYTES),
        (resource.RLIMIT_CORE, 0),
    ]:
        ceiling = resource.getrlimit(kind)[1]
        value = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        with suppress(ValueError, OSError):  # macOS refuses a heap limit below what is mapped
            resource.setrlimit(kind, (value, value))
    os.write(1, _STARTED)

    matcher = library.LLMatcher(tokenizer, grammar, log_level=0)
    matcher.consume_token(ord(" "))
    matcher.compute_bitmask()
    os.write(1, _COMPILED)
    os._exit(0)


if __name__ == "__main__":
    _compile_from_stdin(sys.argv[1], int(sys.argv[2]))
