"""Messages in the form that a chat template reads, and finding one that it leaves out."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from nibblelm.errors import NibbleError, OptionError

SYSTEM_ROLES = ("system", "developer")
ROLES = (*SYSTEM_ROLES, "user", "assistant", "tool")
SLOT = "\ue000"  # stands for a message's content; templates have no use for a private character

Message = Mapping[str, Any]
TryRender = Callable[[Sequence[Message]], str]  # gives "" for what the template refuses

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_TAG = "8093175264"  # digits, which no change of case and no escaping alters
_END_TAG = "6152039847"


class Marked(str):
    """Content in which nibblelm itself has written markers, which count as the template's own."""

    parts: list[str]  # text and markers by turns, starting and ending with text

    def __new__(cls, parts: list[str]) -> "Marked":
        marked = super().__new__(cls, "".join(parts))
        marked.parts = parts
        return marked

    @classmethod
    def joined(cls, separator: str, texts: Iterable[str]) -> "Marked":
        """Of those that are not empty."""
        parts: list[list[str]] = [[]]  # each in pieces, so that no text is copied twice
        for text in filter(None, texts):
            first, *rest = text.parts if isinstance(text, Marked) else [text]
            parts[-1].append(first)
            parts += ([part] for part in rest)
        return cls(list(map(separator.join, parts)))


class MessageFitter:
    """Finds out by trial which roles and which kinds of content a template knows."""

    def __init__(self, source: str, try_render: TryRender) -> None:
        self._try_render = try_render
        quoted = set(re.findall(r"""['"](system|developer)['"]""", source))
        self._developer = "system" if quoted == {"system"} else "developer"
        self._expects_none = bool(re.search(r"content\W*\sis\s+(not\s+)?[nN]one", source))
        self._reads: dict[tuple[str, bool], bool] = {}

    def fit(self, message: Message) -> Message:
        # As in transformers, a field that is None is absent, and reasoning goes by two names.
        fitted = {
            key: value
            for key, value in message.items()
            if value is not None or (key == "content" and self._expects_none)
        }
        if thoughts := [fitted[key] for key in _REASONING_KEYS if key in fitted]:
            fitted = {"thinking": thoughts[0], **fitted, "reasoning_content": thoughts[0]}
        if fitted["role"] == "developer":
            fitted["role"] = self._developer
        if fitted.get("content") is not None:
            fitted["content"] = self._fit_content(fitted["role"], fitted["content"])
        return fitted

    def _fit_content(self, role: str, content: Any) -> Any:
        role = role if role in ROLES else "user"
        if not isinstance(content, str):
            return content if self._can_read(role, parts=True) else text_of(content)
        needs_parts = not self._can_read(role, parts=False) and self._can_read(role, parts=True)
        return _as_parts(content) if needs_parts else content

    def _can_read(self, role: str, parts: bool) -> bool:
        if (role, parts) not in self._reads:
            chat: list[Message] = [{"role": role, "content": _as_parts(_TAG) if parts else _TAG}]
            if role != "user":
                question = self.fit({"role": "user", "content": "?"})
                chat.insert(role in SYSTEM_ROLES, question)
            # A template that expects a string prints a list as Python does, keys and all.
            text = self._try_render(chat)
            self._reads[role, parts] = _TAG in text and f"'text': '{_TAG}'" not in text
        return self._reads[role, parts]


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def with_end_tag(message: Message) -> Message:
    """Marks where an unfinished message ends. The space shows whether the template trims it."""
    if message.get("tool_calls"):
        raise OptionError("continue_final_message cannot continue a message that calls tools.")
    return {**message, "content": f"{text_of(message['content'])}{_END_TAG} "}


def check_no_json_begun(message: Message) -> None:
    """A schema holds only the new text, which would start a second value inside the first."""
    text = text_of(message["content"])
    if text.count("{") > text.count("}") or text.count("[") > text.count("]"):
        raise OptionError(
            "continue_final_message cannot finish JSON under a schema, which holds the new text "
            "alone. Leave out the message that was begun."
        )


def before_end_tag(rendered: str) -> str:
    text, tag, rest = rendered.rpartition(_END_TAG)
    if not tag:
        raise NibbleError("The chat template drops the last message, so it cannot be continued.")
    return text if rest.startswith(" ") else text.rstrip()


def find_dropped(messages: Sequence[Message], rendered: str, try_render: TryRender) -> int | None:
    """The number of a message that has no effect on `rendered`."""
    tags = [f"{_TAG}{number:08}" for number in range(len(messages))]
    tagged = list(map(_tagged, messages, tags))
    kept = set(re.findall(_TAG + r"\d{8}", try_render(tagged)))
    for number, message in enumerate(messages):
        if tags[number] not in kept and tagged[number] != message:
            # It may only have lost its two ends, or the template may have refused the tags.
            blank = _tagged(message, tags[number], keeps_text=False)
            changed = try_render([*messages[:number], blank, *messages[number + 1 :]])
            if changed == rendered:
                return number
    return None


def _tagged(message: Message, tag: str, keeps_text: bool = True) -> Message:
    """With a tag on all that it says: its text, and the names of the functions that it calls."""

    def tagged(value: Any, key: str) -> Any:
        if isinstance(value, str) and key in ("content", "text", "name") and value.strip():
            return tag + value + tag if keeps_text else tag
        if isinstance(value, Mapping):
            return {inner: tagged(item, inner) for inner, item in value.items()}
        return [tagged(item, key) for item in value] if isinstance(value, list | tuple) else value

    said = {key: tagged(message[key], key) for key in ("content", "tool_calls") if key in message}
    return {**message, **said}


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]
