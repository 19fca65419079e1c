"""Field types for which pydantic writes a schema, by name."""

import collections
import datetime as dt
import enum
import ipaddress as ip
import re
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import pydantic as p
from pydantic import BaseModel, Field


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Level(enum.IntEnum):
    LOW, HIGH = 1, 2


class Point(NamedTuple):
    x: int
    y: float = 0


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog", "puppy"] = "dog"
    born: dt.date


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Tree(BaseModel):
    name: str
    children: list["Tree"] = []
    twin: "Tree | None" = Field(None, description="Its twin")


class Sum(BaseModel):
    kind: Literal["sum"]
    left: Annotated["Sum | Fish", Field(discriminator="kind")]


class Frozen(BaseModel, frozen=True, extra="forbid"):
    on: bool


def by_kind(union):
    return Annotated[union, Field(discriminator="kind")]


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


FIELDS = {
    "str": str,
    "int": int,
    "float": float,
    "bool": bool,
    "Any": Any,
    "JsonValue": p.JsonValue,
    "optional": int | None,
    "union": int | str | list[bool],
    "Literal": Literal["a", 1, None],
    "Enum": Colour,
    "IntEnum": Level,
    "short str": limited(str, min_length=2, max_length=5),
    "patterned str": limited(str, pattern=r"^[A-Z]{2}-\d+$"),
    "password": limited(str, pattern=re.compile(r"^(?=.*[A-Z])(?=.*\d).{8,}$")),
    "bounded int": limited(int, gt=-5, le=300, multiple_of=5),
    "bounded float": limited(float, ge=0, lt=1),
    "stepped float": limited(float, ge=0, le=10, multiple_of=0.25),
    "Decimal": Decimal,
    "money": limited(Decimal, max_digits=5, decimal_places=2),
    "positive Decimal": limited(Decimal, gt=0, le=100),
    "Fraction": Fraction,
    "complex": complex,
    "bytes": bytes,
    "Base64Bytes": p.Base64Bytes,
    "Base64UrlBytes": p.Base64UrlBytes,
    "ByteSize": p.ByteSize,
    "SecretStr": p.SecretStr,
    "SecretBytes": p.SecretBytes,
    "Path": Path,
    "Pattern": re.Pattern,
    "Json": p.Json,
    "Json of ints": p.Json[list[int]],
    "UUID": uuid.UUID,
    "UUID1": p.UUID1,
    "UUID4": p.UUID4,
    "UUID7": p.UUID7,
    "AnyUrl": p.AnyUrl,
    "HttpUrl": p.HttpUrl,
    "PostgresDsn": p.PostgresDsn,
    "EmailStr": p.EmailStr,
    "NameEmail": p.NameEmail,
    "IPv4Address": ip.IPv4Address,
    "IPv6Address": ip.IPv6Address,
    "IPv4Network": ip.IPv4Network,
    "IPv6Network": ip.IPv6Network,
    "IPv4Interface": ip.IPv4Interface,
    "IPv6Interface": ip.IPv6Interface,
    "IPvAnyAddress": p.IPvAnyAddress,
    "IPvAnyNetwork": p.IPvAnyNetwork,
    "IPvAnyInterface": p.IPvAnyInterface,
    "date": dt.date,
    "time": dt.time,
    "datetime": dt.datetime,
    "AwareDatetime": p.AwareDatetime,
    "timedelta": dt.timedelta,
    "ZoneInfo": ZoneInfo,
    "list": limited(list[int], min_length=1, max_length=3),
    "deque": collections.deque[int],
    "tuple": tuple[int, str],
    "open tuple": tuple[int, ...],
    "empty tuple": tuple[()],
    "NamedTuple": Point,
    "set of str": set[str],
    "set of int": set[int],
    "set of Enum": set[Colour],
    "set of UUID": set[uuid.UUID],
    "set of tuples": set[tuple[int, int]],
    "set of models": frozenset[Frozen],
    "set of two or more": limited(set[str], min_length=2, max_length=4),
    "dict": dict[str, int],
    "free dict": dict,
    "small dict": limited(dict[str, int], min_length=1, max_length=2),
    "Counter": collections.Counter[str],
    "dict by int": dict[int, str],
    "dict by Enum": dict[Colour, int],
    "small dict by Enum": limited(dict[Colour, int], min_length=2, max_length=2),
    "dict by IntEnum": dict[Level, int],
    "dict by Literal": dict[Literal["a", "b"], int],
    "dict by UUID": dict[uuid.UUID, int],
    "dict by date": dict[dt.date, int],
    "dict by short str": dict[limited(str, min_length=1, max_length=3), int],
    "dict by pattern": dict[limited(str, pattern="^k[0-9]$"), int],
    "model": Cat,
    "union of models": Cat | Dog,
    "discriminated union": by_kind(Cat | Dog | Fish),
    "optional discriminated union": by_kind(Cat | Dog) | None,
    "recursive model": Tree,
    "recursive discriminated union": Sum,
}
