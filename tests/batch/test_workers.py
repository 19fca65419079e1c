"""How many workers start and how often they are retried, without a cluster."""

import pytest

from nibblelm import NibbleError
from nibblelm.batch.lines import Line
from nibblelm.batch.placement import PROCESS_BYTES, Machine, place_workers, worker_memory
from nibblelm.batch.retries import WorkerLostError, answer_with_retries

GB = 10**9
LINES = [Line(row, row + 1, "") for row in range(6)]


@pytest.mark.parametrize(
    ("machines", "threads", "expected"),
    [
        ([(64, 16)], 1, (3, 1)),
        ([(8, 100)], 2, (4, 2)),
        ([(8, 9), (8, 9)], 1, (2, 1)),  # memory is not pooled
        ([(0, 100), (2, 4), (8, 100), (16, 100)], None, (3, 8)),
    ],
)
def test_workers_fit_each_machine_s_cpus_and_memory(machines, threads, expected):
    machines = [Machine(cpus, memory * GB) for cpus, memory in machines]
    assert place_workers(machines, threads, 5 * GB) == (*expected, 5 * GB)


def test_a_worker_that_fits_nowhere_is_refused():
    with pytest.raises(NibbleError, match=r"needs 5,000 MB.*more than 4,000 MB"):
        place_workers([Machine(8, 4 * GB), Machine(0, 9 * GB)], None, 5 * GB)
    with pytest.raises(NibbleError, match="--threads 2 or fewer"):
        place_workers([Machine(8, 4 * GB), Machine(2, 9 * GB)], 4, 5 * GB)


def test_a_worker_s_memory_counts_weights_cache_and_process(tiny_artifact):
    options = {"kv_cache": None, "context": 64, "cache_size": 200}
    cache = worker_memory(tiny_artifact, options) - tiny_artifact.stat().st_size - PROCESS_BYTES
    assert 199e6 < cache <= 200e6


def test_losses_between_results_are_reported_and_lose_no_row():
    def answer(lines):
        yield lines[0].row
        raise WorkerLostError("killed")

    notes = []
    assert list(answer_with_retries(answer, LINES, notes.append)) == list(range(6))
    assert len(notes) == 5 and "killed" in notes[0] and "line 2 (1 of 3)" in notes[0]


def test_a_worker_that_keeps_dying_ends_the_job():
    def answer(lines):
        yield from (line.row for line in lines if line.row < 2)
        raise WorkerLostError("killed")

    notes, rows = [], []
    with pytest.raises(NibbleError, match=r"died 4 times in a row at line 3.*killed"):
        rows.extend(answer_with_retries(answer, LINES, notes.append))
    assert (rows, len(notes)) == ([0, 1], 3)
