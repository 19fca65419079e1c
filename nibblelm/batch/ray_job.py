"""A batch as a Ray Data job. Ray places the workers, feeds them, and redoes what one loses."""

import logging
import math
import pickle
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data

from nibblelm.batch.rows import Result, Settings, answer_lines
from nibblelm.batch.source import Line
from nibblelm.errors import NibbleError
from nibblelm.files import work_folder
from nibblelm.runtime.model import Model, load

BATCHES_PER_BLOCK = 4  # a block ends with a thinning batch, and is what a lost worker costs
BLOCKS_PER_WORKER = 32  # how far the input is read ahead

# One row of the dataset is a block of lines or results. It is pickled, since Arrow has no column
# for text that is not UTF-8, nor for ids of mixed types.
Block = dict[str, bytes]


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs besides its lines."""

    artifact: "ray.ObjectRef[Any]"  # the file's bytes
    name: str
    load_options: dict[str, Any]
    settings: Settings
    batch_size: int


class Worker:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment

    def __call__(self, block: Block) -> Block:
        lines = pickle.loads(block["lines"])
        settings, batch_size = self._assignment.settings, self._assignment.batch_size
        results = list(answer_lines(self._model, lines, settings, batch_size))
        return {"results": pickle.dumps(results)}

    @cached_property
    def _model(self) -> Model:
        # The mapping outlives the file's name, so a worker that is killed leaves no copy behind.
        with work_folder() as folder:
            path = folder / self._assignment.name
            path.write_bytes(ray.get(self._assignment.artifact))
            return load(path, **self._assignment.load_options)


def answer_on_ray(
    artifact: Path,
    load_options: dict[str, Any],
    lines: Iterable[Line],
    settings: Settings,
    batch_size: int,
) -> Generator[Result, None, None]:
    """What `answer_lines` gives, from the workers of the cluster that this process has joined."""
    _configure_ray_data()
    unread, block_rows = iter(lines), BATCHES_PER_BLOCK * batch_size
    try:
        content = ray.put(np.asarray(np.memmap(artifact, mode="r")))
        assignment = Assignment(content, artifact.name, load_options, settings, batch_size)
        workers, cpus = _divide_cluster(load_options["threads"])
        while stretch := list(islice(unread, workers * BLOCKS_PER_WORKER * block_rows)):
            size = min(block_rows, math.ceil(len(stretch) / workers))
            blocks = [stretch[start : start + size] for start in range(0, len(stretch), size)]
            yield from _run(assignment, blocks, min(workers, len(blocks)), cpus)
    except ray.exceptions.RayError as error:
        raise NibbleError(
            f"The Ray job failed: {_cause(error)}\nEvery machine needs this version of nibblelm "
            "with its `ray` extra. Ray's logs (/tmp/ray/session_latest/logs) say more."
        ) from None


def _run(
    assignment: Assignment, blocks: list[list[Line]], workers: int, cpus: int
) -> Iterator[Result]:
    items = [{"lines": pickle.dumps(block)} for block in blocks]
    dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
        Worker,
        fn_constructor_args=[assignment],
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
        num_cpus=cpus,
    )
    # Prefetching would hold each block back until the next is done.
    for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
        for results in batch["results"]:
            yield from pickle.loads(results)


def _cause(error: ray.exceptions.RayError) -> str:
    """What went wrong, without the worker's traceback."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error.cause)
    return str(error).strip().rpartition("\n")[2]


def _divide_cluster(threads: int | None) -> tuple[int, int]:
    """How many workers fit, and the CPUs of each: by default, all of the smallest machine's."""
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    machines = [int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]]
    if not any(machines):
        raise NibbleError("The Ray cluster has no CPUs for workers. Add a machine to it.")
    cpus = threads or min(filter(None, machines))
    if cpus > max(machines):
        raise NibbleError(
            f"A worker with {cpus} threads fits on no machine of the Ray cluster. "
            f"Use --threads {max(machines)} or fewer."
        )
    return sum(machine // cpus for machine in machines), cpus


def _configure_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # a block of long replies may take hours
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # the others write Ray's log files
            handler.setLevel(logging.CRITICAL)
