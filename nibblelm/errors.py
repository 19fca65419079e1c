"""The exceptions for failures that the user can mend."""

from collections.abc import Callable


class NibbleError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the remedy."""


class PromptTooLongError(NibbleError):
    """The prompt leaves no room in the context for a reply."""

    def __init__(self, message: str, context: int = 0, tokens: int | Callable[[], int] = 0) -> None:
        super().__init__(message)
        self.context = context
        self._tokens = tokens

    @property
    def prompt_tokens(self) -> int:
        """A huge prompt is refused without being read to its end, and is counted only now."""
        if callable(self._tokens):
            self._tokens = self._tokens()
        return self._tokens

    def __reduce__(self) -> tuple[type, tuple[str, int, int]]:
        return type(self), (str(self), self.context, self.prompt_tokens)


def known_tokens(error: PromptTooLongError) -> int | None:
    """Its `prompt_tokens`, if that takes no more work."""
    return None if callable(error._tokens) else error._tokens


class RefusedMessagesError(NibbleError):
    """The chat template itself raised an error for these messages."""


class DroppedMessageError(NibbleError):
    """The chat template would leave a message out without a word."""


class OptionError(NibbleError):
    """An option is unknown, or has a value that cannot be used."""
