"""Patterns for the values of `format`, where llguidance has none or allows too much."""

from collections.abc import Iterable
from typing import Any

from nibblelm.text.constraints.schema.keywords import listed_values

_LLGUIDANCE_KNOWS = {"duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"}
_HTTP_URL_LENGTH = 2083  # all that tells pydantic's HttpUrl from any other URL

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_DAY = (
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    "|(?:0[13578]|1[02])-31)"
)
_DATE = f"(?:{_YEAR}-{_DAY}|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_HOURS = "T(?:#H(?:#M(?:#S)?)?|#M(?:#S)?|#S)"
_DAYS = "(?:#Y(?:#M(?:#D)?)?|#M(?:#D)?|#D)"
DURATION = f"P(?:#W|{_DAYS}(?:{_HOURS})?|{_HOURS})".replace("#", "[0-9]{1,6}")

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = f"{_HEX}{{1,4}}"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"

_LABEL_END = "(?:-?[a-zA-Z0-9]){0,31}"
_LABEL = f"[a-zA-Z0-9]{_LABEL_END}"
_DOMAIN = rf"(?:{_LABEL}\.)+[a-zA-Z]{{2,24}}"
_EMAIL = rf"[a-zA-Z0-9_+-](?:[.']?[a-zA-Z0-9_+-]){{0,31}}@{_DOMAIN}"
_PORT = "(?:[0-9]{1,4}|[1-5][0-9]{4}|6[0-4][0-9]{3}|65[0-4][0-9]{2}|655[0-2][0-9]|6553[0-5])"
_HOST = rf"(?:(?:{_LABEL}\.)*[a-zA-Z]{_LABEL_END}|{_IPV4})(?::{_PORT})?"
_IN_URL = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})"
_PATH = f"(?:[/?]{_IN_URL}*)?(?:#{_IN_URL}*)?"
_URL = (
    f"[a-z][a-z0-9+.-]{{0,30}}://(?:[a-zA-Z0-9._~:-]+@)?{_HOST}{_PATH}|file:///{_IN_URL}*"
    f"|(?:mailto|urn|tel|data):[a-zA-Z0-9+]{_IN_URL}*"
)

_SIX_BITS = "[a-zA-Z0-9+/]"
_BASE64 = f"(?:{_SIX_BITS}{{4}})*(?:{_SIX_BITS}[AQgw]==|{_SIX_BITS}{{2}}[AEIMQUYcgkosw048]=)?"

# Regular expressions that every dialect reads alike, with groups two deep.
_ESCAPED = r"\\[dDwWsS.^$|?*+()\[\]{}\\/-]"
_CLASS = rf"\[\^?(?:[^\n\f\[\]\\^&|~-]|{_ESCAPED}|a-[b-z]|A-[B-Z]|[01]-[1-9])+(?:\]|-\])"
_REPEAT = r"(?:[?*+]|\{[0-9]{1,2},?\}|\{[0-4],[4-9]\}|\{[0-9],[1-9][0-9]\})?"
_REGEX = rf"(?:(?:[^\n\f\^$|?*+()\[\]{{}}\\]|{_ESCAPED}|{_CLASS}){_REPEAT}|[|^$])"
for _ in range(2):
    _REGEX = rf"(?:{_REGEX}|\((?:\?:)?{_REGEX}*\){_REPEAT})"


def _any_of(choices: Iterable[object]) -> str:
    return f"(?:{'|'.join(map(str, choices))})"


def _groups(count: int) -> str:
    return ":".join([_GROUP] * count)


def _ipv4_network(bits: int) -> str:
    """The bits after the prefix are zeros."""
    free = [min(max(bits - before, 0), 8) for before in (0, 8, 16, 24)]
    octets = [_BYTE if it == 8 else _any_of(range(0, 256, 256 >> it)) for it in free]
    return r"\.".join(octets) + f"/{bits}"


_IPV6 = _any_of(
    [_groups(8), f"{_groups(7)}::"]
    + [f"{_groups(at)}::(?:{_GROUP}(?::{_GROUP}){{0,{6 - at}}})?" for at in range(7)]
)
_ADDRESSES = {
    "v4network": _any_of(map(_ipv4_network, range(33))),
    "v6network": _any_of(f"{_groups(at)}::/{_any_of(range(16 * at, 129))}" for at in range(8)),
    "v4interface": f"{_IPV4}/{_any_of(range(33))}",
    "v6interface": f"{_IPV6}/{_any_of(range(129))}",
}

# llguidance's own allow February 29 in any year, and a 60th second in any minute.
_ALWAYS = {"date": _DATE, "time": _TIME, "date-time": f"{_DATE}T{_TIME}"}
# The usual spellings, which pydantic accepts. They give way to a schema's own pattern or values.
_USUAL = {
    "duration": DURATION,
    "email": _EMAIL,
    "name-email": f"(?:[a-zA-Z]+ )+<{_EMAIL}>|{_EMAIL}",
    "uri": _URL,
    "multi-host-uri": _URL,
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **{
        f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-"
        f"{_HEX}{{12}}"
        for version in range(1, 9)
    },
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    **{f"ip{name}": pattern for name, pattern in _ADDRESSES.items()},
    **{
        f"ipvany{kind}": f"{_ADDRESSES[f'v4{kind}']}|{_ADDRESSES[f'v6{kind}']}"
        for kind in ("network", "interface")
    },
    "base64": _BASE64,
    "base64url": _BASE64.replace("+/", "_-"),
    "regex": f"{_REGEX}*",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
}


def format_rule(schema: dict[str, Any]) -> dict[str, str]:
    """A `pattern` or a `format` that enforces the schema's format. An unknown one is a note."""
    name = schema.get("format", schema.get("contentEncoding"))
    if not isinstance(name, str):
        return {}
    pattern = _ALWAYS.get(name)
    if not pattern and not {"pattern", "allOf"} & schema.keys() and not listed_values(schema):
        is_http = name == "uri" and schema.get("maxLength") == _HTTP_URL_LENGTH
        pattern = f"https?://{_HOST}{_PATH}" if is_http else _USUAL.get(name)
    if pattern:
        return {"pattern": f"^(?:{pattern})$"}
    return {"format": name} if name in _LLGUIDANCE_KNOWS else {}
