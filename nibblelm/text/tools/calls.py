"""A call that a model made, and the messages that carry it and its result back to the model."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


def _new_id() -> str:
    return f"call_{os.urandom(12).hex()}"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=_new_id, compare=False)

    def result(self, value: object) -> dict[str, Any]:
        """The message that answers this call. A value that is not a string is written as JSON."""
        is_text = isinstance(value, str)
        content = value if is_text else json.dumps(value, ensure_ascii=False, default=str)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": content}


def assistant_message(
    text: str, calls: Sequence[ToolCall], reasoning: str | None = None
) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": text}
    if reasoning is not None:
        message["reasoning_content"] = reasoning
    if calls:
        functions = [(it.id, {"name": it.name, "arguments": it.arguments}) for it in calls]
        message["tool_calls"] = [
            {"id": call_id, "type": "function", "function": it} for call_id, it in functions
        ]
    return message
