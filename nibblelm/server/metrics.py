"""Totals for Prometheus.

Whoever may call may read them, so no label comes from a client, and a request is counted only once
it has ended. A live count of tokens would let one client time another's reply token by token.
"""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.responses import Response

from nibblelm.server.visits import Usage, Visit

_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "nibblelm_requests", "Requests that have ended.", ["route", "status"], registry=registry
        )
        self._tokens = [
            Counter(f"nibblelm_{name}", f"The sum of answers' {name}.", registry=registry)
            for name in Usage._fields
        ]
        self._seconds, self._first_token_seconds = (
            Histogram(f"nibblelm_{name}_seconds", meaning, buckets=_SECONDS, registry=registry)
            for name, meaning in [
                ("request", "From a generating request's arrival to its last byte."),
                ("first_token", "From a request's submission to the model to its first token."),
            ]
        )

    def watch(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        Gauge(f"nibblelm_{name}", meaning, registry=self._registry).set_function(read)

    def count(self, visit: Visit) -> None:
        self._requests.labels(visit.route, visit.status).inc()
        if visit.usage:
            self._seconds.observe(visit.seconds)
            for counter, tokens in zip(self._tokens, visit.usage, strict=True):
                counter.inc(tokens)
        if visit.first_token_seconds is not None:
            self._first_token_seconds.observe(visit.first_token_seconds)

    def response(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)
