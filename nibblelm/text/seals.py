"""Telling the tokens that a chat template writes from those that its input spells.

A template may cut, join and respell its input in any way, so no look at the input can say what it
will come to. The template's own text is sealed instead: the first character of each token in it
gives way to a lone surrogate, which valid input never holds. Lengths and positions stay the same.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from jinja2 import TemplateError, nodes
from jinja2.filters import do_replace, do_trim
from jinja2.runtime import Context
from jinja2.visitor import NodeTransformer

from nibblelm.text.sandbox import Sandbox
from nibblelm.text.tokenizer import Tokenizer

# The seals of whole tokens, and of openings such as "<|", which a role may complete.
_WHOLE, _OPENING, _SEALS = 0xD800, 0xDC00, 0x400
_SEAL = re.compile("[\ud800-\udfff]")
_FORMAT_FIELD = re.compile(r"(%s|\{\w*\})")
# The methods of a string whose first argument is looked for in it.
_SEARCHES = {
    *("count", "endswith", "find", "index", "partition", "removeprefix", "removesuffix", "replace"),
    *(
        "lstrip",
        "rfind",
        "rindex",
        "rpartition",
        "rsplit",
        "rstrip",
        "split",
        "startswith",
        "strip",
    ),
}
_SELECTIONS = {"reject", "rejectattr", "select", "selectattr"}


class Seals:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.literals: set[str] = set()  # all of the template's own text
        self._pattern = tokenizer.added_pattern
        tokens = [token for token in tokenizer.added_ids if re.match(r"[^\w\s]", token)]
        self._openings = {token[:end] for token in tokens for end in range(1, len(token))}
        self._longest = max(map(len, self._openings), default=0)
        self._numbers: dict[str, int] = {}  # of the characters that are sealed
        self._characters: dict[str, str] = {}  # by their seals

    def seal(self, literal: str) -> str:
        return "".join(map(self._seal_piece, _FORMAT_FIELD.split(literal)))

    def reveal(self, value: Any) -> Any:
        if isinstance(value, str):
            return _SEAL.sub(lambda found: self._characters.get(found[0], found[0]), value)
        if type(value) in (list, tuple):
            return type(value)(map(self.reveal, value))
        return value

    def vouch_for(self, token: str, first_character: str, roles: Iterable[str]) -> bool:
        """Whether the template wrote a token, given how it starts in the sealed rendering."""
        if first_character not in self._characters:
            return False
        return ord(first_character) < _OPENING or self._is_assembled(token, roles)

    def _is_assembled(self, token: str, roles: Iterable[str]) -> bool:
        """As in `"<|" + role + "|>"`: two literals, and between them a role or a third."""
        marks = {"", *(it for it in self.literals if len(it) <= 2)}  # as in "<" + "|" + role
        framed = (left + role + right for role in roles for left in marks for right in marks)
        middles = {it.lower() for it in ("", *framed, *self.literals)}
        cuts = range(1, len(token) + 1)
        starts = [at for at in cuts if any(it.endswith(token[:at]) for it in self.literals)]
        ends = [at for at in cuts if any(it.startswith(token[at:]) for it in self.literals)]
        return any(
            token[start:end].lower() in middles
            for start in starts
            for end in ends
            if start <= end and start < len(token)
        )

    def _seal_piece(self, piece: str) -> str:
        self.literals.add(piece)
        text = self._pattern.sub(lambda found: self._sealed(found[0], _WHOLE), piece)
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if text[start:] in self._openings:
                return text[:start] + self._sealed(text[start:], _OPENING)
        return text

    def _sealed(self, text: str, kind: int) -> str:
        number = self._numbers.setdefault(text[0], len(self._numbers))
        if number >= _SEALS:
            raise TemplateError(f"its tokens start with over {_SEALS:,} different characters")
        self._characters[chr(kind + number)] = text[0]
        return chr(kind + number) + text[1:]


class SealingSandbox(Sandbox):
    """Seals a template's literals. Comparisons and searches see through the seals."""

    def __init__(self, seals: Seals, **options: Any) -> None:
        super().__init__(**options)
        self._seals = seals
        self.filters["_revealed"] = seals.reveal
        self.filters["replace"] = self._searching(partial(do_replace, nodes.EvalContext(self)))
        self.filters["trim"] = self._searching(do_trim)

    def parse(self, *args: Any, **keywords: Any) -> nodes.Template:
        tree = super().parse(*args, **keywords)
        _SealLiterals(self._seals).visit(tree)
        return tree

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        subject = getattr(function, "__self__", None)
        if isinstance(subject, str) and function.__name__ in _SEARCHES:
            args = self._as_found_in(subject, args)
        return super().call(context, function, *args, **keywords)

    def _searching(self, function: Callable[..., str]) -> Callable[..., str]:
        def search(value: object, *args: Any, **keywords: Any) -> str:
            text = str(value)
            return function(text, *self._as_found_in(text, args), **keywords)

        return search

    def _as_found_in(self, subject: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if not args or (isinstance(args[0], str) and args[0] in subject):
            return args
        return self._seals.reveal(args[0]), *args[1:]


class _SealLiterals(NodeTransformer):
    def __init__(self, seals: Seals) -> None:
        self._seals = seals

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **keywords)
        match node:
            case nodes.TemplateData():
                node.data = self._seals.seal(node.data)
            case nodes.Const(value=str()):
                node.value = self._seals.seal(node.value)
            case nodes.Compare() | nodes.Operand():
                node.expr = self._revealed(node.expr)
            case nodes.Getitem() if not isinstance(node.arg, nodes.Slice):
                node.arg = self._revealed(node.arg)
            case nodes.Pair():
                node.key = self._revealed(node.key)
            case nodes.Filter() | nodes.Test() if (
                isinstance(node, nodes.Test) or node.name in _SELECTIONS
            ):
                node.args = [self._revealed(it) for it in node.args]
        return node

    def _revealed(self, node: nodes.Expr) -> nodes.Expr:
        if isinstance(node, nodes.Const):
            return nodes.Const(self._seals.reveal(node.value), lineno=node.lineno)
        return nodes.Filter(node, "_revealed", [], [], None, None, lineno=node.lineno)
