"""Messages to token ids, through the model's own chat template."""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from functools import cache, cached_property, partial
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from nibblelm.artifact.manifest import TextConfig, template_source
from nibblelm.errors import DroppedMessageError, NibbleError, RefusedMessagesError
from nibblelm.host import blaming
from nibblelm.text.messages import (
    SLOT,
    Marked,
    Message,
    MessageFitter,
    before_end_tag,
    find_dropped,
    with_end_tag,
)
from nibblelm.text.sandbox import budget
from nibblelm.text.seals import SealingSandbox, Seals
from nibblelm.text.tokenizer import REPLY_TAGS, Tokenizer

_SAMPLE_CHATS = (
    ("user", "assistant", "user"),
    ("user",),
    ("system", "user"),
    ("developer", "user"),
    ("user", "assistant", "tool"),
)


class ChatTemplate:
    """Renders as transformers does, but only the template itself can write a turn marker."""

    def __init__(
        self,
        config: TextConfig,
        tokenizer: Tokenizer,
        with_tools: bool = False,
        markers: Sequence[str] = (),
    ) -> None:
        """`markers` are reserved as well, and `Marked` content may write them."""
        source = template_source(config, with_tools) or ""
        self._config, self._tokenizer = config, tokenizer
        self._seals = seals = Seals(tokenizer)
        self._markers = {marker: seals.seal(marker) for marker in markers}
        self._fitter = MessageFitter(source, self._try_render)
        environment = SealingSandbox(
            seals, trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = self._to_json
        invalid = TemplateError, SyntaxError, RecursionError, ValueError
        with blaming(partial(self._fault, NibbleError, "is not valid Jinja"), *invalid):
            names = {"raise_exception": _refuse, "strftime_now": _strftime_now} | {
                name: seals.seal(token)
                for name, token in config.special_tokens.items()
                if name in source
            }
            self._template = environment.compile_bounded(source, names)

    def render(
        self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None
    ) -> str:
        """The transcript, up to where the assistant's reply begins."""
        with self._budget(messages, arguments):
            sealed = self._render(list(map(self._fit, messages)), arguments)
        return str(self._seals.reveal(sealed))

    def encode(
        self,
        messages: Sequence[Message],
        arguments: Mapping[str, Any] | None = None,
        check_size: Callable[[str], None] = lambda text: None,
        continues: bool = False,
    ) -> list[int]:
        """The ids of the transcript. A marker that messages or arguments spell stays text.

        If it `continues` the last message, it ends where that message's text does.
        """
        if continues:
            messages = [*messages[:-1], with_end_tag(messages[-1])]
            arguments = {**(arguments or {}), "add_generation_prompt": False}
        with self._budget(messages, arguments):
            fitted = list(map(self._fit, messages))
            whole = self._render(fitted, arguments)
            sealed = before_end_tag(whole) if continues else whole
            check_size(text := self._seals.reveal(sealed))
            dropped = find_dropped(fitted, whole, partial(self._try_render, arguments=arguments))
        if dropped is not None:
            raise DroppedMessageError(
                f"The chat template would drop message {dropped}, whose role is "
                f"{messages[dropped]['role']!r}, so the model would never see it. Put its text "
                "in another message, or use another template (--chat-template)."
            )
        parts, quotes_marker = self._split(text, sealed, {it["role"] for it in fitted})
        if not quotes_marker:
            ids = self._tokenizer.encode(text)
            # A normalizer can still make a marker of what only looks like one.
            found = Counter(token for token in ids if token in self.reserved)
            if found <= Counter(part for part in parts if isinstance(part, int)):
                return ids
        return self._tokenizer.encode_parts(parts, self.reserved)

    def quotes_marker(
        self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None
    ) -> bool:
        """Whether the transcript spells a reserved token that the template did not write."""
        with self._budget(messages, arguments):
            fitted = list(map(self._fit, messages))
            sealed = self._render(fitted, arguments)
        return self._split(self._seals.reveal(sealed), sealed, {it["role"] for it in fitted})[1]

    @property
    def literals(self) -> set[str]:
        """The template's own pieces of text, and the words that it looks for."""
        return self._seals.literals

    @cached_property
    def turn_markers(self) -> frozenset[str]:
        """The added tokens that frame messages, unlike those that an instruction only mentions."""
        pattern, samples = self._tokenizer.added_pattern, self._samples
        mention = re.compile(rf"(?<=[\w,:] )(?:{pattern.pattern}[ .]*)+(?=[\w,.])")
        frames, has_later_turns = [], _SAMPLE_CHATS[0] in samples
        for roles, (opening, *between) in samples.items():
            # After its first line, a user's opening may hold a default system prompt. Its markers
            # come again in later turns, where the template has those.
            is_cut = has_later_turns and roles[0] == "user"
            frames += [opening.lstrip().split("\n")[0] if is_cut else opening, *between]
        return frozenset(pattern.findall(mention.sub("", SLOT.join(frames)))) - set(REPLY_TAGS)

    @cached_property
    def reserved(self) -> frozenset[int]:
        """The tokens that only the template may write."""
        tokenizer, find = self._tokenizer, self._tokenizer.added_pattern.findall
        sampled = {it for pieces in self._samples.values() for it in find(SLOT.join(pieces))}
        # What no sample brings out may mark a turn of some other kind.
        unexplained = set(find(SLOT.join(self._seals.literals))) - sampled - set(REPLY_TAGS)
        # A fine-tune appends its own tokens, and was trained on messages that hold them.
        own = {token for token in self._config.shown_ids if token >= tokenizer.first_appended_id}
        given = self._markers.keys() & tokenizer.added_ids.keys()
        markers = {tokenizer.added_ids[it] for it in self.turn_markers | unexplained | given}
        return frozenset(set(tokenizer.control_ids.values()) - own | markers)

    @cached_property
    def _samples(self) -> dict[tuple[str, ...], list[str]]:
        """The text around the messages of each sample chat that the template takes."""
        samples: dict[tuple[str, ...], list[str]] = {}
        with self._budget():
            for roles in _SAMPLE_CHATS:
                chat = [self._fitter.fit({"role": role, "content": SLOT}) for role in roles]
                pieces = self._seals.reveal(self._try_render(chat)).split(SLOT)
                if len(pieces) > len(roles):
                    samples[roles] = pieces
        return samples

    def _fit(self, message: Message) -> Message:
        if isinstance(content := message.get("content"), Marked):
            parts = content.parts.copy()
            parts[1::2] = [self._markers.get(marker, marker) for marker in parts[1::2]]
            message = {**message, "content": "".join(parts)}
        return self._fitter.fit(message)

    def _split(self, text: str, sealed: str, roles: set[str]) -> tuple[list[str | int], bool]:
        """Cut at the tokens that count as such, and say whether another was left in the text."""
        parts: list[str | int] = []
        start, quotes_marker = 0, False
        is_own = cache(partial(self._seals.vouch_for, roles=roles))
        for found in self._tokenizer.added_pattern.finditer(text):
            token = self._tokenizer.added_ids[found[0]]
            if token not in self.reserved:
                counts = found[0] in self._tokenizer.control_ids
            else:
                counts = is_own(found[0], sealed[found.start()])
                quotes_marker |= not counts
            if counts:
                parts += [text[start : found.start()], token]
                start = found.end()
        return [*parts, text[start:]], quotes_marker

    def _budget(self, *inputs: object) -> AbstractContextManager[None]:
        """One for a rendering and all of its trials."""
        return budget(len(repr((inputs, self._config.template_args))))

    def _render(self, messages: Sequence[Message], arguments: Mapping[str, Any] | None) -> str:
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = {**defaults, **self._config.template_args, **(arguments or {})}
        # A template is a program, and may fail in any way.
        with blaming(
            partial(self._fault, RefusedMessagesError, "refused these messages"), Exception
        ):
            return self._template.render(variables, messages=messages)

    def _try_render(
        self, messages: Sequence[Message], arguments: Mapping[str, Any] | None = None
    ) -> str:
        with suppress(NibbleError):
            return self._render(messages, arguments)
        return ""

    def _fault(self, kind: type[NibbleError], problem: str, cause: str) -> NibbleError:
        return kind(f"The chat template {problem}: {self._seals.reveal(cause)}")

    def _to_json(
        self,
        value: object,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: tuple[str, str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        """Unlike Jinja's own filter, this leaves HTML characters and the order of keys alone."""
        dump = partial(json.dumps, indent=indent, separators=separators, sort_keys=sort_keys)
        text = dump(value, ensure_ascii=False)
        return dump(json.loads(self._seals.reveal(text))) if ensure_ascii else text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
