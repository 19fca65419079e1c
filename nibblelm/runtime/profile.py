"""Where the time goes while a model generates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

from nibblelm.runtime.engine.loop import Engine, Span


@dataclass
class Profile:
    """Times in seconds, filled in when the measured block ends."""

    total: float = 0.0
    forward: float = 0.0  # in the program's step
    tokens: int = 0  # that went through it, from prompts and replies
    parts: dict[str, float] = field(default_factory=dict)  # they add up to `total`


@contextmanager
def measuring(engine: Engine) -> Iterator[Profile]:
    profile = Profile()

    def count_tokens(spans: list[Span]) -> None:
        profile.tokens += sum(span.end - span.start for span in spans)

    engine.seconds = dict.fromkeys(engine.seconds, 0.0)
    engine.time_operators(True)
    began = perf_counter()
    try:
        with engine.watch(count_tokens):
            yield profile
    finally:
        profile.total = perf_counter() - began
        operators, stages = engine.time_operators(False), dict(engine.seconds)
        profile.forward = stages.pop("forward")
        profile.parts = {
            **operators,
            "between operators" if operators else "forward": profile.forward
            - sum(operators.values()),
            **stages,
            "the rest": profile.total - profile.forward - sum(stages.values()),
        }
