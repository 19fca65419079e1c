"""Results as JSON Lines."""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NotRequired, TypedDict

from nibblelm.batch.rows import Result
from nibblelm.files import parse_json

# JSON leaves these as they are, but a terminal obeys them, or a reader ends a line at them.
_CONTROLS = re.compile("[\x7f-\x9f\u2028\u2029]")


class _Error(TypedDict):
    message: str


class _Written(TypedDict):
    """What resuming reads of a result."""

    index: int
    finish_reason: NotRequired[str]
    error: NotRequired[_Error]


class JsonOutput:
    header = b""

    def encode(self, result: Result) -> bytes:
        text = json.dumps(result, ensure_ascii=False)
        text = _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        return text.encode(errors="replace") + b"\n"

    def read_back(self, file: BinaryIO) -> Iterator[Mapping[str, Any]]:
        for row, line in enumerate(file):
            misfit = f"its line {row + 1} is not the result of row {row}"
            if not line.endswith(b"\n"):
                if not may_begin(line.removeprefix(codecs.BOM_UTF8), b'{"index": %d, ' % row):
                    raise ValueError(misfit)
                return
            try:
                result = parse_json(line.decode("utf-8-sig"), _Written)
            except ValueError as error:
                raise ValueError(f"{misfit} ({error})") from None
            if result["index"] != row:
                raise ValueError(misfit)
            yield result


def may_begin(written: bytes, opening: bytes) -> bool:
    """Whether it is what an interruption left of a row that opens so."""
    return opening.startswith(written.rstrip(b"\0")[: len(opening)])  # a power cut may leave zeros
