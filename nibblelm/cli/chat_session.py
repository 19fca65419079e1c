"""What a chat does with each line: run a /command, or print the model's reply."""

import os
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from nibblelm.chat.conversation import Conversation
from nibblelm.chat.transcript import load_transcript, save_transcript
from nibblelm.cli.output import megabytes, notify, print_json, show, table
from nibblelm.errors import NibbleError
from nibblelm.runtime.completion import Completion, Part
from nibblelm.runtime.engine.loop import Span
from nibblelm.runtime.model import Model

COMMANDS = {
    "/undo": "take back the last turn",
    "/reset": "forget every turn, and keep the system prompt",
    "/save FILE": "write the chat to a file",
    "/load FILE": "continue a saved chat in place of this one",
    "/stats": "show the context in use, and the last reply's speed",
    "/help": "show this list",
    "/bye": "leave; so does Ctrl-D",
}
KEYS = {"Alt-Enter": "start a new line", "Ctrl-C": "end the reply"}

_COMMAND = re.compile(r"(/[A-Za-z]+)(?: +(.*))?")  # so "/usr/bin" is a message


class ChatSession:
    def __init__(
        self,
        model: Model,
        conversation: Conversation,
        as_json: bool,
        profiling: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._has_ended = False
        self._model = model
        self._conversation = conversation
        self._as_json = as_json
        self._profiling = profiling  # entered for each reply, which leaves out the time to type
        self._last: Completion | None = None
        self._is_reasoning = False

    def converse(self, lines: Iterable[str], is_typed: bool) -> int:
        """Handle each line, going on after one that fails. Returns how many did."""
        failures = 0
        was_interrupted = False
        for line in lines:
            try:
                self._handle(line)
                was_interrupted = False
            except KeyboardInterrupt:
                if was_interrupted and not is_typed:  # a pipe has no prompt at which to leave
                    raise
                was_interrupted = True
                notify("Interrupted.")
            except NibbleError as error:
                failures += 1
                notify(f"nibblelm: {error}")
            if self._has_ended:
                break
        return failures

    def _handle(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line.rstrip()):
            try:
                self._run_command(command[1].lower(), command[2])
            except OSError as error:  # a full disk or a mistyped name must not end the chat
                raise NibbleError(f"{command[2]}: {error.strerror}") from None
            except UnicodeEncodeError as error:
                raise NibbleError(
                    f"{command[2]!a} cannot be written in {error.encoding}."
                ) from None
        elif line.strip():
            self.reply(line)

    def reply(self, text: str) -> None:
        self._last, self._is_reasoning = None, False
        with self._profiling():
            try:
                done = self._conversation.answer(text, self._print_part, _report_drop)
            except KeyboardInterrupt:
                self._end_line()
                raise
            self._last = done
            self._end_line()
        if self._as_json:
            print_json(done)
        if done.finish_reason == "length" and done.token_ids:  # with none, it only warmed the cache
            is_full = done.prompt_tokens + len(done.token_ids) == self._model.context
            notify(f"The reply was cut short by {'--context' if is_full else '--max-new-tokens'}.")

    def _print_part(self, part: Part) -> None:
        if self._as_json:
            return
        if part.is_reasoning != self._is_reasoning:
            self._is_reasoning = part.is_reasoning
            notify("Thinking:" if part.is_reasoning else "\n")
        (notify if part.is_reasoning else show)(part.text, end="")

    def _end_line(self) -> None:
        if not self._as_json:
            show()

    def _run_command(self, name: str, argument: str | None) -> None:
        conversation = self._conversation
        match name, argument:
            case "/bye" | "/exit" | "/quit", None:
                self._has_ended = True
            case "/undo", None:
                self._last = None
                notify("Took back the last turn." if conversation.undo() else "Nothing to undo.")
            case "/reset", None:
                self._last = None
                conversation.reset()
                notify("Started afresh.")
            case "/save", str(file):
                save_transcript(conversation.transcript, path := _path(file))
                notify(f"Saved {_turns(len(conversation.transcript.turns))} to {path}.")
            case "/load", str(file):
                conversation.restore(load_transcript(path := _path(file)))
                self._last = None
                notify(f"Loaded {_turns(len(conversation.transcript.turns))} from {path}.")
            case "/stats", None:
                notify(table(self._figures()))
            case "/help", None:
                notify(table((COMMANDS | KEYS).items()))
            case _:
                usage = next((usage for usage in COMMANDS if usage.split()[0] == name), None)
                problem = f"Usage: {usage}." if usage else f"{name} is not a command; see /help."
                raise NibbleError(f"{problem} To send it as a message, put a space in front.")

    def _figures(self) -> list[tuple[str, str]]:
        from nibblelm.verify import speed

        turns, dropped = len(self._conversation.transcript.turns), self._conversation.dropped_turns
        rows = [("Turns", f"{turns:,}" + (f", of which {dropped:,} dropped" if dropped else ""))]
        if (last := self._last) is None:
            rows.append(("Context", f"room for {self._model.context:,} tokens"))
        else:
            used = last.prompt_tokens + len(last.token_ids)
            rows += [
                ("Context", f"{used:,} of {self._model.context:,} tokens"),
                ("Prompt", f"{last.prompt_tokens:,} tokens, {last.cached_tokens:,} from the cache"),
                ("First token", f"{last.timings.first_token_seconds * 1e3:,.1f} ms"),
            ]
            if (decode := speed.decode_rate([last])).tokens:
                rows.append(("Decode", str(decode)))
        return [*rows, ("Peak memory", megabytes(speed.peak_memory()))]


def print_spans(spans: list[Span]) -> None:
    for reused, start, end in spans:
        found = f"0-{reused - 1}" if reused else "none"
        notify(f"[cache: reused {found}, wrote {start}-{end - 1}]")


def _report_drop(count: int) -> None:
    notify(f"The context is full: dropped the oldest {_turns(count)}. The system prompt stays.")


def _turns(count: int) -> str:
    return "1 turn" if count == 1 else f"{count:,} turns"


def _path(text: str) -> Path:
    """The rest of the line, with or without quotes around it."""
    if "\0" in text:
        raise NibbleError(f"{text!r} cannot name a file, since it has a NUL character.")
    return Path(os.path.expanduser(text.strip("'\"")))  # noqa: PTH111 (Path's raises on ~typo)
