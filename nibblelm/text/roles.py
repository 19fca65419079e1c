"""Rearranging a chat for templates that are strict about who may speak when. No text is lost."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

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
    """One speaker's messages in a row become one. Results stay apart, each with its call's id."""
    merged: list[Message] = []
    for message in chat:
        last = merged[-1] if merged else {}
        if last.get("role") == message["role"] != "tool" and "tool_calls" not in last:
            content = Marked.joined("\n\n", [text_of(it["content"]) for it in (last, message)])
            merged[-1] = {**last, **message, "content": content}
        else:
            merged.append(message)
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
        last = turns[-1]["role"] if turns else None
        if (last, role) in ((None, "assistant"), ("tool", "user")):
            turns.append({"role": "assistant" if last else "user", "content": _PAUSE})
        turns.append({**message, "role": role})
    return alternating([*system, *turns])
