"""Patterns without look-around, which llguidance lacks. A user's pattern is never run here."""

import re
from itertools import accumulate

from nibblelm.text.constraints.schema.formats import DURATION
from nibblelm.text.constraints.schema.keywords import OutOfReachError

ANY = r"[\s\S]"
_ESCAPE = r"\\(?:[pPux]\{\w*+\}|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)"
_LEXEME = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]?|\(\?(?:<?[=!]|P=)|.", re.DOTALL)
_BEYOND_LLGUIDANCE = re.compile(r"\(\?.+|\\[1-9kbB]")
_ONE_CHARACTER = re.compile(r"\[.+|\\[^1-9kbBAzZ].*|[^.^$|?*+(){}]", re.DOTALL)
_MAY_HAVE_CONTROLS = re.compile(r"\[\^|\\P\{|\\s|\[.*\\(?:s|x00|u0000)")
_KNOWN = {
    # zod 4's duration
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?"
    r"(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$": f"^{DURATION}$"
}


def plain_patterns(pattern: str) -> list[str]:
    """Patterns that a string can all match only if it matches this one.

    A look-ahead just after `^` is a second condition on the whole string, so it can stand alone.
    """
    lexemes = _LEXEME.findall(_KNOWN.get(pattern, pattern))
    conditions, start = [], 1
    depths = list(accumulate((it[0] == "(") - (it == ")") for it in lexemes))
    if lexemes[:1] == ["^"] and ("|", 0) not in zip(lexemes, depths, strict=True):
        while lexemes[start : start + 1] in (["(?="], ["(?!"]) and depths[-1] == 0:
            end = depths.index(0, start)
            ahead = lexemes[start + 1 + (lexemes[start + 1] == "^") : end]
            is_wanted = lexemes[start] == "(?="
            conditions.append(["^(?:", *ahead, ")"] if is_wanted else _not_starting(ahead))
            start = end + 1
    conditions.append(lexemes[:1] + lexemes[start:])
    if any(_BEYOND_LLGUIDANCE.fullmatch(it) for condition in conditions for it in condition):
        raise OutOfReachError(
            f"the pattern {pattern[:80]!r} has look-around, a back-reference or a word boundary "
            "that cannot be enforced."
        )
    return ["".join(map(_exact_class, condition)) for condition in conditions]


def _exact_class(lexeme: str) -> str:
    """llguidance lets `"` and `\\` into a class or a union that has every control character."""
    return rf"[{lexeme}--\f]" if _MAY_HAVE_CONTROLS.match(lexeme) else lexeme


def _not_starting(ahead: list[str]) -> list[str]:
    """Matches only strings that do not start with `ahead`, for its common shapes."""
    match ahead:
        case [one, "*", "$"] if _are_characters([one]):
            return [_other_than(one, r"\n")]
        case [".", "*", one] if _are_characters([one]):
            return [f"^{_other_than(one)}*$"]
        case [".", "*", one, two] if _are_characters([one, two]):
            return [f"^(?:{_other_than(one)}|{one}{_other_than(one, two)})*{one}?$"]
        case [*characters] if 0 < len(characters) <= 50 and _are_characters(characters):
            rest = ""
            for one in reversed(characters):
                rest = f"(?:$|{_other_than(one)}{rest and f'|{one}{rest}'})"
            return [f"^{rest}"]
    return ["(?!", *ahead, ")"]


def _are_characters(lexemes: list[str]) -> bool:
    return all(_ONE_CHARACTER.fullmatch(it) for it in lexemes)


def _other_than(*characters: str) -> str:
    """Classes may nest in Rust's syntax."""
    return _exact_class(f"[^{''.join(it if len(it) > 1 else literal(it) for it in characters)}]")


def literal(text: str) -> str:
    return re.sub(r"[\\.+*?()|\[\]{}^$&~-]", r"\\\g<0>", text)


def none_of(texts: list[str]) -> str:
    """Matches every string but these."""
    ends = [] if "" in texts else ["$"]
    rests: dict[str, list[str]] = {}
    for text in filter(None, texts):
        rests.setdefault(text[0], []).append(text[1:])
    other = f"[^{literal(''.join(rests))}]" if rests else ANY
    longer = [literal(first) + none_of(rest)[1:] for first, rest in rests.items()]
    return f"^(?:{'|'.join([*ends, other, *longer])})"


def within_lengths(pattern: str, least: int, most: int | None) -> str:
    """One pattern for both conditions, which is known only where it repeats one class."""
    match _LEXEME.findall(pattern):
        case ["^", one, "*" | "+" as repeat, "$"]:
            return f"^{one}{{{max(least, int(repeat == '+'))},{'' if most is None else most}}}$"
    raise OutOfReachError("propertyNames cannot have both this pattern and a length.")
