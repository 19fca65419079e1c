import random
from array import array
from functools import partial

import pytest

from nibblelm.runtime.engine.prefix_cache import common_length
from tests.runtime.rig import TAILS, Rig, request


@pytest.mark.parametrize("kind", [list, tuple, partial(array, "i")])
def test_a_common_prefix_ends_at_the_first_difference_or_with_the_shorter(kind):
    for shared in range(20):
        for ends in [([], []), ([], [1]), ([1], [2]), ([1, 3, 3], [2, 3, 3, 3])]:
            first, second = (kind([*range(shared), *end]) for end in ends)
            assert common_length(first, second) == common_length(second, first) == shared


@pytest.mark.parametrize(("length", "steps"), [(7, [7]), (8, [8]), (9, [8, 1]), (20, [8, 8, 4])])
def test_a_prompt_is_read_in_chunks(length, steps):
    rig = Rig()
    rig.run(range(length))
    assert rig.program.steps == steps


def test_a_newcomer_joins_the_running_batch():
    rig = Rig()
    first = rig.add([1, 2], new=5)
    rig.step()
    second = rig.add([3, 4, 5])
    assert [chunk.sequence for chunk in rig.step()] == [first, second]
    assert rig.program.steps == [2, 4]


@pytest.mark.parametrize("shared", range(11))
def test_reuse_resumes_at_the_first_id_that_differs(shared):
    rig = Rig()
    rig.run(range(10))
    assert rig.run([*range(shared), 99, 98]).reused == shared
    assert sum(rig.program.steps) == 12
    assert rig.run(range(10)).reused == 9  # the last token must run, for its logits


def test_a_turn_reuses_the_previous_reply_even_if_it_fills_the_pool():
    rig = Rig(pages=4)
    reply = rig.run(range(5), new=9)
    assert rig.run([*reply.tokens, 7]).reused == 13


def test_a_shared_prefix_is_computed_once():
    rig = Rig(step_tokens=64)
    for ending in range(5):
        rig.add([*range(12), 50 + ending])
    rig.drain()
    assert sum(rig.program.steps) == 12 + 5


def test_the_least_recently_used_prefix_is_evicted():
    rig = Rig(pages=3)
    for token in (1, 2, 3, 1, 4):
        rig.run([token] * 4)
    assert [rig.run([token] * 4).reused for token in (1, 2)] == [3, 0]


@pytest.mark.parametrize("steps", [0, 1, 3], ids=["queued", "prefill", "decode"])
def test_a_cancelled_sequence_is_gone_within_a_step(steps):
    rig = Rig(pages=4)
    cancelled = rig.add(range(12), new=4)
    for _ in range(steps):
        rig.step()
    cancelled.finished = True
    needs_every_page = rig.add([9] * 16)
    assert [chunk.sequence for chunk in rig.step()] == [needs_every_page]


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("shared", range(11))
def test_between_requests_only_whole_pages_are_reused(shared, is_running):
    rig = Rig()
    rig.add(range(10), new=20 if is_running else 1, scope=request())
    for _ in range(2):
        rig.step()
    assert rig.run([*range(shared), 99, 98], scope=request()).reused == shared // 4 * 4


def test_a_partly_right_guess_runs_exactly_as_a_wrong_one():
    def steps(guess):
        rig = Rig(page_tokens=8)
        rig.add(range(20), new=3, scope=request())
        rig.run(guess, scope=request())
        return rig.program.steps

    assert steps([*range(7), 99, 99]) == steps([99] * 9)


@pytest.mark.parametrize("scope", [None, request(b"other")])
@pytest.mark.parametrize("steps", [0, 5], ids=["running", "finished"])
def test_nothing_is_reused_across_salts(scope, steps):
    rig = Rig()
    rig.add(range(14), scope=request())
    for _ in range(steps):
        rig.step()
    assert rig.run(range(14), scope=scope).reused == 0


@pytest.mark.parametrize(("shared", "reused"), [(31, 0), (32, 32), (63, 32), (70, 64)])
def test_a_page_as_long_as_the_context_is_reused_in_blocks(shared, reused):
    rig = Rig(pages=1, page_tokens=128)
    rig.run(range(80), scope=request())
    assert rig.run([*range(shared), 99, 98], scope=request()).reused == reused
    assert rig.run(range(80), scope=request(b"other")).reused == 0


@pytest.mark.parametrize("new", [1, 5])
def test_the_choices_of_a_request_share_their_prompt_to_the_token(new):
    rig, scope = Rig(page_tokens=8), request()
    choices = [rig.add(range(15), new, scope) for _ in range(3)]
    rig.drain()
    assert [choice.reused for choice in choices] == [0, 14, 14]


def test_a_short_prompt_borrows_the_pages_that_a_long_one_needs_later():
    rig = Rig(pages=16)
    long = rig.add(range(64), scope=request())
    rig.step()
    short = rig.add([99, 98], scope=request())
    rig.step()
    assert (short.finished, long.computed) == (True, 14)
    rig.drain()
    assert sum(rig.program.steps) == 66


def test_requests_get_equal_shares_however_many_sequences_they_have():
    rig, scope = Rig(pages=64), request()
    many = [rig.add([50 + number] * 8, scope=scope) for number in range(8)]
    one = rig.add(range(20), scope=request())
    for _ in range(2):
        rig.step()
    assert (one.computed, [sequence.computed for sequence in many]) == (8, [1] * 8)


def test_a_request_that_fills_the_pool_makes_room_for_another():
    rig, scope = Rig(pages=8), request()
    for number in range(20):
        rig.add([50 + number], new=30, scope=scope)
    rig.step()
    newcomer = rig.add(range(4), scope=request())
    rig.step()
    assert newcomer.finished
    rig.drain()


def test_requests_take_turns_at_a_single_page():
    rig, scope = Rig(pages=1, page_tokens=16), request()
    many = [rig.add([1], new=3, scope=scope) for _ in range(5)]
    other = rig.add([2], scope=request())
    while not other.finished:
        rig.step()
    assert sum(sequence.finished for sequence in many) == 1


def test_a_waiting_long_prompt_neither_blocks_short_ones_nor_starves():
    rig = Rig(pages=8)
    rig.add([50] * 5, new=4, scope=request())
    long = rig.add(range(32), scope=request())
    first_short = rig.add([51], scope=request())
    rig.step()
    assert (first_short.finished, long.computed) == (True, 0)
    for number in range(30):  # the pool is never empty
        rig.add([60 + number], new=3, scope=request())
        rig.step()
    assert long.finished


@pytest.mark.real_model
def test_only_a_server_shortens_its_steps_deep_in_a_prompt():
    def last_full_step(scope):
        rig = Rig(pages=256, page_tokens=32, step_tokens=256)
        rig.run(range(8000), scope=scope)
        return rig.program.steps[-2]

    assert (last_full_step(None), last_full_step(request())) == (256, 44)


@pytest.mark.real_model
@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_requests_finishes_and_leaks_no_page(seed):
    rng = random.Random(seed)
    pages, page_tokens = rng.randint(2, 9), rng.choice([1, 2, 4])
    tail = rng.choice([{}, {}, *TAILS.values()])
    pages *= rng.choice([1, 4]) if tail else 1
    rig, capacity = Rig(pages, page_tokens, rng.randint(1, 12), **tail), pages * page_tokens
    sequences = [rig.run([0])]
    scopes = [None, request(), request(), request(), request(b"other")][: rng.choice([1, 5, 5])]
    for _ in range(150):
        action = rng.random()
        if action < 0.25:
            old = rng.choice(sequences).tokens
            prompt = old[: rng.randint(0, len(old))] + rng.choices(range(3), k=rng.randint(1, 4))
            prompt = prompt[: capacity - 1]
            new, marks = (
                rng.randint(1, capacity - len(prompt)),
                rng.choices(range(len(prompt)), k=2),
            )
            sequences.append(rig.add(prompt, new, rng.choice(scopes), marks))
        elif action < 0.3:
            rng.choice(sequences[-4:]).finished = True
        elif action < 0.35:
            rig.scheduler.plan()  # a step that was interrupted
        elif action < 0.36:
            rig.scheduler.reset()
        else:
            rig.step()
    rig.drain()
    rig.run([7] * capacity)
    if tails := rig.scheduler._tails:
        while tails._snapshots.evict():
            pass
        assert (len(tails._pages.free), len(tails._states.free)) == rig.pools[1:]
