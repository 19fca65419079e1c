"""The page's Markdown, run in the browser and compared with markdown-it-py's."""

import random
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from nibblelm.server.app import PAGE
from tests.server.page.driving import LAN_NAME

pytestmark = pytest.mark.real_model

SAMPLES = Path(__file__).with_name("samples.md").read_text(encoding="utf-8").split("\n%\n")
PIECES = [*"*_`~[]()<>|-#\\!:\n\n\t  a", "**", "```", "1. ", "- ", "](https://a.example)", "|-|"]

HELPERS = r"""async () => {
  const { markdown } = await import("./markdown.js");
  const { patch } = await import("./tree.js");
  window.render = (...texts) => {
    const box = document.createElement("div");
    texts.map(markdown).reduce((before, after) => (patch(box, before, after), after), []);
    return box;
  };
  // What a reader sees of an element, less the page's own frames around code and tables.
  window.outline = (node) => {
    if (node.matches("pre")) return [["pre", node.textContent.replace(/\n$/, "")]];
    if (node.matches("figcaption, tbody:empty")) return [];
    const isText = (it) => it.nodeType === Node.TEXT_NODE;
    const holdsText = !node.matches("div, ul, ol, li, blockquote, table, thead, tbody, tr");
    const children = [...node.childNodes].flatMap((it) =>
      isText(it) ? (holdsText ? it.data : []) : outline(it));
    if (node.matches("div, figure")) return children;
    const detail = node.href ?? node.start ?? (node.style.textAlign || node.className);
    return [[node.localName, detail, ...children]];
  };
  window.parse = (html) => Object.assign(document.createElement("div"), { innerHTML: html });
}"""


@pytest.fixture(scope="module")
def page(browser):
    """A blank page that can import the modules, with no server."""
    page = browser.new_page()
    page.route("**/", lambda route: route.fulfill(body="", content_type="text/html"))
    page.route("**/*.js", lambda route: route.fulfill(path=PAGE / Path(route.request.url).name))
    page.goto(f"http://{LAN_NAME}/")
    page.evaluate(HELPERS)
    yield page
    page.close()


def reference(text):
    parser = MarkdownIt("js-default")
    tokens = parser.parse(text)
    for token in tokens:
        token.hidden = False  # the page gives tight lists their paragraphs too
    return parser.renderer.render(tokens, parser.options, {})


@pytest.mark.parametrize("text", SAMPLES, ids=range(len(SAMPLES)))
def test_ordinary_markdown_equals_the_reference(page, text):
    expected = page.evaluate("html => outline(parse(html))", reference(text))
    assert expected
    for ending in ("\n", "\r\n"):
        assert page.evaluate("it => outline(render(it))", text.replace("\n", ending)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "[a](javascript:alert(1)) [a](JaVaScRiPt:alert(1)) <javascript:alert(1)>",
        "[a](data:text/html,x) [a](file:///x) [a](/v1/models) [a](//a.example) ![a](x.png)",
        "[a](\x01javascript:x) [a](javascript&colon;x) &lt;b&gt; &amp;",
        "def f(x):\n    return x",
        "2*3*4 and x**2 + y**2, a ****** b, ~5 to ~6",
    ],
)
def test_what_must_stay_text_does(page, text):
    assert page.evaluate("it => outline(render(it))", text) == [["p", "", text]]


def test_two_spaces_nest_a_list_under_a_number(page):
    outline = "it => outline(render(it))"
    assert page.evaluate(outline, "1. a\n  - b\n2. c") == page.evaluate(
        outline, "1. a\n   - b\n2. c"
    )


def test_images_and_bare_addresses_become_links(page):
    url = "https://a.example/_x_/y"
    text = f"![cat]({url}) ({url}). [{url}]({url})"
    cat, bare = ["a", url, "cat"], ["a", url, url]
    expected = [["p", "", cat, " (", bare, "). ", bare]]
    assert page.evaluate("it => outline(render(it))", text) == expected


def test_any_text_grows_into_what_it_gives_at_once_and_loses_no_word(page):
    draw = random.Random(0)
    noise = ["".join(draw.choices([*PIECES, "Q"], k=40)) for _ in range(300)]
    check = """texts => texts.map((text) => {
      const starts = Array.from(text, (_, at) => text.slice(0, at + 1));
      return [render(...starts).isEqualNode(render(text)), render(text).textContent];
    })"""
    texts = SAMPLES + noise
    for text, (is_same, shown) in zip(texts, page.evaluate(check, texts), strict=True):
        assert is_same, text
        if not re.search(r"```|~~~", text):  # a fence shows only the first word of its label
            assert shown.count("Q") == text.count("Q"), text


def test_hostile_text_neither_hangs_nor_nests_deeply(page):
    """Each of these is quadratic for some simple parser, or overflows its stack."""
    size = 200_000
    units = ["[", "[a](", "[a](b()", '[a](b "', "*a ", "*a _b ", "> ", "- ", "|", "<http://", "\\"]
    texts = [unit * (size // len(unit)) for unit in units]
    texts += [
        "*a " * (size // 6) + "a* " * (size // 6),
        "[a](" + " " * size,
        "# a" + " " * size + "#a",
        "- " * (size // 2) + "a",
        "http://" + "." * size,
        "".join("`" * length + "a" for length in range(1, 600)),
        "a|" * (size // 6) + "\n" + "-|" * (size // 6) + "\n" + "a\n" * (size // 6),
    ]
    check = """async (texts) => {
      const { markdown } = await import("./markdown.js");
      const depth = (nodes = []) =>
        nodes.reduce((most, it) => Math.max(most, 1 + depth(it.children)), 0);
      return texts.map((text) => depth(markdown(text)));
    }"""
    assert max(page.evaluate(check, texts)) < 100
