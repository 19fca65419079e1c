"""The exception for failures that the user can mend."""


class NibbleError(Exception):
    """An expected failure. Its message names the cause and, where there is one, the remedy."""
