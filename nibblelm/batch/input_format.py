"""Telling from a file's first lines what it holds, so that only prompts are answered as prompts."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from nibblelm.files import JSON_SUFFIXES, parse_json

Format = Literal["jsonl", "text"]

HEAD_ROWS = 5  # enough to see past a title or a comment

_TABLE_SUFFIXES = (".csv", ".tsv")
_PROMPT_COLUMNS = {"prompt", "prompts", "messages", "text", "question", "instruction", "input"}
_COLUMN_NAME = re.compile(r"[\w.:#()-]*( [\w.:#()-]+){0,2}")
_OBJECT_START = re.compile(r"""\s*\{\s*["']""")
_ROW_START = re.compile(r'\s*\{.*"(prompt|messages)"\s*:')
_ARRAY_START = re.compile(r'\s*\[[\s\[]*($|\{\s*("|$)|"(\\.|[^"\\])*"\s*,)')
_MEMBER = re.compile(r'[\s,]*"[^"]*"\s*:')


def guess_format(path: Path, head: Sequence[str]) -> Format:
    if path.suffix.lower() in JSON_SUFFIXES or any(map(_ROW_START.match, head)):
        return "jsonl"
    return "jsonl" if head and _OBJECT_START.match(head[0]) else "text"


def other_layout(path: Path, head: Sequence[str], format: Format) -> str | None:
    """What the file is, in words, if its lines are not rows."""
    first, second, *_ = *head, "", ""
    if _is_array(first):
        if not _ROW_START.match(second):  # or it is one bad row among good ones
            return "a JSON array"
    elif _ARRAY_START.match(first):
        return "a JSON array"
    elif first.strip() == "{" or (_OBJECT_START.match(first) and _MEMBER.match(second)):
        return "JSON with each object spread over several lines"
    if any(map(_ROW_START.match, head)):
        return None
    named = format == "text" and path.suffix.lower() in _TABLE_SUFFIXES
    if named or _is_header(first, 1) or any(_is_header(line, 2) for line in head):
        return "a CSV or TSV table"
    return None


def _is_array(line: str) -> bool:
    try:
        parse_json(line.encode(errors="replace").decode(), list[object])
    except ValueError:
        return False
    return True


def _is_header(line: str, least_columns: int) -> bool:
    names = [cell.strip(" \"'").lower() for cell in re.split("[,;|\t]", line)]
    return (
        len(names) >= least_columns
        and all(map(_COLUMN_NAME.fullmatch, names))
        and not (_PROMPT_COLUMNS.isdisjoint(names) and "id" not in names[:-1])
    )
