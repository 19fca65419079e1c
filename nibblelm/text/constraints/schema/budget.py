"""The limits on rewriting a constraint's schemas, which runs in the caller's own process."""

import time

MAX_SECONDS = 1  # of CPU time
MAX_CHARACTERS = 4_000_000
_REMEDY = "Use fewer branches in oneOf, and fewer uses of not, contains and format."


class Budget:
    def __init__(self) -> None:
        self._deadline = time.thread_time() + MAX_SECONDS
        self._characters = 0

    def spend(self, characters: int = 0) -> None:
        """Called at each step, with about as many characters as the step writes."""
        self._characters += characters
        if self._characters > MAX_CHARACTERS:
            limit = f"{MAX_CHARACTERS:,} characters"
        elif time.thread_time() > self._deadline:
            limit = f"{MAX_SECONDS} second"
        else:
            return
        raise ValueError(f"rewriting it is over the limit of {limit}. {_REMEDY}")
