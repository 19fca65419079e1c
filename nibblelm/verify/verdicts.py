"""What `check` reports."""

from dataclasses import dataclass, field
from typing import Literal

from nibblelm.verify.replay import ProbeResult

Blame = Literal["export", "checkpoint"]


@dataclass(frozen=True)
class Verdict:
    name: str
    passed: bool
    finding: str
    remedy: str = ""  # what to try if it failed
    blame: Blame = "export"  # "checkpoint" if no export of this model would pass


@dataclass(frozen=True)
class Report:
    """A failure that makes later questions pointless ends the check, and leaves figures None."""

    verdicts: list[Verdict]
    kernels: str | None = None
    simulation_kl: float | None = None
    simulation_kl_limit: float | None = None
    float_kl: float | None = None
    probes: list[ProbeResult] = field(default_factory=list)
    further_probes: list[ProbeResult] = field(default_factory=list)

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if not verdict.passed]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        """Or `assert nibblelm.check(path)` could never fail."""
        return self.passed

    def __repr__(self) -> str:
        """What pytest shows when an assertion fails."""
        return "<Report: passed>" if self.passed else f"<Report: failed\n{explain(self.failures)}>"


def explain(failures: list[Verdict]) -> str:
    """Verdicts run from causes to symptoms, so the first one's remedy is the one to try."""
    findings = "".join(f"  {verdict.name}: {verdict.finding}\n" for verdict in failures)
    return findings + failures[0].remedy
