"""Where a chat's turns come from: a line editor on a terminal, or the lines of a pipe."""

import io
import sys
from collections.abc import Iterable, Iterator

from nibblelm.cli.output import notify


def piped_lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        # Bytes that are not UTF-8 are then refused with their own turn, not with the whole pipe.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    return (line.rstrip("\r\n") for line in sys.stdin)


def typed_lines(commands: Iterable[str]) -> Iterator[str]:
    """Enter sends. A paste keeps its line breaks, and Alt-Enter adds one."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.completion import WordCompleter
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    editor: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        enable_suspend=True,
        output=create_output(sys.stderr),  # stdout carries only the replies
    )
    while True:
        try:
            line = editor.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not editor.default_buffer.text:
                notify("Use /bye or Ctrl-D to leave.")
            continue
        yield line
        notify()
