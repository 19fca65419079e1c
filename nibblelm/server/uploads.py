"""Receiving bodies, within a limit on each and a limit on all of them together."""

from collections.abc import Iterator
from contextlib import contextmanager

from starlette.requests import Request

from nibblelm.server.errors import ApiError
from nibblelm.server.limits import MAX_LARGE_BODIES, SMALL_BODY_BYTES


class Uploads:
    """Small bodies are bounded by the number of connections, so large ones never keep them out."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes = max_body_bytes
        self._reserved: dict[Request, int] = {}

    @contextmanager
    def room_for(self, request: Request) -> Iterator[None]:
        """The block in which a request may be `read`, and its body held."""
        try:
            yield
        finally:
            self._reserved.pop(request, None)

    async def read(self, request: Request) -> bytes:
        """A body is refused as soon as it declares or reaches a size that there is no room for."""
        self._reserve(request, int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            self._reserve(request, len(body) + len(chunk))
            body += chunk
        return bytes(body)

    def _reserve(self, request: Request, size: int) -> None:
        if size > (limit := self._max_body_bytes):
            message = f"The body is over the limit of {limit:,} bytes. See --max-body-size."
            raise ApiError(message, status=413, code="body_too_large")
        if size > self._reserved.get(request, SMALL_BODY_BYTES):
            self._reserved[request] = size
            if sum(self._reserved.values()) > (total := MAX_LARGE_BODIES * limit):
                message = f"Large uploads are at their limit of {total:,} bytes. Try again shortly."
                raise ApiError(message, status=429, code="uploads_full")
