import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest

from nibblelm import NibbleError
from nibblelm.options import Options
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.requests import Generation
from nibblelm.runtime.engine.sampler import Sampler
from nibblelm.runtime.engine.scoring import request_logits
from tests.runtime.fakes import VOCAB, FakeProgram, logits_after


def generation(prompt, new=6, seed=0):
    sampler = Sampler(Options(seed=seed, repetition_penalty=1.3), len(prompt), VOCAB)
    return Generation(prompt, sampler, len(prompt) + new, frozenset())


def finish(engine, request):
    engine.submit(request)
    engine.run_until(lambda: request.finished)
    return request


def solo(request):
    return finish(Engine(FakeProgram(), 64), request).tokens


def test_scoring_returns_every_row_even_of_a_cached_prompt():
    engine, tokens = Engine(FakeProgram(), 64), list(range(13))
    finish(engine, generation(tokens))
    expected = [logits_after(tokens[: end + 1]) for end in range(13)]
    request, logits = request_logits(tokens, VOCAB, 0)
    finish(engine, request)
    np.testing.assert_array_equal(logits, expected)


def test_threads_get_their_solo_results_from_a_pool_too_small_for_all():
    jobs = [([1, 2, 3, 4, 5, seed % 7], 20, seed) for seed in range(48)]
    engine = Engine(FakeProgram(), 64)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(lambda job: finish(engine, generation(*job)).tokens, jobs))
    finally:
        sys.setswitchinterval(interval)
    assert results == [solo(generation(*job)) for job in jobs]


def interrupt_at(point):
    """A profiler that acts as Ctrl-C at one of the places where Python checks for signals."""
    seen = count()

    def profiler(frame, event, arg):
        in_runtime = "nibblelm/runtime" in frame.f_code.co_filename
        in_generator = frame.f_code.co_name == "<genexpr>"  # which may be finalizing
        if in_runtime and not in_generator and event in ("call", "c_return"):  # noqa: SIM102
            if next(seen) == point:
                raise KeyboardInterrupt

    return profiler


def interrupted(engine, request, point):
    """Run `request` with Ctrl-C at `point`. False if it ended before that."""
    sys.setprofile(interrupt_at(point))
    try:
        finish(engine, request)
        return False
    except KeyboardInterrupt:
        request.finished = True
        return True
    finally:
        sys.setprofile(None)


@pytest.mark.real_model
def test_ctrl_c_anywhere_leaves_other_requests_and_the_cache_right():
    first, second = [1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 9]
    expected = solo(generation(first)), solo(generation(second))
    for point in count():
        engine, mine, other = Engine(FakeProgram(), 16), generation(first), generation(second)
        engine.submit(other)
        if not interrupted(engine, mine, point):
            break
        assert finish(engine, generation(first)).tokens == expected[0]
        assert other.tokens == expected[1]
    assert point > 100


def test_ctrl_c_in_the_forward_pass_keeps_the_cache():
    def logits(tokens):
        if len(tokens) == 10:
            raise KeyboardInterrupt
        return logits_after(tokens)

    engine, request = Engine(FakeProgram(logits=logits), 64), generation([1] * 7)
    with pytest.raises(KeyboardInterrupt):
        finish(engine, request)
    request.finished = True
    assert finish(engine, generation([*request.tokens, 2], new=1)).reused == 9


def test_nan_logits_fail_only_their_own_request():
    def logits(tokens):
        return logits_after(tokens) * (np.nan if tokens[0] == 9 else 1)

    engine, bad = Engine(FakeProgram(logits=logits), 64), generation([9])
    engine.submit(bad)
    assert finish(engine, generation([1])).tokens == solo(generation([1]))
    assert isinstance(bad.error, NibbleError)
    assert "not finite" in str(bad.error)
