"""From lines of input to their results.

What a row says depends on its line and the settings alone, so any block of lines may be answered
apart from the rest, in any process.
"""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import msgspec

from nibblelm.batch.source import Format, Line
from nibblelm.errors import NibbleError, OptionError, PromptTooLongError
from nibblelm.runtime.completion import Completion
from nibblelm.runtime.many import BATCH_SIZE, Job
from nibblelm.runtime.model import Model
from nibblelm.runtime.options import CONSTRAINTS
from nibblelm.runtime.prompts import Prompt, is_chat

Row = dict[str, Any]
Result = dict[str, Any]


class NotJsonError(NibbleError):
    """A line that cannot be read as a row at all."""


ERROR_CODES: dict[type[NibbleError], str] = {
    NotJsonError: "invalid_json",
    OptionError: "invalid_option",
    PromptTooLongError: "prompt_too_long",
}


@dataclass(frozen=True)
class Settings:
    format: Format = "jsonl"
    options: dict[str, Any] = field(default_factory=dict)  # a row's own take their place
    seed: int = 0  # mixed into the seed of each row that has none
    system: str | None = None  # for the rows that have none; implies `chat`
    chat: bool = False  # a prompt is a user's message, not raw text


def answer_lines(
    model: Model, lines: Iterable[Line], settings: Settings, batch_size: int = BATCH_SIZE
) -> Generator[Result, None, None]:
    """One result for each line, in order. A bad row's holds an error, and the rest go on."""
    started: deque[tuple[Line, Any]] = deque()  # with their ids

    def jobs() -> Iterator[Job | NibbleError]:
        for line in lines:
            row: Row = {}
            job: Job | NibbleError
            try:
                row = _read_row(line.text, settings.format)
                job = _job(row, settings, model.manifest.text.sampling)
            except NibbleError as error:
                job = error
            started.append((line, row.get("id")))
            yield job

    for outcome in model.generate_each(jobs(), batch_size=batch_size):
        line, row_id = started.popleft()
        yield {"index": line.row, "id": row_id, **_fields(outcome, line)}


def _read_row(text: str, format: Format) -> Row:
    if format == "text":
        row = {"prompt": text}
    else:
        try:
            row = msgspec.json.decode(text, type=Row)
        except UnicodeError:
            raise NotJsonError("It is not UTF-8 text.") from None
        except (msgspec.DecodeError, RecursionError) as error:
            raise NotJsonError(f"A row is one JSON object on one line. {error}.") from None
    # Tables write null in the columns that a row does not use.
    return {name: value for name, value in row.items() if value is not None}


def _job(row: Row, settings: Settings, chat_sampling: dict[str, Any]) -> Job:
    prompt = _prompt(row, settings)
    own = {name: value for name, value in row.items() if name not in ("id", "prompt", "messages")}
    shared = (chat_sampling if is_chat(prompt) else {}) | settings.options
    if own.keys() & CONSTRAINTS:  # one kind replaces another
        shared = {name: value for name, value in shared.items() if name not in CONSTRAINTS}
    return prompt, shared | {"seed": _seed(row, settings.seed)} | own


def _prompt(row: Row, settings: Settings) -> Prompt:
    if ("prompt" in row) == ("messages" in row):
        found = ", ".join(map(repr, row)) or "no fields"
        raise NibbleError(f"A row needs either 'prompt' or 'messages', and this has {found}.")
    if "messages" in row:
        messages: list[dict[str, Any]] = row["messages"]
        if not is_chat(messages):
            raise NibbleError("'messages' must be a list of objects with 'role' and 'content'.")
    elif settings.chat or settings.system is not None:
        messages = [{"role": "user", "content": row["prompt"]}]
    else:
        raw: Prompt = row["prompt"]
        return raw
    if settings.system is None or messages[0].get("role") == "system":
        return messages
    return [{"role": "system", "content": settings.system}, *messages]


def _seed(row: Row, run_seed: int) -> int:
    identity = next(row[name] for name in ("id", "messages", "prompt") if name in row)
    try:
        encoded = msgspec.json.encode([run_seed, identity], order="sorted")
    except UnicodeError:
        raise NibbleError("It is not UTF-8 text.") from None
    return int.from_bytes(hashlib.sha256(encoded).digest()[:8])


def _fields(outcome: Completion | NibbleError, line: Line) -> dict[str, Any]:
    if isinstance(outcome, NibbleError):
        code = ERROR_CODES.get(type(outcome), "invalid_row")
        return {"error": {"code": code, "message": f"Line {line.number}: {outcome}"}}
    return {name: value for name, value in asdict(outcome).items() if name != "token_ids"}
