"""The grammar that holds a reply to the calls that are on offer."""

import json
from collections.abc import Container, Mapping

from nibblelm.options import Options
from nibblelm.text.constraints.grammar import lark_expression
from nibblelm.text.reasoning import Tags
from nibblelm.text.tools.formats.format import Format
from nibblelm.text.tools.lark import ANY_TEXT, Lark
from nibblelm.text.tools.offer import Offer
from nibblelm.text.tools.parameters import Schema, closed

_NO_BARE_CALL = r"/([^\s;{](?s:.*))?/"


def call_grammar(
    call_format: Format,
    offer: Offer,
    options: Options,
    hidden: Mapping[str, int],
    tags: Tags,
    free: Container[str],
) -> str:
    """The functions named in `free` take any arguments. `hidden` is as for `Lark`."""
    lark = Lark(hidden)
    functions = {
        it.name: Schema.of_arguments({} if it.name in free else closed(it.parameters))
        for it in offer.callable
    }
    calls = lark.either([call_format.grammar(lark, functions, offer.may_repeat)])
    bare = [calls] if call_format.is_bare else []
    starts = bare or [f"{lark.text(call_format.opening)} {calls}"]
    if offer.is_forced:
        return lark.source(lark.either(starts))
    if options.constraint:
        return lark.source(lark.either([*starts, lark.either([lark_expression(options)])]))
    # A thought is free to mention a marker, and reasoning models often do.
    thinking = rf"/\s*/ {json.dumps(tags.opening)} {ANY_TEXT}"
    thought = lark.until(tags.closing, thinking)
    text = lark.text_unless(thinking, _NO_BARE_CALL if bare else ANY_TEXT)
    after_text = (f"{lark.until(opening, text)} {calls}" for opening in call_format.openings)
    return lark.source(f"{thought}? {lark.either([text, *bare, *after_text])}")
