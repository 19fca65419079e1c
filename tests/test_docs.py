"""The manual agrees with the product: its links lead somewhere, and its commands parse."""

import re
import shlex
from pathlib import Path

import pytest

from nibblelm.cli import COMMANDS, build_parser

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.*)", read(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    table = read(ROOT / "README.md").partition("## Docs")[2]
    assert [page.name for page in DOCS if f"(docs/{page.name})" not in table] == []


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


@each_page
def test_commands_parse(page):
    text = read(page).replace("\\\n", "")
    for line in re.findall(
        rf"(?:^ *|[$|] |time )nibblelm ((?:{'|'.join(COMMANDS)}) .*)", text, re.M
    ):
        argv = shlex.split(line.partition(" | ")[0], comments=True)
        build_parser(argv).parse_args(argv)


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_is_documented(command):
    pages = [page for page in DOCS if page.stem in ("cli", command)]
    documented = set(re.findall(r"--[a-z-]+", " ".join(map(read, pages))))
    parser = build_parser([command])._subparsers._group_actions[0].choices[command]
    flags = {flag for action in parser._actions[1:] for flag in action.option_strings}  # not --help
    assert flags - documented == set()
