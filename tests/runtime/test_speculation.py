import random
import weakref
from itertools import count

import numpy as np
import pytest

import nibblelm
from nibblelm import NibbleError
from nibblelm.options import Options
from nibblelm.runtime.engine.drafters import LookupDrafter, ModelDrafter, NgramSearch
from nibblelm.runtime.engine.loop import Engine
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.engine.requests import Generation
from nibblelm.runtime.engine.sampler import Sampler
from nibblelm.runtime.engine.speculation import Speculator
from nibblelm.runtime.model import responder_of
from tests.runtime.fakes import VOCAB, FakeProgram, logits_after
from tests.runtime.test_engine import finish, generation, interrupted, solo
from tests.tiny import make_hf_model


def greedy(prompt, new, stop_ids=()):
    sampler = Sampler(Options(temperature=0), len(prompt), VOCAB)
    return Generation(prompt, sampler, len(prompt) + new, frozenset(stop_ids))


def wrong_where(is_wrong):
    return lambda tokens: logits_after(tokens) * (-1 if is_wrong(tokens) else 1)


def drafting(logits=logits_after, context=1000, vocab_size=VOCAB):
    engine = Engine(FakeProgram(logits=logits), context)
    return Speculator(ModelDrafter(engine, context, vocab_size, cost=0.1), "avx2")


def test_a_servers_draft_model_keeps_to_the_scope_and_catches_up_a_chunk_at_a_time():
    program = FakeProgram()
    drafter = ModelDrafter(Engine(program, 64), 64, VOCAB, cost=0.1)

    def calls_until_a_draft(salt):
        request = greedy([1] * 22, 4)
        request.cache_scope = CacheScope(salt)
        return next(calls for calls in count(1) if drafter.draft({request: 1})[request])

    assert [calls_until_a_draft(salt) for salt in (b"a", b"a", b"b")] == [3, 1, 3]
    assert program.steps == [8, 8, 6, 2, 8, 8, 6]


def test_lookup_agrees_with_a_search_of_the_whole_list():
    def search(tokens):
        for size in (8, 4, 2):
            for end in reversed(range(size, len(tokens))):
                if tokens[end - size : end] == tokens[-size:]:
                    extended = tokens.copy()
                    for offset in range(5):
                        extended.append(extended[end + offset])
                    return extended[-5:]
        return []

    rng, tokens = random.Random(0), []
    index = NgramSearch(tokens)
    for _ in range(200):
        tokens += rng.choices(range(3), k=rng.randint(1, 3))
        assert index.continuation(5) == search(tokens)


def test_lookup_converts_each_token_only_once():
    class Counted(list):
        read = 0

        def __getitem__(self, part):
            self.read += len(found := super().__getitem__(part))
            return found

    def cost_of_a_token(length):
        index = NgramSearch(tokens := Counted(range(length)))
        index.continuation(3)
        tokens.append(-1)
        tokens.read = 0
        index.continuation(3)
        return tokens.read

    assert cost_of_a_token(5000) == cost_of_a_token(50) > 0


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_requests_gets_its_plain_results_and_leaves_a_true_cache(seed):
    rng = random.Random(seed)
    program = FakeProgram(page_tokens=rng.choice([2, 4, 8]), max_step_tokens=rng.choice([2, 3, 8]))
    speculator = drafting(wrong_where(lambda tokens: sum(tokens) % 4 == 0))
    engine, texts = Engine(program, 32, speculator), [[1]]
    for _ in range(25):
        jobs = []
        for _ in range(rng.randint(1, 3)):
            prompt = rng.choice(texts)[: rng.randint(1, 20)]
            prompt += rng.choices(range(VOCAB), k=2)
            jobs.append((prompt, rng.randint(1, 32 - len(prompt)), [rng.randrange(2 * VOCAB)]))
        requests = [greedy(*job) for job in jobs]
        for request in requests:
            engine.submit(request)
        engine.run_until(lambda: all(request.finished for request in requests))  # noqa: B023
        texts += [request.tokens for request in requests]
        assert texts[-len(jobs) :] == [solo(greedy(*job)) for job in jobs]
    assert 0 < speculator.drafts.accepted < speculator.drafts.drafted


@pytest.mark.parametrize("length", range(1, 9))
def test_a_rejected_guess_is_not_cached_as_the_token_that_replaced_it(length):
    prompt = list(range(length))
    *_, first, second = text = solo(greedy(prompt, 2))
    engine = Engine(FakeProgram(), 64, drafting(wrong_where(lambda tokens: True)))
    finish(engine, greedy(prompt, 9, stop_ids={second} - {first}))
    request = finish(engine, greedy([*text, 0], 5))
    assert request.reused > length
    assert request.tokens == solo(greedy([*text, 0], 5))


def test_right_guesses_save_steps_and_are_all_counted():
    program, speculator = FakeProgram(), drafting()
    finish(Engine(program, 200, speculator), greedy([1], 120))
    assert len(program.steps) < 120 / 3
    assert speculator.drafts == (120 - len(program.steps),) * 2


def test_watchers_see_each_position_once_and_no_rejected_guess():
    program, spans = FakeProgram(), []
    engine = Engine(program, 64, drafting(wrong_where(lambda tokens: len(tokens) % 3 == 0)))
    with engine.watch(spans.extend):
        finish(engine, greedy([1], 40))
    assert sum(program.steps) > 40
    assert [at for span in spans for at in range(span.start, span.end)] == list(range(40))


def test_drafting_backs_off_while_it_misses_and_returns_when_it_hits():
    program, speculator = FakeProgram(), drafting(wrong_where(lambda tokens: len(tokens) < 100))
    finish(Engine(program, 200, speculator), greedy([1], 199))
    assert sum(program.steps[:99]) < 1.4 * 99
    assert len(program.steps[99:]) < 100 / 2.5


def test_a_crowded_step_gets_no_drafts():
    speculator, requests = drafting(), [greedy([token], 10) for token in range(8)]
    engine = Engine(FakeProgram(max_step_tokens=64), 200, speculator)
    for request in requests:
        engine.submit(request)
    engine.run_until(lambda: requests[-1].finished)
    assert speculator.drafts == (0, 0)


def test_a_draft_model_stops_at_the_end_of_its_own_context():
    program = FakeProgram()
    request = finish(Engine(program, 64, drafting(context=16)), greedy([1], 40))
    assert request.tokens == solo(greedy([1], 40))
    assert max(program.steps) > 1
    assert program.steps[-24:] == [1] * 24


def test_a_draft_model_is_never_given_an_id_that_it_lacks():
    def logits(tokens):
        assert max(tokens) < 12
        return logits_after(tokens)

    request = finish(Engine(FakeProgram(), 64, drafting(logits, vocab_size=12)), greedy([15], 40))
    assert request.tokens == solo(greedy([15], 40))


def test_a_broken_draft_model_is_named():
    speculator = drafting(lambda tokens: np.full(VOCAB, np.nan))
    request = finish(Engine(FakeProgram(), 64, speculator), greedy([1], 9))
    assert "draft model" in str(request.error)


@pytest.mark.real_model
def test_ctrl_c_anywhere_leaves_other_requests_and_the_cache_right():
    first, second = [1, 2, 3], [1, 2, 9]
    expected = solo(greedy(first, 5)), solo(greedy(second, 5))
    for point in count():
        speculator = drafting(wrong_where(lambda tokens: tokens[:3] == second), context=16)
        engine = Engine(FakeProgram(), 16, speculator)
        mine, other = greedy(first, 5), greedy(second, 5)
        engine.submit(other)
        if not interrupted(engine, mine, point):
            break
        assert finish(engine, greedy(first, 5)).tokens == expected[0]
        engine.run_until(lambda: other.finished)  # noqa: B023
        assert other.tokens == expected[1]
    assert 0 < speculator.drafts.accepted < speculator.drafts.drafted


def test_sampled_text_survives_lookup():
    def sample(speculator):
        counting = follows(range(VOCAB))
        program = FakeProgram(logits=lambda tokens: logits_after(tokens) + 6 * counting(tokens))
        return finish(Engine(program, 400, speculator), generation([1], 399)).tokens

    speculator = Speculator(LookupDrafter(), "avx2")
    assert sample(speculator) == sample(None)
    assert 0 < speculator.drafts.accepted < speculator.drafts.drafted


def follows(text):
    """Logits that make a greedy sampler write `text`."""
    return lambda tokens: np.eye(VOCAB)[text[len(tokens) % len(text)]]


def lookup_steps(text, prompt_tokens, copies=1, scoped=False, kernels="avx2"):
    """The rows in each step of decoding, and the counts of draft tokens."""
    program = FakeProgram(page_tokens=32, max_step_tokens=512, logits=follows(text))
    speculator = Speculator(LookupDrafter(), kernels)
    engine = Engine(program, copies * (len(text) + 32), speculator)
    requests = [greedy(text[:prompt_tokens], len(text) - prompt_tokens) for _ in range(copies)]
    for number, request in enumerate(requests):
        request.cache_scope = CacheScope(bytes([number])) if scoped else None
        engine.submit(request)
    engine.run_until(lambda: all(request.finished for request in requests))
    assert all(request.tokens == text for request in requests)
    return program.steps[1:], speculator.drafts


def random_text(kinds, length):
    return random.Random(0).choices(range(kinds), k=length)


@pytest.mark.real_model
@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize("kinds", [2, 3, 4, 5, 16])
@pytest.mark.parametrize(("kernels", "row"), [("avx2", 0.25), ("neon-i8mm", 0.6), ("neon", 0.9)])
def test_lookup_that_matches_but_misses_loses_about_one_percent(kinds, copies, kernels, row):
    """Of so few kinds of token every pair has occurred, and what followed it says nothing."""
    text = random_text(kinds, 600)

    def time(steps):
        return sum(1 + row * (rows - 1) for rows in steps)

    steps, _ = lookup_steps(text, 3, copies, kernels=kernels)
    assert time(steps) <= 1.0125 * time([copies] * len(text[3:]))


@pytest.mark.parametrize("length", [25, 100, 1000])
def test_lookup_wastes_one_row_in_25_if_it_misses_only_when_it_runs(length):
    class Spiteful:
        logprobs = None

        def sample(self, logits, tokens):
            (guess,) = NgramSearch(tokens).continuation(1) or [0]
            return (guess + bool(request.draft)) % VOCAB

    program, speculator = FakeProgram(page_tokens=32), Speculator(LookupDrafter(), "avx2")
    request = Generation([0, 0, 0], Spiteful(), 3 + length, frozenset())
    finish(Engine(program, 1024, speculator), request)
    assert speculator.drafts.accepted == 0
    assert 0 < sum(program.steps[1:]) - (length - 1) <= 1 + length / 25


def test_lookup_runs_nothing_while_it_misses_and_soon_finds_a_quotation():
    prose = [number * stride % VOCAB for stride in (1, 3, 5, 7) for number in range(VOCAB)]
    assert lookup_steps(prose, 3)[1] == (0, 0)
    steps, drafts = lookup_steps(prose * 2, 3)
    assert drafts.accepted == drafts.drafted
    assert len(steps) < 1.4 * len(prose)


def test_one_clients_drafts_never_lengthen_anothers_steps():
    text = [1, 2, 3] * 20
    assert lookup_steps(text, 3, copies=2)[1].accepted > 0
    assert lookup_steps(text, 3, copies=1, scoped=True)[1].accepted > 0
    assert max(lookup_steps(text, 3, copies=2, scoped=True)[0]) == 2


def test_lookup_draws_on_no_earlier_sequence():
    text, speculator = list(range(VOCAB)), Speculator(LookupDrafter(), "avx2")
    engine = Engine(FakeProgram(logits=follows(text)), 64, speculator)
    for _ in range(3):
        assert finish(engine, greedy(text[:2], VOCAB - 2)).tokens == text
    assert speculator.drafts == (0, 0)


@pytest.mark.parametrize("length", range(1, 5))
def test_a_draft_evicts_nothing_from_a_full_cache(length):
    """The reply stops at the end of its second page, and the other two hold `kept`."""
    text, kept = [*range(8), 15], [9] * 8
    engine = Engine(FakeProgram(logits=follows(text)), 16, drafting(follows(text)))
    finish(engine, greedy(kept, 1))
    assert finish(engine, greedy(text[:length], 12, stop_ids={15})).tokens == text
    assert finish(engine, greedy([*kept, 0], 1)).reused == len(kept)


def test_finished_sequences_are_let_go():
    engine = Engine(FakeProgram(), 64, Speculator(LookupDrafter(), "avx2"))
    first = weakref.ref(finish(engine, greedy([1], 9)))
    finish(engine, greedy([2], 9))
    assert first() is None


def test_a_stop_string_leaves_the_same_cache(tiny_artifact):
    plain, model = (nibblelm.load(tiny_artifact, threads=1, speculate=it) for it in (False, None))
    letters = "QZJXKVWYBFGHPUDM"  # no two make one token
    prompt = [plain.tokenize(letter)[-1] for letter in letters]
    options = {"regex": letters, "temperature": 0}
    whole = plain.generate(prompt, **options).token_ids
    assert whole[-15:] == prompt[1:]
    for stop in ("BF", "G", "BFGH", "P"):
        results = []
        for each in (plain, model):
            each.clear_cache()
            done = each.generate(prompt, stop=stop, **options)
            results.append((done, each.generate(prompt + whole, max_new_tokens=1).cached_tokens))
        assert results[0] == results[1]
    assert model.drafts.accepted > 0


FEW_TOKENS = {"logit_bias": dict.fromkeys(range(70, 73), 30)}  # so that guesses are often right


@pytest.mark.parametrize("way", ["lookup", "draft"])
@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_completions_are_identical(tiny_artifact, tiny_float_artifact, way, kv_cache):
    guess = {} if way == "lookup" else {"draft": tiny_float_artifact}
    plain = nibblelm.load(tiny_artifact, threads=1, kv_cache=kv_cache, speculate=False)
    model = nibblelm.load(tiny_artifact, threads=1, kv_cache=kv_cache, **guess)
    if way == "draft":  # it is larger than its model, and would never be asked
        responder_of(model).engine.parts.speculator.drafter.cost = 0.01
    ending = plain.generate("Once", seed=1, max_new_tokens=70, **FEW_TOKENS).text[30:34]
    for options in (
        {"temperature": 0},
        {"temperature": 0, "repetition_penalty": 1.05, "logprobs": 2},
        {"frequency_penalty": 0.2, "presence_penalty": 0.5, "logprobs": 0, **FEW_TOKENS},
        {"top_p": 0.5, "top_k": 3, "ignore_eos": True},
        {"regex": "(ab|cd){20}"},
        {"stop": ending, **FEW_TOKENS},
    ):
        expected, found = (
            each.generate("Once", seed=1, max_new_tokens=70, **options) for each in (plain, model)
        )
        assert found == expected
    assert plain.drafts is None
    assert 0 < model.drafts.accepted < model.drafts.drafted


@pytest.mark.real_model
def test_what_cannot_work_is_refused(tiny_artifact, export, tmp_path):
    with pytest.raises(NibbleError, match="Choose one"):
        nibblelm.load(tiny_artifact, speculate=True, draft=tiny_artifact)
    other = export(make_hf_model(tmp_path, vocab_size=320, num_hidden_layers=1))
    with pytest.raises(NibbleError, match="tokenizers differ"):
        nibblelm.load(tiny_artifact, draft=other)
