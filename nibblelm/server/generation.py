"""The life of a generating request: admitted, planned, run, and dropped if its client leaves."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from nibblelm.runtime.model import Model
from nibblelm.server import schemas
from nibblelm.server.answer import Answer, ChatAnswer, TextAnswer
from nibblelm.server.driver import Driver
from nibblelm.server.errors import ApiError
from nibblelm.server.guards import check_key
from nibblelm.server.planner import Plan, Planner, is_costly
from nibblelm.server.responses import ResponsesAnswer
from nibblelm.server.settings import Settings
from nibblelm.server.uploads import Uploads
from nibblelm.server.visits import visit_of

_ANSWERS: dict[type[schemas.Request], type[Answer]] = {
    schemas.ChatRequest: ChatAnswer,
    schemas.TextRequest: TextAnswer,
    schemas.ResponsesRequest: ResponsesAnswer,
}
_UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # the second is nginx's
_PLANNING_THREADS = 2  # for costly requests, and as many again for the rest


class GenerationEndpoint:
    """Plain ASGI, so that one block holds a request's place and sequences until its last byte."""

    def __init__(self, model: Model, driver: Driver, settings: Settings) -> None:
        self.requests = 0  # running or waiting
        self._model = model
        self._driver = driver
        self._settings = settings
        self._planner = Planner(model, settings)
        self._uploads = Uploads(settings.max_body_bytes)
        self._quick_planning = ThreadPoolExecutor(_PLANNING_THREADS)
        self._costly_planning = ThreadPoolExecutor(_PLANNING_THREADS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, kind = Request(scope, receive), schemas.ROUTES[scope["path"]]
        check_key(request, self._settings.api_key)
        with suppress(ClientDisconnect), ExitStack() as until_answered:
            with self._uploads.room_for(request):
                body = await self._uploads.read(request)
                until_answered.enter_context(self._place_in_queue())
                # With the body read, all that is left to receive is word that the client has gone.
                leaving = asyncio.ensure_future(receive())
                until_answered.callback(leaving.cancel)
                plan = await self._plan(body, kind, has_left=leaving.done)
                del body
            job = until_answered.enter_context(self._driver.running(plan.replies))
            leaving.add_done_callback(lambda _: job.cancel())
            answer = _ANSWERS[kind](self._model, plan, visit_of(scope))
            if plan.is_stream:
                events = answer.events(job)
                stream = StreamingResponse(events, 200, _UNBUFFERED, "text/event-stream")
                await stream.stream_response(send)
            else:
                whole = Response(await answer.whole(job), media_type="application/json")
                await whole(scope, receive, send)

    @contextmanager
    def _place_in_queue(self) -> Iterator[None]:
        if self.requests >= self._settings.max_queue:
            message = f"The queue is full, with {self.requests:,} requests. Try again shortly."
            raise ApiError(message, status=429, code="queue_full")
        self.requests += 1
        try:
            yield
        finally:
            self.requests -= 1

    async def _plan(
        self, body: bytes, kind: type[schemas.Request], has_left: Callable[[], bool]
    ) -> Plan:
        def plan() -> Plan:
            if has_left():
                raise ClientDisconnect
            return self._planner.plan(body, kind)

        try:
            threads = self._costly_planning if is_costly(body, kind) else self._quick_planning
            return await asyncio.get_running_loop().run_in_executor(threads, plan)
        except RecursionError:
            raise ApiError("The request is nested too deeply.") from None
