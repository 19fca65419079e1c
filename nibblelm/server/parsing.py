"""From a body, in whichever spelling its client has, to a typed request."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from nibblelm.options import CONSTRAINTS
from nibblelm.server.errors import ApiError
from nibblelm.server.limits import check_json_values
from nibblelm.server.schemas import ROUTES, Request, TextRequest
from nibblelm.server.spellings import (
    FOR_CHATS,
    FOR_PENALTY,
    NEUTRAL,
    REWRITES,
    SYNONYMS,
    WITHOUT_EFFECT,
    WRAPPERS,
    Fields,
)

_PENALTIES = ("repeat_penalty", "repetition_penalty")
_STATEFUL = ("previous_response_id", "conversation")
_OWN_FIELDS = {field for kind in ROUTES.values() for field in kind.__struct_fields__}
KNOWN_FIELDS = frozenset({*_OWN_FIELDS, *_STATEFUL, *NEUTRAL, *SYNONYMS, *REWRITES})

Names = dict[str, str]  # what the client called each of our fields, so that errors can do the same


def parse(body: bytes, kind: type[Request]) -> tuple[Request, Names]:
    given = _decode(body)
    fields: Fields = {}
    names: Names = {}
    for name, value in given.items():
        if _is_idle(name, given, kind):
            continue
        for field, meant in _respelt(name, value, kind):
            if field in CONSTRAINTS and fields.get(field, meant) != meant:
                raise ApiError(f"Give {names[field]} or {name}, not both.", name)
            if field not in fields or field == name:
                fields[field], names[field] = meant, name
    try:
        # Not strict, since clients write 8.0 for 8, and "true" for true.
        return msgspec.convert(fields, kind, strict=False), names
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        missing = re.search(r"field `(\w+)`", problem)
        param = place.removesuffix("`") or (missing[1] if missing else "")
        param = re.sub(r"\A\w+", lambda field: names.get(field[0], field[0]), param)
        raise ApiError(f"{param}: {problem}.", param) from None


def _decode(body: bytes) -> Fields:
    check_json_values(body)
    try:
        given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Fields)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        message = f"The body must be one JSON object, in UTF-8. {error}."
        raise ApiError(message, code="invalid_json") from None
    given = {name: value for name, value in given.items() if value is not None}
    for wrapper in WRAPPERS:
        if isinstance(given.get(wrapper), dict):
            given = {**given.pop(wrapper), **given}
    return given


def _is_idle(name: str, given: Fields, kind: type[Request]) -> bool:
    """Whether the answer would be the same without this field."""
    value = given[name]
    if name in kind.__struct_fields__:
        return value is None or (value == "" and name not in ("prompt", "input"))
    match name:
        case "best_of" if value == given.get("n"):
            return True
        case _ if name in FOR_PENALTY and all(given.get(it, 1) == 1 for it in _PENALTIES):
            return True
        case _ if name in FOR_CHATS and kind is TextRequest:
            return True
        case "web_search_options":  # even an empty one asks for a search
            return False
        case "add_special_tokens":  # vLLM's defaults, which are what the tokenizer does here
            return bool(value) == (kind is TextRequest)
    neutral = NEUTRAL.get(name, ())
    quoted = map(json.dumps, neutral)  # as some clients send them: "0", "false"
    return name in WITHOUT_EFFECT or value in (None, "", [], {}, *neutral, *quoted)


def _respelt(name: str, value: Any, kind: type[Request]) -> Iterator[tuple[str, Any]]:
    try:
        meant = REWRITES[name](value) if name in REWRITES else {SYNONYMS.get(name, name): value}
    except (TypeError, ValueError, RecursionError, msgspec.DecodeError):
        meant = None
    if meant is None:
        raise _unsupported(f"This server does not support this value of {name!r}.", name)
    for field, item in meant.items():
        if name in _STATEFUL:
            remedy = "Send the whole conversation as `input`."
            raise _unsupported(f"This server stores nothing, so has no {name!r}. {remedy}", name)
        if field not in kind.__struct_fields__:
            raise _unsupported(f"This server does not support {name!r}. Leave it out.", name)
        if item is not None:
            yield field, item


def _unsupported(message: str, field: str) -> ApiError:
    return ApiError(message, field, code="unsupported_parameter")
