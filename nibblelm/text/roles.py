"""Rearranging a chat for templates that are strict about who may speak when. No text is lost."""

from collections.abc import Iterator, Sequence
from itertools import groupby, takewhile

from nibblelm.text.messages import SYSTEM_ROLES, Marked, Message, text_of

_PAUSE = "\u2026"  # stands in for a missing turn, since some templates refuse an empty one


def plainer_chats(chat: Sequence[Message]) -> Iterator[list[Message]]:
    """Forms of the chat that more and more templates take."""
    strict = _in_strict_order(chat)
    if strict != chat:
        yield strict
    if strict[0]["role"] in SYSTEM_ROLES:
        yield without_system(strict)


def alternating(chat: Sequence[Message]) -> list[Message]:
    """One speaker's messages in a row become one. Calls and results stay as they are."""
    merged: list[Message] = []
    for speaker, group in groupby(chat, _speaker):
        run = list(group)
        merged += [_joined(run)] if speaker and len(run) > 1 else run
    return merged


def without_system(chat: Sequence[Message]) -> list[Message]:
    """The system prompt goes at the start of the first user's message."""
    if chat[0]["role"] not in SYSTEM_ROLES:
        return list(chat)
    return [*alternating([{**chat[0], "role": "user"}, *chat[1:2]]), *chat[2:]]


def _in_strict_order(chat: Sequence[Message]) -> list[Message]:
    """At most one system prompt, at the start, and then the user and the assistant by turns."""
    opening = takewhile(lambda it: it["role"] in SYSTEM_ROLES, chat)
    system = [{**it, "role": chat[0]["role"]} for it in opening]
    turns: list[Message] = []
    for message in chat[len(system) :]:
        role = "user" if message["role"] in SYSTEM_ROLES else message["role"]
        # Some templates drop any text beside a call, so a call cannot join the reply before it.
        follows_reply = turns and "tool_calls" in message and _speaker(turns[-1]) == "assistant"
        if follows_reply or (role == "assistant" and not turns):
            turns.append({"role": "user", "content": _PAUSE})
        elif role == "user" and turns and turns[-1]["role"] == "tool":
            turns.append({"role": "assistant", "content": _PAUSE})
        turns.append({**message, "role": role})
    return alternating([*system, *turns])


def _speaker(message: Message) -> str | None:
    """None for a call or a result."""
    return None if "tool_calls" in message or message["role"] == "tool" else message["role"]


def _joined(run: list[Message]) -> Message:
    fields = {key: value for message in run for key, value in message.items()}
    for key in ("content", "reasoning_content"):
        if any(message.get(key) for message in run):
            fields[key] = Marked.joined("\n\n", [text_of(it.get(key) or "") for it in run])
    return fields
