"""The rows of `eval`'s table."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nibblelm.verify.case_changes import CaseChanges
    from nibblelm.verify.cases import CaseResult, CasesScore
    from nibblelm.verify.matrix_costs import MatrixCosts
    from nibblelm.verify.perplexity import TextScore
    from nibblelm.verify.tasks import TaskScore

Rows = Iterator[tuple[str, str]]

SHOWN_MATRICES = 15
SHOWN_CHARACTERS = 200  # of a reply that never ended


def text_rows(score: TextScore | None, reference_label: str) -> Rows:
    if score is None:
        return
    yield "Scored", f"{score.scored_tokens:,} tokens (chunks: {score.chunks} of {score.chunk_size})"
    yield "Perplexity", f"{score.perplexity:,.3f}"
    if reference := score.reference:
        yield f"{reference_label} perplexity", f"{reference.perplexity:,.3f}"
        yield "KL", f"{reference.kl:.4f} ± {reference.kl_error:.4f} nats"
        yield "Top-1 agreement", f"{reference.top1_agreement:.1%}"


def layer_rows(costs: MatrixCosts | None) -> Rows:
    if costs is None:
        return

    def cost(kl: float) -> str:
        return f"{kl:.5f} {kl / (costs.estimated_kl or 1):6.1%}"

    total = f"{costs.estimated_kl:.4f} nats in all, on {costs.scored_tokens:,} tokens"
    yield "Estimated KL by matrix", total
    for matrix in costs.matrices[:SHOWN_MATRICES]:
        groups = f" in groups of {matrix.group_size}" if matrix.group_size else ""
        yield f"  {matrix.name}", f"{cost(matrix.estimated_kl)}  {matrix.encoding}{groups}"
    if rest := costs.matrices[SHOWN_MATRICES:]:
        yield f"  the other {len(rest)}", cost(sum(matrix.estimated_kl for matrix in rest))


def case_rows(score: CasesScore | None) -> Rows:
    if score is None:
        return
    for result in score.results:
        if not result.matched:
            expected = " or ".join(map(repr, result.expected))
            yield _label(result), f"expected {expected}, got {_reply(result)}"
    yield "Matched", f"{score.matched:,} of {score.total:,} cases ({score.match:.1%})"


def change_rows(changes: CaseChanges | None) -> Rows:
    if changes is None:
        return
    for change in changes.changed:
        if change.old.matched == change.new.matched:
            outcome = "still matches" if change.new.matched else "still misses"
        else:
            outcome = "began to match" if change.new.matched else "ceased to match"
        yield _label(change.new), f"changed, and {outcome}"
        yield "  reference", _reply(change.old)
        yield "  target", _reply(change.new)
    matched, total = changes.reference_matched, changes.total
    yield "Reference matched", f"{matched:,} of {total:,} cases ({matched / total:.1%})"
    began, ceased = len(changes.began_to_match), len(changes.ceased_to_match)
    outcomes = f"{began:,} began to match, and {ceased:,} ceased to"
    yield "Changed", f"{len(changes.changed):,} of {total:,} answers ({outcomes})"


def task_rows(scores: list[TaskScore] | None) -> Rows:
    for score in scores or ():
        filter = "" if score.filter == "none" else f" ({score.filter})"
        error = "" if score.error is None else f" ± {score.error:.4f}"
        yield f"{score.task} {score.metric}{filter}", f"{score.value:,.4f}{error}"


def _label(result: CaseResult) -> str:
    return f"Case {result.index + 1 if result.id is None else result.id}"


def _reply(result: CaseResult) -> str:
    """With the reason for a miss, where its words do not show it."""
    start = repr(result.text[:SHOWN_CHARACTERS]) + "..." * (len(result.text) > SHOWN_CHARACTERS)
    match result.miss:
        case "refused":
            return f"no reply: {result.text}"
        case "loop":
            return f"{start} (it repeats itself, and did not end)"
        case "cut":
            return f"{start} (cut at its length limit, before it ended its turn)"
        case "answer" if result.finish_reason == "length":
            return f"{result.text!r} (cut at its length limit)"
    return repr(result.text)
