"""Picking whole calls out of a reply's text, which arrives piece by piece."""

import json
import re
from contextlib import suppress

from nibblelm.text.stops import partial_match
from nibblelm.text.tools.calls import ToolCall
from nibblelm.text.tools.cursor import Cursor
from nibblelm.text.tools.formats.format import Format, Functions

_MAY_END_CALL = re.compile(r"[>}\]]")
_BARE_OPENING = re.compile(r"[\s;]*(?=\{|\Z)")  # Llama puts a semicolon between two calls


class CallReader:
    """What is no call stays text. From an opening on, text is held until it proves to be one."""

    def __init__(self, call_format: Format, functions: Functions) -> None:
        self._format, self._functions = call_format, functions
        self._opening = re.compile("|".join(map(re.escape, call_format.openings)))
        self._held = ""
        self._has_called = self._has_spoken = self._is_in_call = False

    def push(self, piece: str) -> list[str | ToolCall]:
        self._held += piece
        if self._is_in_call and not _MAY_END_CALL.search(piece):
            return []  # or a long call would be parsed anew for each of its tokens
        found: list[str | ToolCall] = []
        while opening := self._next_opening(found):
            if not (calls := self._take_calls(opening.end(), may_be_unclosed=False)):
                break
            found += calls
        return found

    def finish(self, has_ended: bool) -> list[str | ToolCall]:
        """A reply that `has_ended` by itself, and was not cut short, may lack its last marker."""
        found: list[str | ToolCall] = []
        while opening := self._next_opening(found):
            found += self._take_calls(opening.end(), has_ended) or self._say(opening.end() or 1)
        is_gap = self._has_called and self._held.isspace()
        return found + self._say(0 if is_gap else len(self._held))

    def _next_opening(self, found: list[str | ToolCall]) -> re.Match[str] | None:
        """Adds the text before it to `found`, less the whitespace that leads up to a call."""
        may_be_bare = self._format.is_bare and not self._has_spoken
        if may_be_bare and (opening := _BARE_OPENING.match(self._held)):
            self._is_in_call = opening.end() < len(self._held)
            return opening if self._is_in_call else None
        opening = self._opening.search(self._held)
        partial = (partial_match(self._held, it) for it in self._format.openings)
        found += self._say(len(self._held[: opening.start() if opening else min(partial)].rstrip()))
        self._is_in_call = opening is not None
        return self._opening.search(self._held)

    def _take_calls(self, start: int, may_be_unclosed: bool) -> list[ToolCall]:
        cursor, closing = Cursor(self._held, start), re.escape(self._format.closing)
        with suppress(ValueError, KeyError, RecursionError):
            calls = self._format.read(cursor, self._functions)
            if closing:
                cursor.expect(closing + (r"|\Z" if may_be_unclosed else ""))
            # NaN and half a surrogate pair can be read, but could not be sent on as JSON.
            json.dumps([it.arguments for it in calls], ensure_ascii=False, allow_nan=False).encode()
            if calls and all(call.name in self._functions for call in calls):
                self._held, self._has_called = self._held[cursor.at :], True
                return calls
        return []

    def _say(self, length: int) -> list[str | ToolCall]:
        text, self._held = self._held[:length], self._held[length:]
        self._has_spoken |= bool(text)
        return [text] if text else []
