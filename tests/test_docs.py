"""The manual agrees with the product: its links lead somewhere, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest

from nibblelm.cli import COMMANDS, build_parser

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]


def read(page):
    return page.read_text(encoding="utf-8")


def find(pattern):
    """Each match with its page. A pattern that matches nothing would leave nothing tested."""
    texts = {page: read(page).replace("\\\n", "") for page in PAGES}
    found = [(page, it) for page, text in texts.items() for it in re.findall(pattern, text, re.M)]
    assert found, f"no page matches {pattern}"
    return found


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    table = read(ROOT / "README.md").partition("## Docs")[2]
    assert DOCS
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in table] == []


def test_links_lead_somewhere():
    broken = []
    for page, (path, anchor) in find(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_commands_parse():
    for page, line in find(rf"(?:^ *|[$|] |time )nibblelm ((?:{'|'.join(COMMANDS)}) .*)"):
        argv = shlex.split(line.partition(" | ")[0], comments=True)
        try:
            build_parser(argv).parse_args(argv)
        except SystemExit:
            pytest.fail(f"{page.name}: nibblelm {line}")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    pages = [page for page in DOCS if page.stem in ("cli", command)]
    documented = set(re.findall(r"--[a-z-]+", " ".join(map(read, pages))))
    parser = build_parser([command])._subparsers._group_actions[0].choices[command]
    flags = {flag for action in parser._actions[1:] for flag in action.option_strings}  # not --help
    assert flags
    assert flags - documented == set()
