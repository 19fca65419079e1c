"""Telling from a file's first lines what it holds, so that only prompts are answered as prompts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from nibblelm.files import JSON_SUFFIXES, parse_json

Format = Literal["csv", "tsv", "jsonl", "text"]
TABLES = ("csv", "tsv")

HEAD_ROWS = 5  # enough to see past a title or a comment

_PROMPT_COLUMNS = {"prompt", "prompts", "messages", "text", "question", "instruction", "input"}
_COLUMN_NAME = re.compile(r"[\w.:#()-]*( [\w.:#()-]+){0,2}")
_OBJECT_START = re.compile(r"""\s*\{\s*["']""")
_ROW_START = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
_ARRAY_START = re.compile(r'\s*\[[\s\[]*($|\{\s*("|$)|"(\\.|[^"\\])*"\s*,)')
_MEMBER = re.compile(r'[\s,]*"[^"]*"\s*:')


def guess_format(path: Path, head: Sequence[str], has_columns: bool) -> Format:
    suffix = path.suffix.lower()
    if suffix in JSON_SUFFIXES or (head and _OBJECT_START.match(head[0])):
        return "jsonl"
    if suffix[1:] not in TABLES and any(map(_ROW_START.match, head)):
        return "jsonl"
    return "csv" if has_columns or suffix[1:] in TABLES or _has_header(head) else "text"


def other_layout(head: Sequence[str], format: Format) -> str | None:
    """What the file is, in words, if its lines are not rows."""
    first, second, *_ = *head, "", ""
    if _is_array(first):
        if not _ROW_START.match(second):  # or it is one bad row among good ones
            return "a JSON array"
    elif _ARRAY_START.match(first):
        return "a JSON array"
    elif first.strip() == "{" or (_OBJECT_START.match(first) and _MEMBER.match(second)):
        return "JSON with each object spread over several lines"
    if format == "jsonl" and _has_header(head) and not any(map(_ROW_START.match, head)):
        return "a CSV or TSV table"
    return None


def _is_array(line: str) -> bool:
    try:
        parse_json(line.encode(errors="replace").decode(), list[object])
    except ValueError:
        return False
    return True


def _has_header(head: Sequence[str]) -> bool:
    return any(_is_header(line, 2 if row else 1) for row, line in enumerate(head))


def _is_header(line: str, least_columns: int) -> bool:
    names = [cell.strip(" \"'").lower() for cell in re.split("[,;|\t]", line)]
    return (
        len(names) >= least_columns
        and all(map(_COLUMN_NAME.fullmatch, names))
        and not (_PROMPT_COLUMNS.isdisjoint(names) and "id" not in names[:-1])
    )
