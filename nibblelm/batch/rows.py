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

from nibblelm.batch.columns import plain
from nibblelm.batch.input_format import Format
from nibblelm.batch.lines import Line, NotJsonError, Row
from nibblelm.batch.template import Template
from nibblelm.batch.truncation import CutShortError, MatchChecker
from nibblelm.errors import NibbleError, OptionError, PromptTooLongError
from nibblelm.options import CONSTRAINTS, Options
from nibblelm.runtime.batching import BATCH_SIZE, Job
from nibblelm.runtime.model import Model, responder_of
from nibblelm.text.prompts import Prompt, is_chat

Result = dict[str, Any]

ERROR_CODES: dict[type[NibbleError], str] = {
    NotJsonError: "invalid_json",
    CutShortError: "cut_short",
    OptionError: "invalid_option",
    PromptTooLongError: "prompt_too_long",
}

# A table writes 8.0 for 8 in a column that has gaps.
_WHOLE_NUMBERS = msgspec.json.Decoder(
    float_hook=lambda text: int(number) if (number := float(text)).is_integer() else number
)


@dataclass(frozen=True)
class Settings:
    format: Format = "jsonl"
    options: dict[str, Any] = field(default_factory=dict)  # a row's own take their place
    seed: int = 0  # mixed into the seed of each row that has none
    system: str | None = None  # for the rows that have none; implies `chat`
    chat: bool = False  # a prompt is a user's message, not raw text
    template: Template | None = None  # makes each prompt from the row's columns
    output: str | None = None  # "csv" or "tsv", in place of JSON Lines


def answer_lines(
    model: Model, lines: Iterable[Line], settings: Settings, batch_size: int = BATCH_SIZE
) -> Generator[Result, None, None]:
    """One result for each line, in order. A bad row's holds an error, and the rest go on."""
    started: deque[tuple[Line, Row, Job | NibbleError]] = deque()
    matches = MatchChecker(responder_of(model))

    def jobs() -> Iterator[Job | NibbleError]:
        for line in lines:
            row, job = _read_job(model, line, settings)
            started.append((line, row, job))
            yield job

    for outcome in model.generate_each(jobs(), batch_size=batch_size):
        line, row, job = started.popleft()
        said: dict[str, Any]
        if isinstance(outcome, NibbleError):
            said = {"error": _describe(outcome, line)}
        elif isinstance(job, tuple) and (cut := matches.fault(outcome, Options(**job[1]))):
            said = {"finish_reason": outcome.finish_reason, "error": _describe(cut, line)}
        else:
            said = {name: value for name, value in asdict(outcome).items() if name != "token_ids"}
        carried = {"columns": row} if settings.template or settings.output else {}
        yield {"index": line.row, "id": _id(row, settings), **carried, **said}


def row_options(row: Row, settings: Settings) -> dict[str, Any]:
    """The fields that are options. Under a template they are data, such as a temperature."""
    if settings.template is None:
        names = row.keys() - {"id", "prompt", "messages"}  # an unknown one fails its row
    else:
        names = (
            {"choices"} - set(settings.template.columns) if settings.format == "jsonl" else set()
        )
    return _given({name: value for name, value in row.items() if name in names})


def check_shared_options(model: Model, settings: Settings) -> None:
    """Compile the constraint that all rows share, and try the other options with it."""
    model.stream([0], **settings.options | {"template_args": None}).close()


def check_template(model: Model) -> None:
    """Compile the chat template, which would otherwise wait for the first row with messages."""
    from nibblelm.text.template import ChatTemplate

    ChatTemplate(model.manifest.text, responder_of(model).tokenizer)


def check_some_row_runs(model: Model, lines: Iterable[Line], settings: Settings) -> None:
    """If none can, the fault is in what they share: a template, a system prompt, a field's name."""
    first_error = None
    for line in lines:
        _, job = _read_job(model, line, settings)
        try:
            if isinstance(job, NibbleError):
                raise job
            model.stream(job[0], **job[1]).close()
        except NibbleError as error:
            first_error = first_error or _describe(error, line)["message"]
        else:
            return
    if first_error:
        raise NibbleError(f"No row can run, so nothing was written. {first_error}")


def _read_job(model: Model, line: Line, settings: Settings) -> tuple[Row, Job | NibbleError]:
    row: Row = {}
    try:
        row = line.fields(settings.format)
        return row, _job(model, row, settings)
    except NibbleError as error:
        return row, error


def _given(row: Row) -> Row:
    """Tables write null in the columns that a row does not use."""
    return {name: value for name, value in row.items() if value is not None}


def _id(row: Row, settings: Settings) -> Any:
    if settings.format == "jsonl":
        return row.get("id")
    return next((cell or None for name, cell in row.items() if plain(name) == "id"), None)


def _job(model: Model, row: Row, settings: Settings) -> Job:
    template, own = settings.template, row_options(row, settings)
    request = _given({"id": _id(row, settings), "prompt": template.fill(row)} if template else row)
    prompt = _prompt(request, settings)
    if template and isinstance(prompt, str):
        prompt = responder_of(model).prompts.encode_filled(template.texts, template.cells(row))
    shared = (model.manifest.text.sampling if is_chat(prompt) else {}) | settings.options
    if own.keys() & CONSTRAINTS:  # one kind replaces another
        shared = {name: value for name, value in shared.items() if name not in CONSTRAINTS}
    return prompt, shared | {"seed": _seed(request, settings.seed)} | own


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
        identity = _WHOLE_NUMBERS.decode(msgspec.json.encode(identity))
        encoded = msgspec.json.encode([run_seed, identity], order="sorted")
    except UnicodeError:
        raise NibbleError("It is not UTF-8 text.") from None
    except RecursionError:
        raise NibbleError("It is nested too deeply.") from None
    return int.from_bytes(hashlib.sha256(encoded).digest()[:8])


def _describe(error: NibbleError, line: Line) -> dict[str, str]:
    code = ERROR_CODES.get(type(error), "invalid_row")
    return {"code": code, "message": f"Line {line.number}: {error}"}
