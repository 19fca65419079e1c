"""Building a grammar in llguidance's dialect of Lark. Each method gives an expression."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping

from nibblelm.options import Options
from nibblelm.text.constraints.grammar import MAX_GRAMMAR_CHARACTERS, lark_expression
from nibblelm.text.tools.parameters import Property, Schema

ANY_TEXT = "/(?s:.*)/"
# Templates print these as Python does, so models write them either way.
_WORDS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


class Lark:
    def __init__(self, hidden: Mapping[str, int]) -> None:
        """`hidden` has the markers whose tokens give no text, and so must be named by id."""
        self._hidden = hidden
        self._markers = re.compile(f"({'|'.join(map(re.escape, hidden)) or '(?!)'})")
        self._names: dict[Hashable, str] = {}
        self._rules: list[str] = []
        self._characters = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, key: Hashable, build: Callable[[], str], attributes: str = "") -> str:
        """One for each key. It has its name before it is built, so it may refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"rule_{len(self._names)}"
            self._rules.append(f"{name}{attributes}: {build()}")
            self._characters += len(self._rules[-1])
            if self._characters > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"it is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
        return self._names[key]

    def either(self, expressions: Iterable[str]) -> str:
        body = " | ".join(expressions)
        return self.rule(body, lambda: body)

    def text(self, text: str) -> str:
        pieces = filter(None, self._markers.split(text))
        written = (
            f"<[{self._hidden[it]}]>" if it in self._hidden else _quoted(it) for it in pieces
        )
        return " ".join(written) or '""'

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text, up to and including the first such marker."""
        body = f"{text} {_quoted(marker)}"
        spelt = self.rule(("lazy", body), lambda: body, "[lazy]")
        is_hidden = marker in self._hidden
        return self.either([spelt, f"{text} {self.text(marker)}"]) if is_hidden else spelt

    def text_unless(self, excluded: str, text: str = ANY_TEXT) -> str:
        """The text, unless all of it matches `excluded`."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: {text} & ~({excluded})")
        return name

    def json(self, schema: Schema) -> str:
        key = id(schema.root), json.dumps(schema.rules)
        return self.rule(key, lambda: lark_expression(Options(json_schema=schema.standalone())))

    def literal(self, schema: Schema) -> str:
        """As `json`, but Python's words will do too."""
        for name, words in _WORDS.items():
            if schema.rules == {"type": name}:
                return self.either(map(_quoted, words))
        return self.json(schema)

    def members(
        self, properties: list[Property], member: Callable[[Property], str], separator: str
    ) -> str:
        """The properties in their order, of which the optional ones may be left out."""
        first = later = '""'  # those from here on: with none before them, and with some
        for it in reversed(properties):
            written = f"{member(it)} {later}"
            first = self.either([written] if it.is_required else [written, first])
            written = f"{self.text(separator)} {written}"
            later = self.either([written] if it.is_required else [written, later])
        return first


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
