"""The exceptions for failures that the user can mend."""


class NibbleError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the remedy."""


class PromptTooLongError(NibbleError):
    """The prompt leaves no room in the context for a reply."""


class OptionError(NibbleError):
    """An option is unknown, or has a value that cannot be used."""
