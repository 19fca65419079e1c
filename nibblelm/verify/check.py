"""Is an artifact intact, computed right and good enough? docs/checking.md has the margins."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec
import numpy as np

from nibblelm.artifact.acceptance import MEMBER, AcceptanceTest, Probe
from nibblelm.artifact.archive import damaged
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.progress import Progress, silent
from nibblelm.runtime.threads import choose_threads
from nibblelm.verify.replay import NotFiniteError, ProbeResult, Replayer

DEFAULT_MAX_KL = 1.0


@dataclass(frozen=True)
class Tolerance:
    """How far a back end may stray from the simulation."""

    noise_factor: float  # times the noise that export measured for this model and back end
    floor: float  # for what is not rounding of activations: the cache, the order of sums
    exact_decode: bool


# Two runs that round independently are about twice the noise apart. `xnnpack` rounds more coarsely,
# which leaves less room between its noise and a mild fault.
TOLERANCES = {
    "fused": Tolerance(noise_factor=5, floor=5e-4, exact_decode=True),
    "xnnpack": Tolerance(noise_factor=4, floor=5e-4, exact_decode=False),
}
TOLERANCES["aoti"] = TOLERANCES["fused"]  # the same kernels

_COPY_AGAIN = "Copy or export the file again."
_MISCOMPUTED = (
    "The file or the runtime is at fault, not the recipe. If NIBBLELM_KERNELS=portable passes, "
    "it is this CPU's kernels; if not, export again with this version of nibblelm."
)
_MORE_BITS = (
    "Export with calibration, smaller groups or more bits (--quantize quality, or int8), "
    "or accept the loss with a higher --max-kl."
)


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    finding: str
    remedy: str  # what to try if it failed


@dataclass(frozen=True)
class Report:
    """A failure that makes later questions pointless ends the check, and leaves figures None."""

    verdicts: list[Verdict]
    kernels: str | None = None
    simulation_kl: float | None = None
    simulation_kl_limit: float | None = None
    float_kl: float | None = None
    probes: list[ProbeResult] = field(default_factory=list)

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if not verdict.passed]


def check_artifact(
    path: str | os.PathLike[str],
    *,
    max_kl: float | None = None,
    max_probes: int | None = None,
    checksums: bool = True,
    threads: int | None = None,
    progress: Progress = silent,
) -> Report:
    """Replay the stored test. Raises only if the file or its test cannot be read."""
    max_kl = DEFAULT_MAX_KL if max_kl is None else max_kl
    artifact = Artifact.open(path)
    verdicts = [_judge_checksums(artifact)] if checksums else []
    if checksums and not verdicts[0].passed:
        return Report(verdicts)  # a damaged program is better not run

    probes = _read_test(artifact).probes[:max_probes]
    replayer = Replayer(artifact, probes, choose_threads(threads))
    kernels = replayer.model.kernels
    verdicts.append(_judge_tokenizer(replayer, probes))
    try:
        results = [replayer.replay(probes[index]) for index in progress(len(probes), "Probe")]
    except NotFiniteError as error:
        remedy = "The weights are damaged, or the arithmetic overflows: try --dtype fp32."
        return Report([*verdicts, Verdict("logits", False, str(error), remedy)], kernels)

    def mean(values: Iterator[float]) -> float:
        return float(np.average(list(values), weights=[result.positions for result in results]))

    tolerance = TOLERANCES[artifact.manifest.backend]
    limit = tolerance.floor + tolerance.noise_factor * mean(r.rounding_noise for r in results)
    simulation_kl = mean(result.simulation_kl for result in results)
    float_kl = mean(result.float_kl for result in results)
    verdicts += [
        Verdict("logits", True, "finite", ""),
        _judge_kl("simulation", simulation_kl, limit, "the simulation", _MISCOMPUTED),
        _judge_decode(results, None if tolerance.exact_decode else limit),
        _judge_kl("quality", float_kl, max_kl, "the float model", _MORE_BITS),
        _judge_samples(results),
    ]
    return Report(verdicts, kernels, simulation_kl, limit, float_kl, results)


def _read_test(artifact: Artifact) -> AcceptanceTest:
    if MEMBER not in artifact.members():
        raise NibbleError(f"{artifact.path} holds no acceptance test. Export the model again.")
    try:
        test = msgspec.json.decode(artifact.read(MEMBER), type=AcceptanceTest)
        for probe in test.probes:
            _validate(probe, artifact.manifest.vocab_size)
    except ValueError as error:
        raise damaged(artifact.path, f"its acceptance test is invalid ({error})") from None
    return test


def _validate(probe: Probe, vocab_size: int) -> None:
    positions, top = np.shape(probe.simulation.ids)
    for predictions in (probe.float_model, probe.simulation):
        shapes = np.shape(predictions.ids), np.shape(predictions.log_probs)
        if shapes != ((positions, top), (positions, top + 1)):
            raise ValueError(f"the tables of probe {probe.name!r} differ in shape")
        if np.max(predictions.ids) >= vocab_size:
            raise ValueError(f"probe {probe.name!r} has ids outside the vocabulary")


def _judge_checksums(artifact: Artifact) -> Verdict:
    members = artifact.members()
    try:
        for member in members:
            artifact.read(member)  # which verifies its CRC-32
    except NibbleError:
        return Verdict("checksums", False, f"{member} has changed since export", _COPY_AGAIN)
    if not artifact.is_intact():
        return Verdict("checksums", False, "the program has changed since export", _COPY_AGAIN)
    return Verdict("checksums", True, f"the program and {len(members)} members are intact", "")


def _judge_tokenizer(replayer: Replayer, probes: list[Probe]) -> Verdict:
    wrong = [probe.name for probe in probes if replayer.model.tokenize(probe.text) != probe.tokens]
    finding = f"other ids than at export for {', '.join(wrong)}" if wrong else "the ids of export"
    remedy = "The file has the wrong tokenizer, or its library has changed. Export it again."
    return Verdict("tokenizer", not wrong, finding, remedy)


def _judge_kl(name: str, kl: float, limit: float, reference: str, remedy: str) -> Verdict:
    return Verdict(name, kl <= limit, f"KL {kl:.3g} from {reference}, limit {limit:.3g}", remedy)


def _judge_decode(results: list[ProbeResult], limit: float | None) -> Verdict:
    """With no limit, decode must give the very logits that prefill does."""
    kl = float(np.mean([result.decode_kl for result in results]))
    if limit is not None:
        return _judge_kl("decode", kl, limit, "chunked prefill", _MISCOMPUTED)
    exact = all(result.decode_is_exact for result in results)
    finding = "identical to chunked prefill" if exact else f"differs from prefill, by KL {kl:.3g}"
    return Verdict("decode", exact, finding, _MISCOMPUTED)


def _judge_samples(results: list[ProbeResult]) -> Verdict:
    judged = [result for result in results if result.float_continues]
    flaws = [f"{result.name} is {result.sample_flaw}" for result in judged if result.sample_flaw]
    if flaws:
        finding = f"{', '.join(flaws)}, unlike the float model's"
    elif judged:
        finding = f"{len(judged)} of {len(results)} judged, none empty or looping"
    else:
        finding = (
            "not judged: the float model itself predicts the probes badly. "
            "Is it untrained, or was it given another model's tokenizer?"
        )
    remedy = "Look at the stop tokens (nibblelm inspect), or export with more bits."
    return Verdict("samples", not flaws, finding, remedy)
