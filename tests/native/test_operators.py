"""Each set of kernels against the operators' PyTorch definitions, on seeded random shapes."""

import random

import numpy as np
import pytest
import torch

from nibblelm import _native
from nibblelm.export.fused import operators
from nibblelm.quant.codecs import (
    CODECS,
    FLOAT_CODECS,
    INT4I,
    INTEGER_CODECS,
    INTEGER_SCALE_CODECS,
)
from nibblelm.quant.matrix import QuantizedMatrix
from nibblelm.quant.packing import pack
from tests.native.calls import (
    Recurrence,
    Sequences,
    every_kernel,
    ints,
    layer_input_call,
    linear_call,
    native,
    random_matrix,
)


@every_kernel
@pytest.mark.parametrize("encoding", [codec.name for codec in CODECS])
def test_linear_matches_its_definition(kernels, encoding):
    for seed in range(40):
        call = linear_call(seed, encoding)
        expected, actual = operators.linear_v1(*call), native("linear_v1", call, kernels)
        assert actual.shape == expected.shape
        if len(expected):
            # A norm's last bit may flip the rounding of an activation.
            tolerance = 1e-5 if call[6] is None or encoding in FLOAT_CODECS else 5e-3
            assert (actual - expected).abs().max() <= tolerance * expected.abs().max(), seed


@every_kernel
@pytest.mark.parametrize("encoding", ["int4i", "int8", "fp32"])
@pytest.mark.parametrize("hadamard", [0, 32, 64, 128, 512])
def test_a_transformed_linear_matches_its_definition(kernels, encoding, hadamard):
    for seed in range(6):
        call = [*linear_call(seed, encoding, 5, (hadamard or 50, 3 * hadamard or 7)), hadamard]
        expected, actual = operators.linear_v2(*call), native("linear_v2", call, kernels)
        # The transform's last bit may flip the rounding of an activation.
        tolerance = 1e-5 if encoding in FLOAT_CODECS else 5e-3
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max(), seed
        alone = [call[0][3:4], *call[1:9], None if call[9] is None else call[9][3:4], hadamard]
        assert torch.equal(native("linear_v2", alone, kernels, threads=1), actual[3:4])


@every_kernel
@pytest.mark.parametrize("encoding", ["int4i", "fp32"])
def test_a_gelu_linear_matches_its_definition(kernels, encoding):
    calls = (linear_call(seed, encoding, 13) for seed in range(12))
    for call in ([*it[:6], None, *it[7:], 0, True] for it in calls if it[2]):
        expected, actual = operators.linear_v3(*call), native("linear_v3", call, kernels)
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@every_kernel
@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize("codec", INTEGER_SCALE_CODECS.values(), ids=lambda it: it.name)
def test_the_widest_integer_sums_are_exact(kernels, tokens, codec):
    width, extremes = codec.MAX_WIDTH, [[codec.multipliers[0]], [codec.multipliers[-1]]]
    codes = torch.tensor([[codec.highest]] * 2 + [[codec.lowest]] * 2, dtype=torch.int8)
    multipliers = torch.tensor(extremes * 2, dtype=torch.int8)
    parts = (codes.repeat(1, width), multipliers.repeat(1, width // 32))
    packed = pack(QuantizedMatrix(*parts, codec, width, torch.ones(4, 1)))
    for level in (127.0, -127.0):
        x = torch.full((tokens, width), level)
        call = [x, 4, False, packed.panels, packed.encoding, 32, None, 0.0, None, None]
        expected = width * x[:, :1] * (codes * multipliers).T
        assert torch.equal(native("linear_v1", call, kernels), expected)


def test_an_int4i_matrix_whose_sums_could_overflow_is_refused():
    width = INT4I.MAX_WIDTH + 32
    packed = pack(random_matrix(random.Random(0), "int4i", 1, width))
    weight = (packed.panels, packed.encoding, packed.group_size)
    with pytest.raises(ValueError, match=f"{width}|{INT4I.MAX_WIDTH}|wide"):
        native("linear_v1", [torch.ones(1, width), 1, False, *weight, None, 0.0, None, None])


@every_kernel
@pytest.mark.parametrize("bits", INTEGER_CODECS)
def test_extreme_codes_do_not_saturate(kernels, bits):
    codes = torch.tensor([[2 ** (bits - 1) - 1], [-(2 ** (bits - 1))]], dtype=torch.int8)
    packed = pack(QuantizedMatrix(codes.repeat(1, 32), torch.ones(2, 1), INTEGER_CODECS[bits], 32))
    x = torch.tensor([[127.0], [-127.0], [0.0]]).repeat(1, 32)
    call = [x, 2, False, packed.panels, packed.encoding, 32, None, 0.0, None, None]
    assert torch.equal(native("linear_v1", call, kernels), 32 * x[:, :1] * codes.T)


@every_kernel
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("encoding", ["int4", "int4i"])
def test_a_broken_activation_is_not_rounded_away(kernels, poison, encoding):
    call = linear_call(1, encoding, tokens=2)
    call[0][1, 3] = poison
    finite = native("linear_v1", call, kernels).isfinite()
    assert finite[0].all() and not finite[1].any()


@every_kernel
@pytest.mark.parametrize("encoding", [codec.name for codec in CODECS])
def test_a_linear_row_is_the_same_in_any_batch(kernels, encoding):
    for seed in range(4):
        x, *middle, residual = linear_call(seed, encoding, tokens=17)
        together = native("linear_v1", [x, *middle, residual], kernels, threads=3)
        for size in range(1, 8):
            rows = slice(size, 2 * size)
            call = [x[rows], *middle, None if residual is None else residual[rows]]
            assert torch.equal(native("linear_v1", call, kernels, threads=1), together[rows])


@pytest.mark.parametrize("encoding", [codec.name for codec in CODECS])
def test_embedding_matches_its_definition(encoding):
    for seed, width in enumerate([5, 32, 100, 288]):
        packed = pack(random_matrix(random.Random(seed), encoding, 70, width))
        weight = (packed.panels, packed.encoding, packed.group_size)
        call = [70, width, ints([0, 69, 31, 32]), *weight, 1.5**seed]
        assert torch.equal(native("embedding_v1", call), operators.embedding_v1(*call))


def test_every_half_is_read_exactly():
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[None]
    packed = pack(halves)
    row = native("embedding_v1", [1, 2**16, ints([0]), packed.panels, packed.encoding, 0, 1.0])
    torch.testing.assert_close(row, halves.float(), rtol=0, atol=0, equal_nan=True)


def test_rope_and_selection_match_their_definitions():
    call = [ints([0, 1, 8191, 131071]), 0.7 ** torch.arange(24)]
    torch.testing.assert_close(native("rope_v1", call), operators.rope_v1(*call))
    call.append(torch.rand(24))
    torch.testing.assert_close(native("rope_v2", call), operators.rope_v2(*call))
    call = [torch.randn(5, 9), ints([4, 0, 4])]
    assert torch.equal(native("select_rows_v1", call), operators.select_rows_v1(*call))


@every_kernel
@pytest.mark.parametrize("seed", range(6))
def test_attention_matches_its_definition(kernels, seed):
    case = Sequences(seed, [33, 1, 270 if seed < 2 else 70])
    actual = native("attention_v1", case.call(case.new_cache(), case.tokens()), kernels)
    expected = operators.attention_v1(*case.call(case.new_cache(), case.tokens()))
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize(("window", "normalized"), [(1, False), (9, True), (270, False)])
def test_windows_and_head_norms_match_their_definition(window, normalized):
    case = Sequences(window, [3, window + 270], window, normalized)
    actual = native("attention_v1", case.call(case.new_cache(), case.tokens()))
    expected = operators.attention_v1(*case.call(case.new_cache(), case.tokens()))
    # A norm's last bit can move a key to the next half.
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 if normalized else 2e-5)


@every_kernel
@pytest.mark.parametrize("seed", range(6))
def test_an_int8_cache_is_close_to_the_definition(kernels, seed):
    lengths = [33, 1, 270 if seed < 2 else 70]
    exact, case = Sequences(seed, lengths), Sequences(seed, lengths, int8=True)
    actual = native("attention_v1", case.call(case.new_cache(), case.tokens()), kernels)
    expected = native("attention_v1", exact.call(exact.new_cache(), exact.tokens()))
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 1.5e-2


@every_kernel
@pytest.mark.parametrize(("normalizes_values", "gated"), [(True, False), (False, True)])
def test_attention_options_match_their_definition(kernels, normalizes_values, gated):
    case = Sequences(3, [33, 40], window=20)
    call = [*case.call(case.new_cache(), case.tokens()), normalizes_values, gated]
    call[4] = torch.cat([torch.randn(73, gated * case.heads[0] * case.head_dim), call[4]], dim=1)
    actual = native("attention_v2", call, kernels)
    call[6] = case.new_cache()
    torch.testing.assert_close(actual, operators.attention_v2(*call), rtol=0, atol=2e-3)


def shared_call(case, cache, rows):
    """With the queries of the layer that fills the cache."""
    call = case.call(cache, case.tokens())
    native("attention_v1", call)
    q, rope = call[4][rows, : case.heads[0] * case.head_dim], call[5]
    return [*call[:4], q, None if rope is None else rope[rows], *call[6:13], call[14], rows]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_shared_attention_gives_what_the_caches_own_layer_would(seed, int8):
    case, rows = Sequences(seed, [300, 9], 45 * (seed % 2), True, int8), ints([0, 7, 8, 299, 308])
    expected = native("attention_v1", case.call(case.new_cache(), case.tokens()))[rows]
    call = shared_call(case, case.new_cache(), rows)
    assert torch.equal(native("shared_attention_v1", call), expected)


def exact_attention(qkv, rope, window):
    """One head, in float64 and with no cache."""
    queries, keys, values = qkv.double().chunk(3, dim=1)
    turns = torch.complex(*rope.double().chunk(2, dim=1))
    queries, keys = (torch.complex(*x.chunk(2, dim=1)) * turns for x in (queries, keys))
    scores = (queries @ keys.conj().T).real / 8
    seen = torch.ones_like(scores, dtype=torch.bool).tril().triu(1 - (window or len(qkv)))
    return scores.masked_fill(~seen, -np.inf).softmax(-1) @ values


@pytest.mark.parametrize(
    ("channels", "query_bias", "length", "window"),
    [
        pytest.param([31], 0, 200, 0, id="one slow channel"),
        pytest.param([28, 31, 62], 10, 2100, 0, id="large queries, late positions"),
        pytest.param([28, 31, 62], 10, 600, 45, id="a window"),
        pytest.param([*range(26, 32), *range(58, 64)], 0, 200, 0, id="many slow channels"),
        pytest.param([0], 0, 200, 0, id="the fastest channel"),
    ],
)
def test_an_int8_cache_is_close_under_large_key_biases(channels, query_bias, length, window):
    torch.manual_seed(0)
    qkv = torch.randn(length, 3, 64)
    qkv[:, 1, channels] += 300
    qkv[:, 0, [(channel + 32) % 64 for channel in channels]] = 0
    qkv[:, 0, channels] = query_bias
    qkv, positions = qkv.flatten(1), torch.arange(length, dtype=torch.int32)
    rope = operators.rope_v1(positions, 1e6 ** -(torch.arange(32) / 32))
    table = torch.randperm(-(-length // _native.PAGE_TOKENS), dtype=torch.int32)
    cache = torch.zeros(len(table), 1, _native.cache_layer_bytes(1, 64, True), dtype=torch.uint8)
    places = (cache, 0, table[None], torch.zeros_like(positions), positions, window)
    actual = native("attention_v1", [1, 1, 64, 1 / 8, qkv, rope, *places, None, None, 0.0])
    expected = exact_attention(qkv, rope, window)
    assert (actual - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("size", [0, 1e-30, 1e-8, 1e6])
def test_an_unusual_first_key_does_not_spoil_its_int8_page(size):
    results = []
    for int8 in (False, True):
        case = Sequences(0, [32], window=8, int8=int8)
        heads, kv_heads, head_dim, _ = case.heads
        case.qkv[0][0, heads * head_dim : (heads + kv_heads) * head_dim] *= size
        results.append(native("attention_v1", case.call(case.new_cache(), case.tokens()))[8:])
    expected, actual = results
    assert (actual - expected).norm() < 1.5e-2 * expected.norm()


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("length", [71, 72, 104, 600])
def test_the_pages_before_a_window_may_be_freed(length, int8):
    case = Sequences(0, [length], window=40, int8=int8)
    cache, tokens = case.new_cache(), case.tokens()
    expected = native("attention_v1", case.call(cache, tokens))[-1:]
    freed = case.table[0, : (length - 40) // _native.PAGE_TOKENS]
    cache[freed] = 0xFF  # NaN, which no mask would stop
    freed[:] = -1
    assert torch.equal(native("attention_v1", case.call(cache, tokens[-1:])), expected)


@every_kernel
def test_values_of_any_size_are_cached_as_the_nearest_half(kernels):
    torch.manual_seed(0)
    qkv = torch.zeros(1, 3 * 512)
    values = qkv[0, 1024:] = torch.randn(512) * 2.0 ** torch.randint(-28, 20, (512,))
    cache = torch.zeros(1, 1, _native.cache_layer_bytes(1, 512), dtype=torch.uint8)
    call = [1, 1, 512, 1.0, qkv, None, cache, 0, ints([[0]]), ints([0]), ints([0])]
    call += [0, None, None, 0.0]
    expected = values.clamp(-65504, 65504).half().float()
    assert torch.equal(native("attention_v1", call, kernels)[0], expected)


@every_kernel
@pytest.mark.parametrize(("seed", "window"), list(enumerate([0, 0, 0, 5, 300, 45, 5])))
def test_attention_is_the_same_in_any_chunks_and_threads(kernels, seed, window):
    rng = random.Random(seed)
    case = Sequences(seed, [600, 40], window, normalized=seed % 2, int8=seed in (1, 2, 5, 6))
    whole = native("attention_v1", case.call(case.new_cache(), case.tokens()), kernels, threads=1)
    cache, pending, pieces = case.new_cache(), case.tokens(), []
    while pending:
        size = rng.choice([1, 1, 2, 7, 31, 90])
        call = case.call(cache, pending[:size])
        pieces.append(native("attention_v1", call, kernels, threads=rng.randint(1, 4)))
        pending = pending[size:]
    assert torch.equal(torch.cat(pieces), whole)


RECURRENT = ["short_conv_v1", "gated_delta_v1"]


@every_kernel
@pytest.mark.parametrize("name", RECURRENT)
@pytest.mark.parametrize("seed", range(4))
def test_a_recurrence_matches_its_definition_and_is_the_same_in_any_chunks(kernels, name, seed):
    rng, case = random.Random(seed), Recurrence(name, seed)
    whole = native(name, case.call(case.new_states(), case.tokens()), kernels, threads=1)
    expected = getattr(operators, name)(*case.call(case.new_states(), case.tokens()))
    assert (whole - expected).abs().max() <= 2e-5 * expected.abs().max()

    states, pending, pieces = case.new_states(), case.tokens(), []
    while pending:
        size = rng.choice([1, 1, 2, 7, 31])
        pieces.append(native(name, case.call(states, pending[:size]), kernels, rng.randint(1, 4)))
        pending = pending[size:]
    assert torch.equal(torch.cat(pieces), whole)


@pytest.mark.parametrize(
    "encoding", [codec.name for codec in CODECS if codec not in INTEGER_SCALE_CODECS.values()]
)
@pytest.mark.parametrize("rows", [None, ints([4, 1]), ints([])], ids=str)
def test_a_layer_input_matches_its_definition(encoding, rows):
    for seed in range(6):
        call = layer_input_call(seed, encoding, rows)
        expected = operators.layer_input_v1(*call)
        torch.testing.assert_close(native("layer_input_v1", call), expected, rtol=1e-4, atol=1e-4)


@every_kernel
def test_a_post_norm_and_a_soft_cap_match_their_definitions(kernels):
    torch.manual_seed(0)
    call = [torch.randn(5, 37), torch.randn(5, 37), torch.randn(37), 0.1, 0.7]
    torch.testing.assert_close(
        native("add_normed_v1", call, kernels), operators.add_normed_v1(*call)
    )
    call = [torch.randn(3, 9001) * 10.0 ** torch.tensor([[0], [2], [30]]), 30.0]
    torch.testing.assert_close(native("soft_cap_v1", call, kernels), operators.soft_cap_v1(*call))


def sound_calls():
    packed = pack(random_matrix(random.Random(0), "int4", 64, 64))
    weight = (packed.panels, packed.encoding, packed.group_size)
    scaled = pack(random_matrix(random.Random(0), "int4i", 64, 64))
    scaled_weight = (scaled.panels, scaled.encoding, scaled.group_size)
    x, row = torch.randn(3, 64), torch.randn(64)
    case = Sequences(0, [40, 3])
    recurrences = {name: Recurrence(name, 0, (3, 2)) for name in RECURRENT}
    return {
        **{name: it.call(it.new_states(), it.tokens()) for name, it in recurrences.items()},
        "add_normed_v1": [x, x, row, 1e-5, 1.0],
        "attention_v2": [*case.call(case.new_cache(), case.tokens()), True, False],
        "shared_attention_v1": shared_call(case, case.new_cache(), ints([0, 41])),
        "layer_input_v1": layer_input_call(1, "int4", ints([4])),
        "rope_v2": [ints([0, 9]), row, row],
        "soft_cap_v1": [x, 30.0],
        "embedding_v1": [64, 64, ints([0, 63]), *weight, 1.0],
        "rope_v1": [ints([0, 9]), row],
        "linear_v1": [x, 64, False, *weight, row, 1e-5, row, x],
        "linear_v2": [x, 64, False, *scaled_weight, row, 1e-5, row, x, 32],
        "attention_v1": case.call(case.new_cache(), case.tokens()),
        "select_rows_v1": [x, ints([2])],
    }


@pytest.mark.parametrize(
    ("name", "index", "change", "message"),
    [
        ("embedding_v1", 2, lambda tokens: tokens + 1, "a token is 64"),
        ("embedding_v1", 2, lambda tokens: tokens - 1, "a token is -1"),
        ("embedding_v1", 0, lambda rows: rows + 1, "weight has size 2 on axis 0, not 3"),
        ("linear_v1", 0, lambda x: x.double(), "x has the wrong element type"),
        ("linear_v1", 0, lambda x: None, "x is missing"),
        ("linear_v1", 4, lambda encoding: 1, "weight has the wrong size"),
        ("linear_v1", 4, lambda encoding: 12, "encoding is 12"),
        ("linear_v1", 5, lambda group: 0, "group_size is not a multiple"),
        ("linear_v1", 9, lambda residual: residual[:2], "residual has size 2"),
        ("linear_v2", 4, lambda encoding: 1, "weight has the wrong size"),
        *(("linear_v2", 10, lambda _, n=n: n, "hadamard") for n in (-32, 1, 16, 48, 128, 2**32)),
        ("attention_v1", 7, lambda layer: 2, "layer is 2"),
        ("attention_v1", 8, lambda table: table + 4, "a page is"),
        ("attention_v1", 9, lambda sequences: sequences + 1, "a sequence is 2"),
        ("attention_v1", 10, lambda positions: positions + 25, "a position is 64"),
        ("attention_v1", 11, lambda window: -1, "window is -1"),
        ("attention_v1", 12, lambda gain: torch.ones(1), "q_gain has size 1"),
        ("select_rows_v1", 1, lambda rows: rows + 1, "a row is 3"),
        ("short_conv_v1", 5, lambda slots: slots + 1, "a slot is 5"),
        ("gated_delta_v1", 2, lambda size: size + 1, "multiple of 16"),
        ("gated_delta_v1", 10, lambda states: states[..., 4:].contiguous(), "states has size"),
        ("layer_input_v1", 2, lambda layer: 3, "layer is 3"),
        ("layer_input_v1", 4, lambda tokens: tokens + 1, "a token is 10"),
        ("shared_attention_v1", 14, lambda rows: rows + 2, "a row is 43"),
    ],
)
def test_a_bad_call_is_refused_by_name(name, index, change, message):
    call = sound_calls()[name]
    call[index] = change(call[index])
    with pytest.raises(ValueError, match=message):
        native(name, call)


@pytest.mark.parametrize("name", list(sound_calls()))
def test_no_argument_can_crash_an_operator(name):
    sound = sound_calls()[name]
    strangers = [
        None,
        True,
        -1,
        0,
        1,
        31,
        2**31,
        -(2**63),
        0.5,
        np.nan,
        ints([]),
        ints([2**31 - 1]),
    ]
    refused = 0
    for index, argument in enumerate(sound):
        resized = [argument[:-1], argument[None], -argument] if torch.is_tensor(argument) else []
        for wrong in strangers + resized + sound:
            try:
                native(name, [*sound[:index], wrong, *sound[index + 1 :]])
            except ValueError:
                refused += 1
    assert refused > len(sound) * len(strangers) / 2
