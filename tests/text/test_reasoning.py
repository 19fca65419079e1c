from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nibblelm.text.reasoning import Phase, ReasoningSplitter

CASES = [
    (Phase.START, "<think>a < b</think>\n\nYes. <think>", "a < b", "Yes. <think>"),
    (Phase.START, "<think>cut short </thi", "cut short </thi", ""),
    (Phase.START, " Use <think>x</think>", "", " Use <think>x</think>"),
    (Phase.START, "<thin", "", "<thin"),
    (Phase.START, "<<think>", "", "<<think>"),
    (Phase.THOUGHT, "hm</think> 4", "hm", "4"),
    (Phase.ANSWER, "<think>x</think>", "", "<think>x</think>"),
]


@pytest.mark.parametrize(("phase", "text", "thought", "answer"), CASES)
@settings(max_examples=30, derandomize=True, deadline=None)
@given(cuts=st.lists(st.integers(0, 36)))
def test_the_split_is_the_same_however_the_text_is_cut(phase, text, thought, answer, cuts):
    splitter = ReasoningSplitter(phase)
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), 99])]
    parts = [*map(splitter.push, pieces), splitter.flush()]
    assert tuple(map("".join, zip(*parts, strict=True))) == (thought, answer)
    assert splitter.has_reasoned == bool(thought)
