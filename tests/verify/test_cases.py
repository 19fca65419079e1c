import pytest

from nibblelm import NibbleError
from nibblelm.verify.cases import Case, read_cases


@pytest.mark.parametrize(
    ("expected", "match", "reply", "accepted"),
    [
        ("Paris", "contains", " It is PARIS.", True),
        ("Paris", "contains", "A comparison", False),
        ("new  york", "contains", "New\nYork", True),
        (4, "contains", "2 + 2 = 4.", True),
        (4, "contains", "42, 14, 4.5, 0.4 or 4,000", False),
        ((4, "four"), "contains", "Four", True),
        ("a.c", "contains", "abc", False),
        ("C++", "contains", "in C++20", True),
        ("巴黎", "contains", "首都是巴黎。", True),
        ("yes", "exact", " Yes\n", True),
        ("yes", "exact", "yes and no", False),
        ("yes", "contains", "", False),
    ],
)
def test_which_replies_match(expected, match, reply, accepted):
    assert Case(expected, prompt="?", match=match).accepts(reply) == accepted


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a"}', "expected"),
        ('{"expected": "a"}', "either"),
        ('{"prompt": "a", "messages": [], "expected": "a"}', "either"),
        ('{"prompt": "a", "expected": " "}', "empty"),
        ('{"prompt": "a", "expected": []}', "empty"),
        ('{"prompt": "a", "expected": "b", "temperature": 1}', "temperature"),
        ("prompt,expected", "JSON"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    path = tmp_path / "cases.jsonl"
    path.write_text(f'{{"prompt": "a", "expected": "b"}}\n\n{line}\n')
    with pytest.raises(NibbleError, match=f"line 3.*{cause}"):
        read_cases(path)


def test_a_file_without_cases_is_refused(tmp_path):
    (tmp_path / "cases.jsonl").write_text("\n")
    with pytest.raises(NibbleError, match="no cases"):
        read_cases(tmp_path / "cases.jsonl")


def test_an_accent_matches_however_it_is_encoded():
    assert Case("the\u0301", prompt="Drink?").accepts("Du THÉ.")
    assert not Case("the", prompt="Drink?").accepts("Du the\u0301.")
