"""Keeping the items of a set, and the keys of a counted object, from repeating.

No grammar can, so this reads the reply's JSON as it is written, and masks each token that would
complete a repeat or leave no other way on.
"""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from nibblelm.text.constraints.matchers import TokenSet
from nibblelm.text.constraints.schema.containers import NoRepeats, spelled
from nibblelm.text.constraints.schema.places import Place

_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_IN_WORDS = b"0123456789+-.Etruefalsn"  # numbers, true, false and null


class _RepeatError(Exception):
    pass


class _Open(NamedTuple):
    """An array or an object that has not ended."""

    outer: "_Open | None"
    place: Place
    marks: list[NoRepeats]
    key: str | int | None  # of the value being written, or None before an object's key
    seen: frozenset[bytes] = frozenset()


class _Reading(NamedTuple):
    within: _Open
    scalar: bytes = b""  # the string or the word that is being written
    is_escaping: bool = False

    @property
    def in_string(self) -> bool:
        return self.scalar.startswith(b'"')

    @property
    def may_repeat(self) -> bool:
        return bool(self.within.seen) and not isinstance(self.within.key, str)


class JsonTokens:
    """A vocabulary's tokens, by what they can do to an item."""

    def __init__(self, pieces: list[bytes]) -> None:
        def matching(pattern: bytes) -> TokenSet:
            return np.array([bool(it) for it in map(re.compile(pattern).search, pieces)])

        self.pieces, self.longest = pieces, max(map(len, pieces))
        self.starts_item = matching(rb',\s*["\dtfn-]')
        self.quoting = matching(rb'"')
        self.unquoted = matching(rb"^\s*(?:[^A-Za-z\s\x80-\xff]|[truefalsn]+\b|$)")
        self.ids: dict[bytes, list[int]] = {}
        for token, piece in enumerate(pieces):
            self.ids.setdefault(piece, []).append(token)


class RepeatWatch:
    """Follows one reply.

    In a grammar, a schema's value may start at any bracket, even one that seems to be quoted. So
    there can be two readings at once: one inside a string, and one outside.
    """

    def __init__(
        self, schemas: list[dict[str, Any]], in_grammar: bool, vocabulary: JsonTokens
    ) -> None:
        self._top, self._in_grammar = Place.of(schemas, in_grammar), in_grammar
        self._vocabulary = vocabulary
        self._readings: list[_Reading] = []
        self._read = 0

    def without_repeats(self, allowed: TokenSet, tokens: list[int]) -> TokenSet:
        """Those of `allowed` that may follow `tokens`, which extend the ones last given."""
        pieces = self._vocabulary.pieces
        for token in tokens[self._read :]:
            self._readings, self._read = self._after(pieces[token]), self._read + 1
        allowed = allowed.copy()
        for token in np.flatnonzero(allowed & self._suspects()).tolist():
            try:
                allowed[token] = not any(map(_is_cornered, self._after(pieces[token])))
            except _RepeatError:
                allowed[token] = False
        return allowed

    def _suspects(self) -> TokenSet:
        """The tokens that are worth trying, since trying them all would take too long."""
        vocabulary = self._vocabulary
        suspects = vocabulary.starts_item.copy()
        for reading in self._readings:
            if not reading.may_repeat:
                continue
            if not reading.in_string:
                suspects |= vocabulary.unquoted
            begun = reading.scalar
            rests = [it[len(begun) :] for it in reading.within.seen if it.startswith(begun)]
            if rests or _BACKSLASH in begun:  # an escape has other spellings
                suspects |= vocabulary.quoting
            for rest in rests if begun else []:
                starts = (rest[:end] for end in range(1, min(len(rest), vocabulary.longest) + 1))
                suspects[[it for start in starts for it in vocabulary.ids.get(start, [])]] = True
        return suspects

    def _after(self, piece: bytes) -> list[_Reading]:
        readings = self._readings
        for byte in piece:
            is_new = byte in b"[{" and all(it.in_string and self._in_grammar for it in readings)
            readings = [after for it in readings if (after := _step(it, byte))]
            if is_new:
                readings.append(_opened(None, self._top, byte))
        return readings


def _step(reading: _Reading, byte: int) -> _Reading | None:
    """The reading after one more byte. None if its value has ended, or was no JSON."""
    within, scalar, is_escaping = reading
    if reading.in_string:
        if byte == _QUOTE and not is_escaping:
            return _Reading(_with_scalar(within, scalar + b'"'))
        return _Reading(within, scalar + bytes([byte]), byte == _BACKSLASH and not is_escaping)
    if byte in _IN_WORDS:
        return _Reading(within, scalar + bytes([byte]))
    if scalar:
        within = _with_scalar(within, scalar)
    if byte == _QUOTE:
        return _Reading(within, b'"')
    if byte in b"[{":
        return _opened(within, within.place.inner("" if within.key is None else within.key), byte)
    if byte in b"]}":
        return within.outer and _Reading(within.outer)
    if byte == _COMMA:
        return _Reading(within._replace(key=within.key + 1 if type(within.key) is int else None))
    return _Reading(within) if byte in b": \t\r\n" else None


def _opened(outer: _Open | None, place: Place, bracket: int) -> _Reading:
    is_object = bracket == ord("{")
    marks = [mark for mark in place.marks if mark["of_keys"] == is_object]
    return _Reading(_Open(outer, place, marks, None if is_object else 0))


def _with_scalar(within: _Open, scalar: bytes) -> _Open:
    is_key = within.key is None
    if not is_key and (isinstance(within.key, str) or not within.marks):
        return within
    try:
        value = json.loads(scalar)
    except ValueError:  # free text that only looked like JSON
        return within
    if within.marks:
        if (spelling := spelled(value).encode(errors="surrogatepass")) in within.seen:
            raise _RepeatError
        within = within._replace(seen=within.seen | {spelling})
    return within._replace(key=str(value)) if is_key else within


def _is_cornered(reading: _Reading) -> bool:
    """Whether the item that it has begun can only end as an earlier one."""
    seen, begun = reading.within.seen, b"0" if reading.scalar == b"-0" else reading.scalar
    if not (begun and reading.may_repeat and any(it.startswith(begun) for it in seen)):
        return False
    whole = begun + b'"' if reading.in_string else begun
    for mark in reading.within.marks:
        fitting = {it for it in map(str.encode, mark["values"]) if it.startswith(begun)}
        if fitting and fitting <= seen:
            return True
        if whole in seen and len(str(json.loads(whole))) >= mark["full"]:
            return True
    return False
