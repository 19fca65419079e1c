"""Any kind of prompt to checked token ids."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, TypeGuard

from nibblelm.artifact.manifest import TextConfig, template_source
from nibblelm.errors import NibbleError, OptionError, PromptTooLongError
from nibblelm.host import native_section
from nibblelm.options import is_whole
from nibblelm.text.messages import ROLES, SYSTEM_ROLES
from nibblelm.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from nibblelm.text.template import ChatTemplate

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

# Far above any real text's average. Past it, a prompt is refused without being tokenized.
_MAX_CHARACTERS_PER_TOKEN = 100
# Tokenizing holds the GIL, and hundreds of bytes a token. So a text that may well be too long is
# counted a piece at a time. A cut adds fewer tokens than the allowance.
_USUAL_CHARACTERS_PER_TOKEN, _PIECE_CHARACTERS, _CUT_ALLOWANCE = 4, 2048, 8


def is_chat(prompt: Prompt) -> TypeGuard[Sequence[Mapping[str, Any]]]:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class _HugePromptError(NibbleError):
    """A glance shows that the prompt is too long. The message is its size, in words."""


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, config: TextConfig, vocab_size: int, context: int
    ) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._vocab_size = vocab_size
        self._context = context
        self._templates: dict[bool, ChatTemplate] = {}  # for chats without tools, and with them
        self._markers: Sequence[str] = ()

    def encode(
        self,
        prompt: Prompt,
        template_args: Mapping[str, Any] | None = None,
        continues_message: bool = False,
    ) -> list[int]:
        """Ids that are in the vocabulary and leave room in the context for a reply.

        `template_args` are further variables for the chat template, such as `tools`.
        """
        try:
            ids = self._encode(prompt, template_args or {}, continues_message)
        except _HugePromptError as size:
            kept, whole = (
                _copied(prompt),
                self.without_limit(),
            )  # the caller may well shorten its list
            raise self._too_long(
                str(size), lambda: len(whole.encode(kept, template_args, continues_message))
            ) from None
        return self.check_ids(ids, reserve=1)

    def without_limit(self) -> PromptEncoder:
        """One for counting tokens, which shares this one's compiled templates."""
        unlimited = copy(self)
        unlimited._context = sys.maxsize
        return unlimited

    def reserving(self, markers: Sequence[str]) -> PromptEncoder:
        """One in whose chats only the template and `Marked` content can write these tokens."""
        other = copy(self)
        other._markers, other._templates = markers, {}
        return other

    def _encode(self, prompt: Prompt, arguments: Mapping[str, Any], continues: bool) -> object:
        if is_chat(prompt):
            try:
                return self._encode_messages(prompt, arguments, continues)
            except RecursionError:
                raise NibbleError("A message or template argument is nested too deeply.") from None
        if arguments:
            raise NibbleError("Template arguments need messages: a raw prompt has no template.")
        if continues:
            raise OptionError(
                "continue_final_message needs messages. Raw text is always continued."
            )
        if not isinstance(prompt, str):
            return prompt
        self._check_raw(prompt)
        return self.encode_text(prompt)

    def likely_followers(
        self, messages: Sequence[Any], template_args: Mapping[str, Any] | None
    ) -> Iterator[list[int]]:
        """Stand-ins for a new chat with the same system prompt, and for this chat's next turn."""
        system = takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages)
        question, answer = ({"role": it, "content": "\u2026"} for it in ("user", "assistant"))
        for chat in ([*system, question], [*messages, answer, question]):
            with suppress(NibbleError):
                yield self.encode(chat, template_args)

    def encode_text(self, text: str, literal: bool = False) -> list[int]:
        _check_text(text, "The prompt")
        tokenizer = self._tokenizer
        return self._with_bos(tokenizer.encode_parts([text]) if literal else tokenizer.encode(text))

    def encode_filled(self, texts: Sequence[str], fillings: Sequence[str]) -> list[int]:
        """A raw prompt with a filling between each two texts. Only those may spell a marker."""
        tokenizer, parts = self._tokenizer, list[str | int]()
        try:
            self._check_raw("".join([*texts, *fillings]))
        except _HugePromptError as size:
            count = partial(self.without_limit().encode_filled, texts, fillings)
            raise self._too_long(str(size), lambda: len(count())) from None
        for text, filling in zip(texts, [*fillings, ""], strict=True):
            pieces = tokenizer.added_pattern.split(text)
            parts += [tokenizer.added_ids[it] if at % 2 else it for at, it in enumerate(pieces)]
            parts[-1] = pieces[-1] + filling
        return self._with_bos(tokenizer.encode_parts(parts, tokenizer.added_ids.values()))

    def encode_rendered(self, text: str) -> list[int]:
        """The ids of a chat that is text already."""
        return self._with_chat_bos(self._tokenizer.encode(text))

    def check_ids(self, ids: object, reserve: int) -> list[int]:
        if not isinstance(ids, Iterable) or isinstance(ids, bytes | Mapping):
            raise NibbleError(
                "A prompt is a string, a list of token ids or a list of messages, "
                f"not {reprlib.repr(ids)}."
            )
        tokens = list(ids)
        if not tokens:
            raise NibbleError("The prompt is empty, and the model needs a token to start from.")
        if len(tokens) + reserve > self._context:
            raise self._too_long(f"{len(tokens):,} tokens", len(tokens))
        for token in tokens:
            if not is_whole(token) or not 0 <= token < self._vocab_size:
                raise NibbleError(
                    f"{reprlib.repr(token)} is not a token id: this model's are whole numbers "
                    f"from 0 to {self._vocab_size - 1}."
                )
        return [int(token) for token in tokens]

    def _encode_messages(
        self, messages: Sequence[Any], arguments: Mapping[str, Any], continues: bool
    ) -> list[int]:
        check_messages(messages)
        if len(messages) > self._context:
            raise _HugePromptError(f"{len(messages):,} messages")
        if "messages" in arguments:
            raise NibbleError("'messages' is the prompt itself, and cannot be a template argument.")
        texts = list(_strings_in([messages, arguments]))
        self._check_characters(sum(map(len, texts)))
        for text in texts:
            _check_text(text, "A message's field or a template argument")
        with native_section():
            tools = {**self._config.template_args, **arguments}.get("tools")
            template = self.template(with_tools=tools is not None)
            ids = template.encode(messages, arguments, self._check_size, continues)
            return self._with_chat_bos(ids)

    def template(self, with_tools: bool) -> ChatTemplate:
        if template_source(self._config, with_tools) is None:
            raise NibbleError(
                "This model has no chat template, so it cannot take messages. "
                "Use its instruct version, give it a template (--chat-template), "
                "or let it continue raw text (`nibblelm generate`)."
            )
        from nibblelm.text.template import ChatTemplate

        if with_tools not in self._templates:
            self._templates[with_tools] = ChatTemplate(
                self._config, self._tokenizer, with_tools, self._markers
            )
        return self._templates[with_tools]

    def _with_chat_bos(self, ids: list[int]) -> list[int]:
        return ids if self._config.omits_chat_bos else self._with_bos(ids)

    def _with_bos(self, ids: list[int]) -> list[int]:
        bos = self._config.bos_id
        return ids if bos is None or ids[:1] == [bos] else [bos, *ids]

    def _check_raw(self, text: str) -> None:
        self._check_characters(len(text))
        _check_text(text, "The prompt")
        self._check_size(text)

    def _check_characters(self, count: int) -> None:
        if count > self._context * _MAX_CHARACTERS_PER_TOKEN:
            raise _HugePromptError(f"{count:,} characters")

    def _check_size(self, text: str) -> None:
        if len(text) <= self._context * _USUAL_CHARACTERS_PER_TOKEN + _PIECE_CHARACTERS:
            return
        least = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = text[start : start + _PIECE_CHARACTERS]
            least += max(len(self._tokenizer.encode(piece)) - _CUT_ALLOWANCE, 0)
            if least > self._context:
                raise _HugePromptError(f"{len(text):,} characters and over {least:,} tokens")

    def _too_long(self, size: str, tokens: int | Callable[[], int]) -> PromptTooLongError:
        return PromptTooLongError(
            f"The prompt is too long: it has {size}, and the context holds {self._context:,} "
            "tokens, the reply included. Shorten the prompt or raise the context.",
            self._context,
            tokens,
        )


def check_messages(messages: Sequence[Any]) -> None:
    for number, message in enumerate(messages):
        for key in ("role",) if _only_calls_tools(message) else ("role", "content"):
            if not isinstance(message, Mapping) or key not in message:
                raise NibbleError(f"Message {number} has no {key!r}.")
            is_parts = key == "content" and isinstance(message[key], list | tuple)
            check = _check_parts if is_parts else _check_text
            check(message[key], f"The {key} of message {number}")
        # A template would pass "User" on as it is, and the model knows no such speaker.
        if (role := message["role"]) not in ROLES and role.strip().lower() in ROLES:
            wanted = role.strip().lower()
            raise NibbleError(f"The role of message {number} must be {wanted!r}, not {role!r}.")


def _copied(prompt: Any) -> Prompt:
    return [dict(message) for message in prompt] if is_chat(prompt) else str(prompt)


def _only_calls_tools(message: object) -> bool:
    return (
        isinstance(message, Mapping)
        and bool(message.get("tool_calls"))
        and message.get("content") is None
    )


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _strings_in(item)


def _check_parts(parts: Sequence[Any], what: str) -> None:
    for part in parts:
        if not isinstance(part, Mapping) or part.get("type") != "text" or "text" not in part:
            raise NibbleError(
                f"{what} must be a string, or a list of parts such as "
                f"{{'type': 'text', 'text': 'Hi'}}, but it holds {reprlib.repr(part)}."
            )
        _check_text(part["text"], what)


def _check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise NibbleError(f"{what} must be a string, not {reprlib.repr(text)}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise NibbleError(f"{what} is not valid UTF-8 at character {error.start}.") from None
