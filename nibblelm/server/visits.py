"""What became of a request, in the server's own words and numbers, for the log and the metrics."""

from dataclasses import dataclass
from typing import NamedTuple

from starlette.responses import Response
from starlette.types import Scope

from nibblelm.server.errors import ApiError


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass
class Visit:
    method: str
    route: str  # the pattern that the path matched
    status: int = 500  # until an answer starts
    error: ApiError | None = None
    usage: Usage | None = None
    first_token_seconds: float | None = None  # from when its replies were submitted
    seconds: float = 0.0


def visit_of(scope: Scope) -> Visit:
    visit: Visit = scope["state"]["visit"]
    return visit


def refuse(scope: Scope, error: ApiError) -> Response:
    visit_of(scope).error = error
    return error.response()
