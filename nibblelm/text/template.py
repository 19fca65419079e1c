"""Messages to token ids, through the model's own chat template."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from nibblelm.errors import NibbleError
from nibblelm.host import blaming
from nibblelm.text.sandbox import Sandbox, budget
from nibblelm.text.tokenizer import Tokenizer


class ChatTemplate:
    """Renders as transformers does, but only the template itself can write a control token."""

    def __init__(self, source: str, special_tokens: dict[str, str], tokenizer: Tokenizer) -> None:
        environment = Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _strftime_now, **special_tokens}
        invalid = TemplateError, SyntaxError, RecursionError, ValueError
        with blaming(partial(_fault, "is not valid Jinja"), *invalid):
            self._template = environment.compile_bounded(source, names)
        self._tokenizer = tokenizer
        # While the template runs, a quoted control token, or the start of one, is these digits
        # and then its number.
        self._mask = f"{int.from_bytes(os.urandom(16)):040}"
        self._spellings = sorted(
            {text[: end + 1] for text in tokenizer.control_ids for end in range(len(text))}
        )
        self._numbers = {text: number for number, text in enumerate(self._spellings)}
        self._longest = max(map(len, self._spellings), default=0)

    def render(
        self, messages: Sequence[Mapping[str, Any]], arguments: Mapping[str, Any] | None = None
    ) -> str:
        """The transcript, up to where the assistant's reply begins."""
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = {**defaults, **(arguments or {}), "messages": messages}
        # A template is a program, and may fail in any way.
        refusing = blaming(partial(_fault, "refused these messages"), Exception)
        with refusing, budget(len(repr(variables))):
            return self._template.render(variables)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        arguments: Mapping[str, Any] | None = None,
        check_size: Callable[[str], None] = lambda text: None,
    ) -> list[int]:
        """The ids of the transcript, in which whatever messages and arguments quote stays text."""
        text = self.render(self._hide(messages), self._hide(arguments))
        check_size(self._reveal(text))
        if self._mask not in text:
            return self._tokenizer.encode(text)
        parts = self._tokenizer.split(text)
        return self._tokenizer.encode_parts(
            [self._reveal(part) if isinstance(part, str) else part for part in parts]
        )

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            text = self._tokenizer.control_pattern.sub(lambda found: self._masked(found[0]), value)
            return self._hide_open_end(text)
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._hide(item) for item in value]
        return value

    def _hide_open_end(self, text: str) -> str:
        """Hide the start of a control token that the next field, joined to this, could finish."""
        end = len(text.rstrip())  # templates trim
        for start in range(max(end - self._longest, 0), end):
            if text[start:end] in self._numbers:
                return text[:start] + self._masked(text[start:end]) + text[end:]
        return text

    def _masked(self, spelling: str) -> str:
        return f"{self._mask}{self._numbers[spelling]:010}"

    def _reveal(self, text: str) -> str:
        return re.sub(self._mask + r"\d{10}", lambda found: self._unmasked(found[0]), text)

    def _unmasked(self, masked: str) -> str:
        number = int(masked.removeprefix(self._mask))  # which the template may have tampered with
        return self._spellings[number] if number < len(self._spellings) else ""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _fault(problem: str, cause: str) -> NibbleError:
    return NibbleError(f"The chat template {problem}: {cause}")


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:
    """Unlike Jinja's own filter, this leaves HTML characters and the order of keys alone."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
