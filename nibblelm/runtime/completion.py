"""A reply: as pieces of text while it grows, and as a whole once it has ended."""

from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Literal

from nibblelm.errors import NibbleError
from nibblelm.runtime.engine import Engine
from nibblelm.runtime.requests import Generation
from nibblelm.runtime.stops import StopFilter
from nibblelm.runtime.tokenizer import Detokenizer


@dataclass(frozen=True)
class Timings:
    first_token_seconds: float  # from submission to the first sampled token
    decode_seconds: float  # from the first of `token_ids` to the last


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # the new tokens, without the stop token that ended them
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int  # the part of `prompt_tokens` that was already in the cache
    timings: Timings = field(compare=False)


class Stream(Iterator[str]):
    """Yields pieces that join to the reply's text. Closing or dropping it cancels the reply."""

    def __init__(self, pieces: Generator[str, None, Completion]) -> None:
        self._pieces = pieces
        self._completion: Completion | None = None

    def __next__(self) -> str:
        try:
            return next(self._pieces)
        except StopIteration as end:
            self._completion = self._completion or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._pieces.close()

    @property
    def completion(self) -> Completion:
        if self._completion is None:
            raise NibbleError("A stream has a completion only once it has been read to its end.")
        return self._completion


def read_reply(
    engine: Engine, request: Generation, detokenizer: Detokenizer, stops: StopFilter
) -> Generator[str, None, Completion]:
    """Run a request and yield its text. Other callers' steps may take it ahead of this reader."""
    tokens, position = request.tokens, request.prompt_tokens
    pieces = []
    met_stop_id = False
    submitted_at = perf_counter()

    def has_news() -> bool:
        return request.finished or position < len(tokens)

    try:
        engine.submit(request)
        while not stops.stopped:
            engine.run_until(has_news)
            if position == len(tokens):
                if request.error:
                    raise request.error
                break
            if met_stop_id := tokens[position] in request.stop_ids:
                break
            piece = stops.push(detokenizer.push(tokens[position]))
            position += 1
            if piece:
                pieces.append(piece)
                yield piece
    finally:
        request.finished = True

    if not stops.stopped and (piece := stops.push(detokenizer.flush()) + stops.held):
        pieces.append(piece)
        yield piece
    token_ids = tokens[request.prompt_tokens : position]
    times = request.sampled_at[: len(token_ids) or 1] or [submitted_at]
    return Completion(
        text="".join(pieces),
        token_ids=token_ids,
        finish_reason="stop" if met_stop_id or stops.stopped else "length",
        prompt_tokens=request.prompt_tokens,
        cached_tokens=request.reused if request.sampled_at else 0,
        timings=Timings(times[0] - submitted_at, times[-1] - times[0]),
    )
