"""Speed and memory as a user of the Python API meets them, sampling and detokenizing included."""

import random
import re
import resource
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Literal

import nibblelm
from nibblelm.artifact.manifest import Manifest, ranges_in, resident_bytes
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.progress import Progress, silent
from nibblelm.runtime.completion import Completion
from nibblelm.runtime.machine import memory_limit
from nibblelm.runtime.model import Model
from nibblelm.verify.hardware import describe_chip, describe_system


@dataclass(frozen=True)
class Rate:
    tokens: int
    seconds: float

    @property
    def per_second(self) -> float:
        return self.tokens / self.seconds

    def __str__(self) -> str:
        return f"{self.per_second:,.1f} tokens/s over {self.tokens:,}"


@dataclass(frozen=True)
class Result:
    phase: Literal["prefill", "decode"]
    tokens: int
    depth: int  # tokens in the context beforehand
    tokens_per_second: float  # the median of `runs`
    runs: tuple[float, ...]


@dataclass(frozen=True)
class MeasuredFile:
    model: str
    backend: str
    parameters: int
    encodings: dict[str, int]  # the bytes of weights in each
    program_sha256: str


@dataclass(frozen=True)
class Report:
    """It is meant to be passed on, so it holds no path, host name or user name."""

    nibblelm: str  # the version
    system: str
    chip: str
    memory_bytes: int  # what the machine or its container grants
    kernels: str
    threads: int
    kv_cache: str
    file: MeasuredFile
    results: tuple[Result, ...]
    weight_bytes_per_token: int
    peak_memory_bytes: int


def prefill_rate(completion: Completion) -> Rate:
    """Tokens found in the cache took no work, so they do not count."""
    computed = completion.prompt_tokens - completion.cached_tokens
    return Rate(computed, completion.timings.first_token_seconds)


def decode_rate(completions: Sequence[Completion]) -> Rate:
    """A completion's first token comes out of prefill, so it does not count. Nor does a label."""
    sampled = [completion for completion in completions if completion.choices is None]
    return Rate(
        sum(max(len(completion.token_ids) - 1, 0) for completion in sampled),
        sum(completion.timings.decode_seconds for completion in sampled),
    )


def weight_bytes_per_token(manifest: Manifest) -> int:
    """A decode step reads each matrix whole, but one row of an embedding that is not the head."""
    matrices = {matrix.name: matrix for matrix in manifest.matrices}
    embedding = matrices["embedding"]
    if "head" in matrices:
        table = embedding.bytes
    else:  # `xnnpack` stores a tied table twice, and only looks rows up in one copy
        table = embedding.bytes // 2 if manifest.backend == "xnnpack" else 0
    return resident_bytes(manifest) - table + table // embedding.rows


def describe_file(manifest: Manifest) -> MeasuredFile:
    encodings: dict[str, int] = {}
    for part in (it for matrix in manifest.matrices for it in ranges_in(matrix)):
        encodings[part.encoding] = encodings.get(part.encoding, 0) + part.bytes
    return MeasuredFile(
        manifest.model, manifest.backend, manifest.parameters, encodings, manifest.program.sha256
    )


def peak_memory() -> int:
    """The most bytes that this process has had resident, mapped weights included."""
    if sys.platform != "darwin":
        # Here ru_maxrss survives exec, so it may be the peak of whatever started us.
        status = Path("/proc/self/status").read_bytes()
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+) kB", status)[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS counts in bytes


def benchmark(
    path: Path,
    *,
    prefill: int | None = None,
    decode: int | None = None,
    depths: Sequence[int] = (0,),
    repeats: int = 5,
    threads: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Time prefill, and decode at each depth. Default sizes shrink to fit a short context."""
    limit = Artifact.open(path).manifest.max_context
    prefill = prefill or min(256, limit - 1)
    decode = decode or min(128, limit // 2)
    # Decoding starts from a prompt of one token at least, and prefill yields one token more.
    context = max(prefill, max(1, *depths) + decode) + 1
    if context > limit:
        raise NibbleError(
            f"this benchmark needs a context of {context:,} tokens, but {path} holds at most "
            f"{limit:,}. Ask for a shorter prefill, decode or depth."
        )
    model = nibblelm.load(path, threads=threads, context=context, speculate=False)
    cold_run(model, prefill, 2)  # pages the weights in

    def repeat(label: str, prompt_tokens: int, new_tokens: int) -> list[Completion]:
        return [cold_run(model, prompt_tokens, new_tokens) for _ in progress(repeats, label)]

    runs = [prefill_rate(completion).per_second for completion in repeat("Prefill", prefill, 1)]
    results = [Result("prefill", prefill, 0, median(runs), tuple(runs))]
    for depth in depths:
        completions = repeat(f"Decode at depth {depth}", max(1, depth), decode + 1)
        runs = [decode_rate([completion]).per_second for completion in completions]
        results.append(Result("decode", decode, depth, median(runs), tuple(runs)))
    return Report(
        nibblelm=version("nibblelm"),
        system=describe_system(),
        chip=describe_chip(),
        memory_bytes=memory_limit(),
        kernels=model.kernels,
        threads=model.threads,
        kv_cache=model.kv_cache,
        file=describe_file(model.manifest),
        results=tuple(results),
        weight_bytes_per_token=weight_bytes_per_token(model.manifest),
        peak_memory_bytes=peak_memory(),
    )


def cold_run(model: Model, prompt_tokens: int, new_tokens: int) -> Completion:
    """Generate from random tokens with the default sampling, and nothing in the cache."""
    prompt = random.Random(0).choices(range(model.manifest.vocab_size), k=prompt_tokens)
    model.clear_cache()
    return model.generate(prompt, max_new_tokens=new_tokens, ignore_eos=True, seed=0)
