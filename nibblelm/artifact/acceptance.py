"""The acceptance test that export stores and `check` replays. docs/format.md specifies it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from nibblelm.artifact.manifest import Count, TokenId

MEMBER, SOUNDNESS_MEMBER = "acceptance.json", "soundness.json"

Conversing = Literal["sound", "flawed", "unknown"]


@dataclass(frozen=True)
class Predictions:
    """A model's next-token distributions, each cut down to its top tokens and "any other"."""

    ids: list[list[TokenId]]  # [positions, top]
    log_probs: list[list[float]]  # [positions, top + 1]; the last is for all other tokens

    @classmethod
    def of(cls, log_probs: NDArray[Any], top: int) -> "Predictions":
        top = min(top, log_probs.shape[1] - 1)
        ids = np.sort(np.argpartition(log_probs, -top)[:, -top:])
        return cls(ids.tolist(), _gather(log_probs, ids).round(3).tolist())

    def kl_to(self, log_probs: NDArray[Any]) -> float:
        """The mean KL(self ‖ log_probs) over these outcomes: a lower bound of the full KL."""
        ours = np.array(self.log_probs[: len(log_probs)])
        ours -= np.logaddexp.reduce(ours, axis=1, keepdims=True)  # rounding has moved the sum
        theirs = _gather(log_probs, np.array(self.ids[: len(log_probs)]))
        return max(float((np.exp(ours) * (ours - theirs)).sum(axis=1).mean()), 0.0)


@dataclass(frozen=True)
class Probe:
    name: str
    text: str
    tokens: Annotated[list[TokenId], Meta(min_length=1)]  # of the whole text
    float_model: Predictions  # after each token from `start` on, for as many as are scored
    simulation: Predictions
    rounding_noise: float  # the KL that rounding activations adds to the simulation
    prompt_tokens: Count  # so many of `tokens` prompt the sample
    float_continues: bool  # whether the float model goes on from that prompt with real text
    start: TokenId = 0

    def loss(self, log_probs: NDArray[Any]) -> float:
        """Nats a token, from a model's predictions at the scored positions."""
        targets = self.tokens[self.start + 1 :][: len(log_probs)]
        losses = -log_probs[np.arange(len(targets)), targets]
        return float(losses.mean()) if targets else math.log(log_probs.shape[1])


@dataclass(frozen=True)
class AcceptanceTest:
    probes: Annotated[list[Probe], Meta(min_length=1)]


@dataclass(frozen=True)
class TemplateEvidence:
    untrained_markers: list[str]  # the template writes them, and their embeddings are untrained
    unused_markers: list[str]  # they are trained, and the template writes plain text instead
    separator_loss: float  # the float model's, on all that lies between a question and its answer
    end_loss: float  # and on the marker after the answer


@dataclass(frozen=True)
class Soundness:
    """The second part of the test. The first release's files have none."""

    probes: list[Probe]  # in other scripts, and at late positions
    float_losses: dict[str, float]  # nats a token, on each probe of both parts
    template: TemplateEvidence | None
    conversation: Conversing  # the float model's


def is_looping(tokens: Sequence[int]) -> bool:
    """Whether under a third of the pairs of neighbouring tokens are new."""
    return 3 * len(set(pairwise(tokens))) < len(tokens) - 1


def _gather(log_probs: NDArray[Any], ids: NDArray[Any]) -> NDArray[np.float64]:
    """[positions, top + 1]: the log-probabilities of `ids`, then of all the others together."""
    others = np.exp(log_probs)
    np.put_along_axis(others, ids, 0, axis=1)
    rest = others.sum(axis=1, keepdims=True, dtype=np.float64).clip(min=1e-30)
    return np.hstack([np.take_along_axis(log_probs, ids, axis=1), np.log(rest)])
