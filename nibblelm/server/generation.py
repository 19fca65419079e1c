"""The life of a generating request: admitted, planned, run, and dropped if its client leaves."""

import asyncio
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from nibblelm.runtime.model import Model
from nibblelm.server import schemas
from nibblelm.server.answer import Answer
from nibblelm.server.driver import Driver
from nibblelm.server.errors import ApiError
from nibblelm.server.guards import check_key, read_body
from nibblelm.server.planner import Planner
from nibblelm.server.settings import Settings

ROUTES: dict[str, type[schemas.Request]] = {
    "/v1/chat/completions": schemas.ChatRequest,
    "/v1/completions": schemas.TextRequest,
}
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the second is nginx's


class GenerationEndpoint:
    """Plain ASGI, so that one block holds a request's place and sequences until its last byte."""

    def __init__(self, model: Model, driver: Driver, settings: Settings) -> None:
        self.requests = 0  # running or waiting
        self._model = model
        self._driver = driver
        self._settings = settings
        self._planner = Planner(model, settings.defaults)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        check_key(request, self._settings.api_key)
        with suppress(ClientDisconnect):
            body = await read_body(request, self._settings.max_body_bytes)
            if self.requests >= self._settings.max_queue:
                message = f"The queue is full, with {self.requests:,} requests. Try again shortly."
                raise ApiError(message, status=429, code="queue_full")
            self.requests += 1
            try:
                await self._answer(request, body, send)
            finally:
                self.requests -= 1

    async def _answer(self, request: Request, body: bytes, send: Send) -> None:
        scope, receive = request.scope, request.receive
        plan = await asyncio.to_thread(self._planner.plan, body, ROUTES[scope["path"]])
        answer = Answer(self._model, plan)
        with self._driver.running(plan.replies) as job:
            # With the body read, all that is left to receive is word that the client has gone.
            leaving = asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: job.cancel())
            try:
                if plan.request.stream:
                    events = answer.events(job)
                    stream = StreamingResponse(events, 200, _UNBUFFERED, "text/event-stream")
                    await stream.stream_response(send)
                else:
                    whole = Response(await answer.whole(job), media_type="application/json")
                    await whole(scope, receive, send)
            finally:
                leaving.cancel()
