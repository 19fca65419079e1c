"""Seeded random calls of the operators."""

import random

import pytest
import torch

from nibblelm import _native
from nibblelm.export.fused import operators
from nibblelm.quant.codecs import CODECS, FLOAT_CODECS, IntegerScaleCodec
from nibblelm.quant.matrix import QuantizedMatrix, RangedMatrix
from nibblelm.quant.packing import into_panels, pack, pack_ranges

BY_NAME = {codec.name: codec for codec in CODECS}
QUANTIZED = [name for name in BY_NAME if name not in FLOAT_CODECS]

every_kernel = pytest.mark.parametrize("kernels", _native.supported_kernels())


def native(name, arguments, kernels="", threads=2):
    arrays = tuple(a.numpy() if isinstance(a, torch.Tensor) else a for a in arguments)
    return torch.from_numpy(_native.call_operator(name, arrays, threads, kernels))


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def random_matrix(rng, encoding, rows, columns):
    if encoding in FLOAT_CODECS:
        return torch.randn(rows, columns).to(FLOAT_CODECS[encoding].dtype)
    blocks = -(-columns // 32)
    groups = rng.choice([n for n in range(1, blocks + 1) if blocks % n == 0])
    codec = BY_NAME[encoding]
    bits = codec.bits
    codes = torch.randint(
        -(2 ** (bits - 1)), 2 ** (bits - 1), (rows, blocks * 32), dtype=torch.int8
    )
    if isinstance(codec, IntegerScaleCodec):
        table = torch.tensor(codec.multipliers, dtype=torch.int8)
        multipliers = table[torch.randint(len(table), (rows, groups))]
        row_scales = (torch.randn(rows, 1) / 32).half().float()
        return QuantizedMatrix(codes, multipliers, codec, columns, row_scales)
    scales = (torch.randn(rows, groups) / 2 ** (bits - 2)).half()
    return QuantizedMatrix(codes, scales, codec, columns)


def random_ranges(rng, columns):
    """Every quantized encoding once, in any order, with a last panel that may be padded."""
    encodings = rng.sample(QUANTIZED, len(QUANTIZED))
    rows = [*(32 * rng.choice([1, 2, 5]) for _ in encodings[1:]), rng.choice([1, 32, 70])]
    parts = zip(encodings, rows, strict=True)
    return RangedMatrix(tuple(random_matrix(rng, *part, columns) for part in parts))


def ranged_linear_call(seed, tokens):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    matrix = random_ranges(rng, rng.choice([50, 96, 288]))
    packed, x = pack_ranges(matrix), torch.randn(tokens, matrix.columns)
    bias = into_panels(torch.randn(matrix.rows, 1), swiglu=False).flatten()
    residual = torch.randn(tokens, matrix.rows)
    return [x, matrix.rows, packed.panels, packed.ranges, None, 1e-5, bias, residual, 0]


def linear_call(seed, encoding, tokens=None, widths=(7, 32, 50, 96, 288)):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    tokens = tokens or rng.choice([0, 1, 2, 3, 5, 6, 7, 13, 40])
    width, outputs = rng.choice(widths), rng.choice([1, 15, 16, 33, 64, 100])
    swiglu = rng.random() < 0.4
    rows = 2 * outputs if swiglu else outputs
    packed = pack(random_matrix(rng, encoding, rows, width), swiglu=swiglu)
    bias = into_panels(torch.randn(rows, 1), swiglu=swiglu).flatten()
    optional = [torch.randn(width), bias, torch.randn(tokens, outputs)]
    gain, bias, residual = (tensor if rng.random() < 0.5 else None for tensor in optional)
    weight = (packed.panels, packed.encoding, packed.group_size)
    return [torch.randn(tokens, width), outputs, swiglu, *weight, gain, 1e-5, bias, residual]


class Sequences:
    """Attention over a shuffled page table, in a cache that starts out full of NaN."""

    def __init__(self, seed, lengths, window=0, normalized=False, int8=False):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        kv_heads, group = rng.choice([1, 2, 3]), rng.choice([1, 3, 4, 26])
        self.head_dim = rng.choice([2, 24, 48, 64, 128])
        self.heads = (kv_heads * group, kv_heads, self.head_dim, self.head_dim**-0.5)
        self.turned = rng.random() < 0.8
        self.qkv = [torch.randn(n, kv_heads * (group + 2) * self.head_dim) for n in lengths]
        pages = len(lengths) * -(-max(lengths) // _native.PAGE_TOKENS)
        self.table = torch.randperm(pages, dtype=torch.int32).view(len(lengths), -1)
        self.cache_shape = (pages, 2, _native.cache_layer_bytes(kv_heads, self.head_dim, int8))
        self.window = window
        self.gains = [1 + torch.randn(self.head_dim) / 4 if normalized else None for _ in "qk"]

    def new_cache(self):
        return torch.full(self.cache_shape, 0xFF, dtype=torch.uint8)

    def call(self, cache, tokens):
        sequences, positions = map(ints, zip(*tokens, strict=True))
        qkv = torch.stack([self.qkv[sequence][position] for sequence, position in tokens])
        frequencies = 0.8 ** torch.arange(self.head_dim // 2)
        rope = operators.rope_v1(positions, frequencies) if self.turned else None
        places = (cache, 1, self.table, sequences, positions, self.window)
        return [*self.heads, qkv, rope, *places, *self.gains, 0.1]

    def tokens(self):
        return [(s, position) for s, qkv in enumerate(self.qkv) for position in range(len(qkv))]


class Recurrence:
    """A recurrent operator on two sequences, in slots that start out full of NaN."""

    def __init__(self, name, seed, lengths=(70, 5)):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        taps = rng.randint(2, 5)
        if name == "short_conv_v1":
            channels = rng.choice([1, 20, 64, 300])
            width, floats = 3 * channels, (taps - 1) * channels
            self.before = []
            self.after = [torch.randn(taps, channels), rng.choice([None, torch.randn(channels)])]
        else:
            key_heads, key_dim, value_dim = rng.randint(1, 2), *rng.choices([16, 32, 48], k=2)
            heads = key_heads * rng.randint(1, 3)
            channels = 2 * key_heads * key_dim + heads * value_dim
            width = channels + heads * (value_dim + 2)
            floats = (taps - 1) * channels + heads * key_dim * value_dim
            self.before = [key_heads, heads, key_dim, value_dim]
            rates, gain = torch.exp(3 * torch.randn(heads)), torch.randn(value_dim)
            self.after = [torch.randn(taps, channels), rates, torch.randn(heads), gain, 0.01]
        self.x = [torch.randn(length, width) for length in lengths]
        self.states_shape = (sum(lengths), 2, 4 * floats)

    def new_states(self):
        return torch.full(self.states_shape, 0xFF, dtype=torch.uint8)

    def call(self, states, tokens):
        """A token's state has the slot of that token's number. Some are not kept."""
        number = {token: at for at, token in enumerate(self.tokens())}
        is_kept = [(s, p + 1) not in tokens or p % 3 == 0 for s, p in tokens]
        slots = [
            [number.get((s, p - 1), -1), number[s, p] if kept else -1]
            for (s, p), kept in zip(tokens, is_kept, strict=True)
        ]
        x = torch.stack([self.x[sequence][position] for sequence, position in tokens])
        return [*self.before, x, *self.after, states, 1, ints(slots), ints([s for s, _ in tokens])]

    def tokens(self):
        return [(s, position) for s, x in enumerate(self.x) for position in range(len(x))]


def layer_input_call(seed, encoding, rows=None):
    torch.manual_seed(seed)
    width, layers, tokens = (8, 48, 64)[seed % 3], 3, ints([9, 0, 4, 4, 2])
    packed = pack(random_matrix(random.Random(seed), encoding, 10, layers * width), panel_rows=1)
    gates = torch.randn(len(tokens if rows is None else rows), width)
    table = (10, tokens, packed.panels, packed.encoding, packed.group_size)
    projected = torch.randn(len(tokens), layers * width)
    return [gates, projected, seed % layers, *table, torch.randn(width), 0.1, rows]
