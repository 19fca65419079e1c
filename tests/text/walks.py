"""Random replies under the real masks, with no model."""

import json
from functools import cache
from itertools import islice
from types import SimpleNamespace

import numpy as np

from nibblelm.options import Options
from nibblelm.text.constraints.masks import ConstraintCompiler
from nibblelm.text.reasoning import Phase

# Every byte, and tokens that cross the bounds of items as a real vocabulary's do.
_LONGER = ['",', '", "', ' "', '"]', '["', '"a', 'a"', '"a", "a"', ", 1", "1,", "1]", "10", "é"]
PIECES = [b"", *(bytes([byte]) for byte in range(256)), *map(str.encode, _LONGER)]
_CLOSERS = np.array(
    [it[:1] in (b"", b'"', b"]", b"}", b",", b"@", b">", b":", b".") for it in PIECES]
)
_ASCII = np.array([it.isascii() for it in PIECES])


@cache
def _compiler():
    tokenizer = SimpleNamespace(
        token_bytes=PIECES.__getitem__, control_ids={}, adds_first_space=False
    )
    return ConstraintCompiler(tokenizer, len(PIECES), (0,))


def constraint(**options):
    return _compiler().compile(Options(**options), Phase.START, True)


def _allowed(mask, tokens):
    logits = np.zeros(len(PIECES), np.float32)
    mask(logits, tokens)
    return logits == 0


def walk(held, seed):
    """A finished reply, or None. Each has a few favourite tokens, so that it tries to repeat."""
    rng = np.random.default_rng(seed)
    taste = rng.random(len(PIECES)) ** (1, 8, 40)[seed % 3] + 1e-9
    taste *= np.where(_ASCII, 1, 0.05)
    mask, tokens = held.masker(0), []
    while len(tokens) < 300:
        allowed = _allowed(mask, tokens)
        closing = allowed & _CLOSERS
        weights = closing * 1.0 if closing.any() and rng.random() < 0.4 else allowed * taste
        sums = weights.cumsum()
        tokens.append(int(sums.searchsorted(rng.random() * sums[-1], side="right")))
        if tokens[-1] == 0:
            return b"".join(PIECES[it] for it in tokens).decode()
    return None


def walks(held, count):
    """That many finished replies, or fewer where chance seldom finds the end."""
    texts = (walk(held, seed) for seed in range(count * 3))
    return list(islice(filter(None, texts), count))


def can_write(held, text):
    mask, tokens = held.masker(0), []
    for token in [*(byte + 1 for byte in text.encode()), 0]:
        if not _allowed(mask, tokens)[token]:
            return False
        tokens.append(token)
    return True


def allows(held, value):
    return can_write(held, json.dumps(value, ensure_ascii=False))
