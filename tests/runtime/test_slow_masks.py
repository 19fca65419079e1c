from nibblelm.options import Options
from nibblelm.runtime.engine import loop
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.requests import Generation
from nibblelm.runtime.engine.sampler import Sampler
from tests.runtime.fakes import VOCAB, FakeProgram


def start(engine, seed, scope, mask=None):
    request = Generation([1, 2], Sampler(Options(seed=seed), 2, VOCAB, mask), 6, frozenset())
    request.cache_scope = scope
    engine.submit(request)
    return request


def test_a_request_with_many_slow_masks_holds_up_a_step_for_one_of_them(monkeypatch):
    masks = []  # each takes a second of a pretended clock
    monkeypatch.setattr(loop, "perf_counter", lambda: float(len(masks)))
    engine, scope = loop.Engine(FakeProgram(max_step_tokens=64), 512), CacheScope(b"a")
    slow = [start(engine, seed, scope, lambda *_: masks.append(1)) for seed in range(16)]
    quick = start(engine, 0, CacheScope(b"b"))

    engine.run_until(lambda: quick.finished)
    assert len(masks) == 4  # one beside each of its tokens

    engine.run_until(lambda: all(request.finished for request in slow))
    alone = [start(engine, seed, None) for seed in range(16)]
    engine.run_until(lambda: all(request.finished for request in alone))
    assert [request.tokens for request in slow] == [request.tokens for request in alone]
