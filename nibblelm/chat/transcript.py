"""What was said in a chat, and the file that keeps it. docs/format.md specifies that file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from nibblelm.errors import NibbleError
from nibblelm.files import parse_json, read_text, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Turn:
    user: str
    assistant: str
    reasoning: str | None = None


@dataclass(frozen=True)
class Transcript:
    system: str | None = None
    turns: tuple[Turn, ...] = ()


class _Message(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "user", "assistant"]
    content: str
    reasoning: str | None = None


class _Header(msgspec.Struct):
    """The part that no version changes."""

    format: Literal["nibblelm-chat"]
    version: int


class _File(_Header):
    messages: list[_Message]


def save_transcript(transcript: Transcript, path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        try:
            parse_json(read_text(path), _Header)
        except (NibbleError, ValueError):
            raise NibbleError(f"{path} exists and is not a saved chat. Use another name.") from None
    messages = [] if transcript.system is None else [_Message("system", transcript.system)]
    for turn in transcript.turns:
        messages += [
            _Message("user", turn.user),
            _Message("assistant", turn.assistant, turn.reasoning),
        ]
    content = msgspec.json.encode(_File("nibblelm-chat", FORMAT_VERSION, messages))
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(content) + b"\n")


def load_transcript(path: Path) -> Transcript:
    text = read_text(path)
    try:
        version = parse_json(text, _Header).version
        if version != FORMAT_VERSION:
            raise NibbleError(
                f"{path} is a chat in format {version}, and this release reads format "
                f"{FORMAT_VERSION}. Upgrade nibblelm."
            )
        messages = parse_json(text, _File).messages
    except ValueError as error:
        raise NibbleError(f"{path} is not a saved chat: {error}") from None

    system = messages.pop(0).content if messages and messages[0].role == "system" else None
    if [message.role for message in messages] != ["user", "assistant"] * (len(messages) // 2):
        raise NibbleError(
            f"{path} does not hold whole turns: after the system message, if there is one, "
            "each user message must be followed by one from the assistant."
        )
    pairs = zip(messages[::2], messages[1::2], strict=True)
    return Transcript(
        system, tuple(Turn(user.content, reply.content, reply.reasoning) for user, reply in pairs)
    )
