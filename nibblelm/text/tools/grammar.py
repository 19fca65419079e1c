"""The grammar that holds a reply to the calls that are on offer."""

import json
from typing import Any

from nibblelm.options import Options
from nibblelm.text.constraints.grammar import lark_expression
from nibblelm.text.tools.offer import Offer
from nibblelm.text.tools.reader import CALL_CLOSE, CALL_OPEN

_NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}


def call_grammar(offer: Offer, options: Options) -> str | None:
    """What the reply must match, or None if the model may write as it likes."""
    calls = "call" + (rf' ("\n{CALL_OPEN}" call)*' if offer.may_repeat else "")
    if offer.is_forced:
        rules = [f'start: "{CALL_OPEN}" {calls}']
    elif options.constraint:
        rules = [f'start: answer | "{CALL_OPEN}" {calls}', f"answer: {lark_expression(options)}"]
    elif any(function.strict for function in offer.callable) or not offer.may_repeat:
        # A lazy rule ends at the first tag, and so leaves the text before it free.
        rules = [
            f"start: TEXT | lead {calls}",
            f'lead[lazy]: TEXT "{CALL_OPEN}"',
            "TEXT: /(?s:.*)/",
        ]
    else:
        return None
    choices = []
    for number, function in enumerate(offer.callable):
        opening = f'\n{{"name": "{function.name}", "arguments": '
        choices.append(f"{json.dumps(opening, ensure_ascii=False)} arguments_{number}")
        schema = _NO_PARAMETERS if function.parameters is None else function.parameters
        if not (offer.is_forced or function.strict):
            schema = {}
        held = Options(json_schema={**schema, "type": "object"})
        rules.append(f"arguments_{number}: {lark_expression(held)}")
    return "\n".join([*rules, rf'call: ({" | ".join(choices)}) "}}\n{CALL_CLOSE}"'])
