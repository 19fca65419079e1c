"""Which answers to a user's cases differ between a reference and an artifact."""

from collections.abc import Sequence
from dataclasses import dataclass

from nibblelm.progress import Progress, silent
from nibblelm.runtime.model import Model
from nibblelm.verify.cases import Case, CaseResult, CasesScore, answer_case, refusal


@dataclass(frozen=True)
class Change:
    old: CaseResult  # the reference's
    new: CaseResult


@dataclass(frozen=True)
class CaseChanges:
    reference_matched: int
    total: int
    began_to_match: list[int]  # indices of cases
    ceased_to_match: list[int]
    changed: list[Change]


def compare_cases(
    reference: Model,
    cases: Sequence[Case],
    score: CasesScore,
    max_new_tokens: int | None = None,
    progress: Progress = silent,
) -> CaseChanges:
    """Answer `cases` with the reference, and set its replies against those in `score`."""

    def answer(index: int) -> CaseResult:
        case = cases[index]
        if cause := refusal(reference, case, max_new_tokens):  # a new release may do more
            return CaseResult(index, case.id, case.answers, cause, "refused", False, "refused")
        return answer_case(reference, case, index, max_new_tokens)

    olds = [answer(index) for index in progress(len(cases), "Asking the reference")]
    changed = [
        Change(old, new)
        for old, new in zip(olds, score.results, strict=True)
        if (old.text, old.matched) != (new.text, new.matched)
    ]
    return CaseChanges(
        reference_matched=sum(old.matched for old in olds),
        total=len(cases),
        began_to_match=[it.new.index for it in changed if it.new.matched and not it.old.matched],
        ceased_to_match=[it.new.index for it in changed if it.old.matched and not it.new.matched],
        changed=changed,
    )
