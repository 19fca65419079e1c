"""A JSON schema, a regular expression or a Lark grammar, as the grammar that llguidance reads."""

import json
import re
from collections.abc import Iterator
from typing import Any

from llguidance import regex_to_lark

from nibblelm.options import Options
from nibblelm.text.constraints.schema.budget import Budget
from nibblelm.text.constraints.schema.containers import NO_REPEATS
from nibblelm.text.constraints.schema.narrowing import prepared_schema

MAX_GRAMMAR_CHARACTERS = 100_000
# Given a free choice of spaces, a small model may write nothing else.
JSON_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_ASCII_CLASSES = "dw"  # `\d` and `\w`, as in a schema's pattern. There too, `\s` is Unicode's.
# The lexemes that need checking, and those that may only look like them: strings and comments.
_LARK_LEXEME = re.compile(
    r'"(?:\\.|[^"\\])*+"?|(?:#|//)[^\n]*|<[^<>\s]++>'
    r"|(?P<regex>/(?:\\.|[^/\\])++/)|(?P<json>%json\s*+(?=\{))",
    re.DOTALL,
)
# Forcing would have llguidance call the tokenizer, in Python, and forbid all other spellings of a
# fixed text, the model's own among them.
_SPACE_THEN_REPLY = '%llguidance {"no_forcing": true}\nstart: " " @reply'


def source_of(options: Options) -> str:
    source = options.grammar if options.regex is None else options.regex
    if source is None:
        source = json.dumps(options.json_schema)
    if len(source) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(f"it is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters")
    return source


def spaced_grammar(option: str, source: str) -> tuple[str, list[dict[str, Any]]]:
    """Matches one space and then the constraint, so that a reply's first token may carry one.

    With it come those of its schemas that forbid repeats, which the grammar alone does not.
    """
    reply: dict[str, Any]
    schemas: list[dict[str, Any]] = []
    if option == "regex":
        reply = {"lark_grammar": f"start: /{regex_to_lark(source, _ASCII_CLASSES)}/"}
    elif option in ("grammar", "tools"):
        pieces = list(_checked_lark(source))
        schemas = [it for it in pieces if isinstance(it, dict)]
        text = "".join(it if isinstance(it, str) else json.dumps(it) for it in pieces)
        reply = {"lark_grammar": text}
    else:
        schemas = [schema := prepared_schema(json.loads(source), Budget())]
        layout = {**JSON_LAYOUT, **schema["x-guidance"]}
        reply = {"json_schema": schema | {"x-guidance": layout}}
    parts = [{"lark_grammar": _SPACE_THEN_REPLY}, {"name": "reply", **reply}]
    return json.dumps({"grammars": parts}), [it for it in schemas if NO_REPEATS in json.dumps(it)]


def lark_expression(options: Options) -> str:
    """A constraint as the right side of a rule in a larger grammar."""
    if options.regex is not None:
        return f"/{regex_to_lark(options.regex, _ASCII_CLASSES)}/"
    if options.grammar is not None:
        return f"%lark {{\n{options.grammar}\n}}"
    return f"%json {json.dumps({'x-guidance': JSON_LAYOUT, **(options.json_schema or {})})}"


def _checked_lark(source: str) -> Iterator[str | dict[str, Any]]:
    """Its text in pieces, with each pattern and schema treated as if it had been given alone."""
    done, budget = 0, Budget()
    while lexeme := _LARK_LEXEME.search(source, done):
        yield source[done : lexeme.start()]
        text, done = lexeme[0], lexeme.end()
        if lexeme["regex"]:  # escape by escape, since its line breaks matter under the `x` flag
            text = re.sub(r"\\.", lambda escape: regex_to_lark(escape[0], _ASCII_CLASSES), text)
        yield text
        if lexeme["json"]:
            schema, done = json.JSONDecoder().raw_decode(source, done)
            yield prepared_schema(schema, budget)
    yield source[done:]
