"""Results as CSV or TSV: the input's columns, and then ours."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from nibblelm.batch.columns import check_count, distinct, plain
from nibblelm.batch.json_output import may_begin
from nibblelm.batch.lines import MAX_LINE_CHARACTERS, Row, as_text
from nibblelm.batch.rows import Result, Settings, row_options
from nibblelm.batch.source import Source
from nibblelm.batch.table import SEPARATORS

_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f]*[-+=@\uff0d\uff0b\uff1d\uff20]")  # also full-width
# A spreadsheet may split at several separators at once, though not within quotes.
_INNER_FORMULA = re.compile(rf"[{SEPARATORS}] *[-+=@]")
_NEGATIVE_NUMBER = re.compile(r" ?-[0-9]+([.,][0-9]+)?")


class TableOutput:
    def __init__(self, source: Source, settings: Settings) -> None:
        self._source, self._keys = source, distinct(source.header)
        self._separator = "\t" if settings.output == "tsv" else _list_separator(source)
        self._choices = _all_choices(source, settings)
        ours = ["reply", *(f"p({choice})" for choice in self._choices), "finish_reason", "error"]
        self._added = _beside(source.header, ours)
        self.renamed = {old: new for old, new in zip(ours, self._added, strict=True) if old != new}
        self._names = [*map(self._carried, source.header), *self._added]
        # Without the mark, Excel reads UTF-8 in the system's old encoding.
        self.header = codecs.BOM_UTF8 + self._join(self._names, end="\r\n")

    def encode(self, result: Result) -> bytes:
        error, chances = result.get("error"), result.get("choices") or {}
        reply = _never_a_formula(result.get("text", ""))
        message = error["message"] if error else ""
        numbers = [self._number(chances[it]) if it in chances else "" for it in self._choices]
        ours = [reply, *numbers, result.get("finish_reason", ""), message]
        return self._opening(result["columns"]) + self._join(ours, end="\r\n")

    def read_back(self, file: BinaryIO) -> Iterator[Mapping[str, Any]]:
        records = _whole_records(file, self._separator)
        if (header := next(records)) != self._names:
            if isinstance(header, bytes) and may_begin(header, self.header):
                return
            raise ValueError("its first row is not the header of these results")
        for line in self._source.lines():
            row, record = line.fields_if_any(self._source.format), next(records)
            if isinstance(record, bytes) and may_begin(record, self._opening(row)):
                return
            if isinstance(record, bytes) or record[: -len(self._added)] != self._cells(row):
                raise ValueError(f"its row {line.row + 2} is not the result of line {line.number}")
            *_, finish_reason, error = record
            failure = {"error": {"message": error}} if error else {}
            yield {"finish_reason": finish_reason, **failure}
        if next(records) != b"":
            raise ValueError("it has more rows than the input")

    def _opening(self, row: Row) -> bytes:
        return self._join(self._cells(row), end=self._separator) if self._keys else b""

    def _cells(self, row: Row) -> list[str]:
        return [self._carried(row.get(key)) for key in self._keys]

    def _carried(self, value: object) -> str:
        """A table's cell stays as it is. Text from elsewhere was no formula, and stays none."""
        if isinstance(value, str) and not self._source.table:
            return _never_a_formula(value)
        return as_text(value)

    def _number(self, value: float) -> str:
        """Spreadsheets separate with semicolons where the comma is the decimal mark."""
        return f"{value:.6f}".replace(".", "," if self._separator == ";" else ".")

    def _join(self, cells: Sequence[str], end: str) -> bytes:
        text = io.StringIO()
        is_risky = any(map(_INNER_FORMULA.search, cells))
        csv.writer(
            text,
            delimiter=self._separator,
            quoting=csv.QUOTE_ALL if is_risky else csv.QUOTE_MINIMAL,
        ).writerow(cells)
        return (text.getvalue().removesuffix("\r\n") + end).encode()


def _never_a_formula(text: str) -> str:
    text = text.encode(errors="replace").decode().replace("\0", "\ufffd")  # readers stop at a zero
    is_formula = _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _list_separator(source: Source) -> str:
    """Whoever saved a table with semicolons has a spreadsheet that expects them."""
    return ";" if source.table and source.table.separator == ";" and source.header[1:] else ","


def _all_choices(source: Source, settings: Settings) -> list[str]:
    choices = dict.fromkeys(settings.options.get("choices") or ())
    for line in source.lines() if source.format == "jsonl" else ():
        own = row_options(line.fields_if_any(source.format), settings).get("choices")
        if isinstance(own, list):  # anything else fails its row
            choices |= dict.fromkeys(it for it in own if isinstance(it, str))
            check_count(len(choices))
    return list(choices)


def _beside(theirs: Iterable[str], ours: Sequence[str]) -> list[str]:
    """Our names, numbered where the input has one already."""
    taken = set(map(plain, theirs))
    taken.update([name for name in ours if plain(name) in taken])
    return distinct([*taken, *ours])[len(taken) :]


def _whole_records(file: BinaryIO, separator: str) -> Iterator[list[str] | bytes]:
    """The cells of each whole row, and last the bytes that follow them."""
    unread = bytearray()

    def lines() -> Iterator[str]:
        for number, line in enumerate(file):
            unread.extend(line)
            if line.endswith(b"\n"):
                yield line.decode("utf-8" if number else "utf-8-sig")

    csv.field_size_limit(MAX_LINE_CHARACTERS)
    try:
        for cells in csv.reader(lines(), delimiter=separator, strict=True):
            yield cells
            unread.clear()
    except csv.Error as error:
        if file.read(1):  # or it has only ended inside a cell
            raise ValueError(f"it is not a whole table ({error})") from None
    yield bytes(unread)
