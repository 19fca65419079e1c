"""The exceptions for failures that the user can mend."""


class NibbleError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the remedy."""


class PromptTooLongError(NibbleError):
    """The prompt leaves no room in the context for a reply."""


class RefusedMessagesError(NibbleError):
    """The chat template itself raised an error for these messages."""


class OptionError(NibbleError):
    """An option is unknown, or has a value that cannot be used."""
