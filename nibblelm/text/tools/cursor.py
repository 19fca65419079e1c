"""Reading a call's text from left to right. What does not fit raises ValueError."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_JSON = json.JSONDecoder(strict=False)  # models put bare line breaks in strings
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_PYTHON_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_PYTHON_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv]|x[0-9a-fA-F]{2}|[uU][0-9a-fA-F]{4,8})""")


class Cursor:
    """Skips whitespace before all that it reads."""

    def __init__(self, text: str, at: int = 0) -> None:
        self.text, self.at = text, at

    def take(self, pattern: str) -> re.Match[str] | None:
        found = re.compile(rf"\s*(?:{pattern})", re.DOTALL).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.take(pattern):
            return found
        raise ValueError(f"expected {pattern}")

    def items(self, read: Callable[[], T], closing: str) -> list[T]:
        """Those that are set apart by commas, up to a closing bracket."""
        items, end = [], re.escape(closing)
        while not self.take(end):
            items.append(read())
            self.expect(rf",|(?={end})")
        return items

    def json(self) -> Any:
        self.take("")
        value, self.at = _JSON.raw_decode(self.text, self.at)
        return value

    def literal(self) -> Any:
        """A value in JSON, in Python, or in the mixture of them that templates write."""
        with suppress(ValueError):
            return self.json()
        if self.take(r"\["):
            return self.items(self.literal, "]")
        if self.take(r"\{"):
            return dict(self.items(self._member, "}"))
        if word := self.take("(True|False|None)"):
            return _PYTHON_WORDS[word[1]]
        quoted = self.expect(f"({_PYTHON_STRING})")[1]
        return _PYTHON_ESCAPE.sub(lambda it: it[0].encode().decode("unicode_escape"), quoted[1:-1])

    def _member(self) -> tuple[str, Any]:
        if not isinstance(key := self.literal(), str):
            raise ValueError("a key must be a string")
        self.expect(":")
        return key, self.literal()
