"""Who may call."""

import re
from ipaddress import ip_address
from secrets import compare_digest

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from nibblelm.server.errors import ApiError
from nibblelm.server.settings import Settings
from nibblelm.server.visits import refuse


class SiteGuard:
    """Keeps out other sites' pages, which a visitor's browser would let reach this machine.

    CORS headers would only hide the answer: a plain POST is sent regardless, so its Origin is
    checked. A site can also point its own name at this address, which only the Host gives away.
    """

    def __init__(self, app: ASGIApp, settings: Settings, is_local: bool) -> None:
        self._app = app
        self._origins = settings.allowed_origins
        self._hosts = {"localhost", settings.host.lower(), *settings.allowed_hosts}
        # On a network, we cannot know our names unless we are told them.
        self._checks_host = is_local or bool(settings.allowed_hosts)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem(Headers(scope=scope))
        handler = refuse(scope, problem) if problem else self._app
        await handler(scope, receive, send)

    def _problem(self, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name = re.sub(r":[0-9]*\Z", "", host).strip("[]")
        if self._checks_host and name not in self._hosts and not _is_address(name):
            message = f"This server does not answer to the name {name!r}. See --allow-host."
            return ApiError(message, status=403, code="host_not_allowed")
        allowed = (None, f"http://{host}", f"https://{host}", *self._origins)
        if origin not in allowed and "*" not in self._origins:
            message = f"Pages from {origin!r} may not call this server. See --allow-origin."
            return ApiError(message, status=403, code="origin_not_allowed")
        return None


def check_key(request: Request, api_key: str | None) -> None:
    if api_key is None:
        return
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = compare_digest(given.strip().encode("latin-1"), api_key.encode())
    if scheme.lower() != "bearer" or not matches:
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        raise ApiError(message, status=401, code="invalid_api_key")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True
