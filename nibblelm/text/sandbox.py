"""Jinja's sandbox, with bounds on a template's time and on the size of the values that it makes.

Jinja keeps a template away from Python's internals, but lets it loop and allocate without end.
"""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from jinja2 import Template, TemplateError, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SOURCE_CHARACTERS = 200_000
MAX_SECONDS = 5.0  # of CPU time
# No value may be longer than this, plus so many characters for each one that the template is given.
BASE_CHARACTERS, CHARACTERS_PER_INPUT = 1_000_000, 8
_MAX_LARGEST_VALUES = 200  # all values together may be as long as so many of the largest
_MAX_INTEGER_BITS = 4096

# The filters and methods whose result may dwarf their arguments, and so must be judged beforehand.
_PADDING = {"batch", "center", "ljust", "rjust", "slice", "to_bytes", "zfill"}
_REPEATING = {"expandtabs", "indent", "tojson", "translate", "urlize", "wordwrap"}
_FORMATTING = {"%", "format", "format_map", "strftime_now"}


@dataclass
class _Budget:
    deadline: float
    largest_value: int
    made: int = 0  # characters, in all values so far


_budget: ContextVar[_Budget] = ContextVar("budget")


class Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def compile_bounded(self, source: str, names: dict[str, Any]) -> Template:
        """A template to render within `budget`. Call it once, after adding any filters."""
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise TemplateError(f"it is over the limit of {MAX_SOURCE_CHARACTERS:,} characters")
        del self.globals["lipsum"]  # filler text of any length
        public = {name: it for name, it in self.filters.items() if not name.startswith("_")}
        self.filters |= {name: _bounded(name, function) for name, function in public.items()}
        self.filters |= {"_checked": _checked, "_timed": _timed}
        self.finalize = _checked
        tree = _AddChecks().visit(self.parse(source))
        with budget(0):  # Jinja works out constant expressions as it compiles
            return self.from_string(tree.set_environment(self), globals=names)

    def call(self, context: Context, function: Any, /, *args: Any, **keywords: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        subject = [method.__self__] if hasattr(method, "__self__") else []
        name = str(getattr(method, "__name__", "")).removeprefix("_")
        args = _listed(name, args)
        given = [value for key, value in keywords.items() if not key.startswith("_")]
        _afford(_foreseen_size(name, [*subject, *args, *given]))
        return _checked(super().call(context, function, *args, **keywords))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _afford(_foreseen_size(operator, [left, right]))
        return _checked(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        kept, size = [], 0
        for piece in pieces:
            _afford(size := size + len(piece))
            kept.append(piece)
        return "".join(kept)


@contextmanager
def budget(input_characters: int) -> Iterator[None]:
    characters = BASE_CHARACTERS + CHARACTERS_PER_INPUT * input_characters
    token = _budget.set(_Budget(time.thread_time() + MAX_SECONDS, characters))
    try:
        yield
    finally:
        _budget.reset(token)


class _AddChecks(NodeTransformer):
    """Loops, `~` and literal containers reach none of the sandbox's hooks, so they get filters."""

    def generic_visit(self, node: nodes.Node, *args: Any, **keywords: Any) -> nodes.Node:
        node = super().generic_visit(node, *args, **keywords)
        if isinstance(node, nodes.For):
            node.iter = self._filtered(node.iter, "_timed")
        is_built = isinstance(node, nodes.Concat | nodes.Dict | nodes.List | nodes.Tuple)
        if is_built and getattr(node, "ctx", "load") == "load":  # a tuple may be assigned to
            return self._filtered(node, "_checked")
        return node

    @staticmethod
    def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
        return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def _afford(characters: int) -> None:
    left = _budget.get()
    if characters > left.largest_value:
        raise TemplateError(f"it makes a value of over {left.largest_value:,} characters")
    if left.made > _MAX_LARGEST_VALUES * left.largest_value:
        raise TemplateError(f"its values add up to {left.made:,} characters")
    if time.thread_time() > left.deadline:
        raise TemplateError(f"it runs for over {MAX_SECONDS:g} seconds")


def _checked(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise TemplateError(f"it makes a number of over {_MAX_INTEGER_BITS:,} bits")
    _afford(size := _size(value))
    _budget.get().made += size
    return value


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _afford(0)
        yield item


def _bounded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    hidden = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes it some state first

    @wraps(function)
    def bounded(*args: Any, **keywords: Any) -> Any:
        args = _listed(name, args)
        _afford(_foreseen_size(name, [*args[hidden:], *keywords.values()]))
        return _checked(function(*args, **keywords))

    return bounded


def _listed(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The size of a join depends on the count of its items."""
    return tuple(list(x) if name == "join" and isinstance(x, Iterator) else x for x in args)


def _size(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    return len(repr(value)) if isinstance(value, list | tuple | Mapping | Namespace) else 0


def _foreseen_size(name: str, operands: list[Any]) -> int:
    """Roughly what an operation would add to its operands. The first is its subject."""
    numbers = [abs(x) for x in operands if isinstance(x, int)]
    match name, operands:
        case "*", _:
            return max(map(_size, operands)) * max(numbers, default=0)
        case (("**" | "round"), [base, int(exponent), *_]):
            return abs(exponent) * (base.bit_length() if isinstance(base, int) else 1)
        case "replace", [subject, old, new, *_]:
            return str(subject).count(str(old)) * len(str(new))
        case _, [str(pattern), *values] if name in _FORMATTING:
            fields = re.findall(r"%[^a-zA-Z%]*|\{\w*(?:!\w)?:[^}]*", pattern)
            widths = re.findall(r"\d{1,18}", " ".join(fields))
            if any("*" in field or "{" in field[1:] for field in fields):  # a value is the width
                widths += re.findall(r"\d{1,18}", str(values))
            return sum(map(int, widths))
        case _, [_, *_] if name in _PADDING:
            return max(numbers, default=0)
        case "join", [first, second, *_] if isinstance(first, Sized) and isinstance(second, Sized):
            return len(first) * len(second)
        case _, [subject, *options] if name in _REPEATING:
            places = len(re.findall(r"[\s,]", str(subject))) + 1 if options else 0
            return places * max([*numbers, *map(_size, options)], default=0)
    return 0
