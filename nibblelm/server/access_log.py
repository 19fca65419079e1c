"""A line for each request. It holds nothing that a client wrote, since any of that may be a prompt.

So an error is logged by its code and never by its message, a path by the route that it matched,
and a field only if its name is one that the server knows.
"""

import logging
import re
from collections.abc import Callable, Sequence
from http import HTTPMethod
from time import monotonic

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from nibblelm.server.parsing import KNOWN_FIELDS
from nibblelm.server.visits import Visit

CLIENT_LEFT = 499  # nginx's status for this
_POLLED = ("/health", "/metrics")

_log = logging.getLogger(__name__)


class AccessLog:
    def __init__(
        self, app: ASGIApp, routes: Sequence[Route], on_end: Callable[[Visit], None]
    ) -> None:
        self._app = app
        self._routes = routes
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "OTHER"
        matches = (it.path for it in self._routes if it.path_regex.match(scope["path"]))
        visit = scope["state"]["visit"] = Visit(method, next(matches, "other"))
        began, is_answered, has_left = monotonic(), False, False

        async def receiving() -> Message:
            nonlocal has_left
            message = await receive()
            has_left |= message["type"] == "http.disconnect" and not is_answered
            return message

        async def sending(message: Message) -> None:
            nonlocal is_answered
            await send(message)
            visit.status = message.get("status", visit.status)
            is_answered = "status" not in message and not message.get("more_body")

        try:
            await self._app(scope, receiving, sending)
        finally:
            visit.seconds = monotonic() - began
            if visit.error:  # a stream that fails has already sent its 200
                visit.status = visit.error.status
            elif has_left or not is_answered:
                visit.status = CLIENT_LEFT if has_left else 500
            address, _ = scope["client"] or ("-", 0)
            _log.log(_level(visit), "%s %s", address, _line(visit))
            self._on_end(visit)


def _level(visit: Visit) -> int:
    if visit.status >= 400 and visit.status != CLIENT_LEFT:
        return logging.WARNING
    return logging.DEBUG if visit.route in _POLLED else logging.INFO


def _line(visit: Visit) -> str:
    facts: dict[str, object] = {"seconds": f"{visit.seconds:.3f}"}
    if visit.first_token_seconds is not None:
        facts["first_token_seconds"] = f"{visit.first_token_seconds:.3f}"
    if visit.usage:
        facts |= visit.usage._asdict()
    if visit.error and visit.error.code:
        facts["error"] = visit.error.code
    if visit.error and (field := re.split(r"[.[]", visit.error.param or "")[0]) in KNOWN_FIELDS:
        facts["field"] = field
    pairs = " ".join(f"{name}={value}" for name, value in facts.items())
    return f"{visit.method} {visit.route} {visit.status} {pairs}"
