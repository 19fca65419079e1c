"""Stop strings in text that arrives piece by piece."""


class StopFilter:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self.stopped = False
        self.held = ""
        self._stops = stops

    def push(self, piece: str) -> str:
        """The text that is now known to come before any stop."""
        if not self._stops:
            return piece
        text = self.held + piece
        # The first to be complete wins, so that it does not matter how the text was cut up.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self.held = True, ""
            return text[: min(found)[1]]
        safe = min(partial_match(text, stop) for stop in self._stops)
        self.held = text[safe:]
        return text[:safe]


def partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop), 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
