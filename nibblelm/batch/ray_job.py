"""A batch as a Ray Data job. Ray places the workers and feeds them."""

import logging
import math
import pickle
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import ray
import ray.data

from nibblelm.batch.lines import Line
from nibblelm.batch.placement import Machine, Placement, place_workers, worker_memory
from nibblelm.batch.retries import WorkerLostError, answer_with_retries
from nibblelm.batch.rows import Result, Settings, answer_lines
from nibblelm.errors import NibbleError
from nibblelm.files import work_folder
from nibblelm.runtime.model import Model, load

BATCHES_PER_BLOCK = 4  # a block ends with a thinning batch
BLOCKS_PER_WORKER = 32  # how far the input is read ahead

# One row of the dataset is a block of lines or results. It is pickled, since Arrow has no column
# for text that is not UTF-8, nor for ids of mixed types.
Block = dict[str, bytes]

_LOSSES = (
    ray.exceptions.RayActorError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,
)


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


class RayJob:
    """A model on the cluster that this process has joined. One that fits nowhere is refused."""

    def __init__(
        self, artifact: Path, load_options: dict[str, Any], notify: Callable[[str], None]
    ) -> None:
        self._artifact = artifact
        self._load_options = load_options
        self._notify = notify
        self._memory = worker_memory(artifact, load_options)
        self._place()

    def answer(
        self, lines: Iterable[Line], settings: Settings, batch_size: int
    ) -> Generator[Result, None, None]:
        """What `answer_lines` gives, from the cluster's workers."""
        _configure_ray_data()
        unread, worker_rows = iter(lines), BLOCKS_PER_WORKER * BATCHES_PER_BLOCK * batch_size
        try:
            content = ray.put(np.asarray(np.memmap(self._artifact, mode="r")))
            name, options = self._artifact.name, self._load_options
            run = partial(self._run, Assignment(content, name, options, settings, batch_size))
            while stretch := list(islice(unread, self._place().workers * worker_rows)):
                yield from answer_with_retries(run, stretch, self._notify)
        except ray.exceptions.RayError as error:
            raise NibbleError(
                f"The Ray job failed: {_cause(error)}\nEvery machine needs this version of "
                "nibblelm with its `ray` extra. Ray's logs (/tmp/ray/session_latest/logs) say more."
            ) from None

    def _run(self, assignment: Assignment, lines: Sequence[Line]) -> Iterator[Result]:
        workers, cpus, memory = self._place()
        size = min(BATCHES_PER_BLOCK * assignment.batch_size, math.ceil(len(lines) / workers))
        starts = range(0, len(lines), size)
        items = [{"lines": pickle.dumps(lines[start : start + size])} for start in starts]
        workers = min(workers, len(items))
        dataset = ray.data.from_items(items, override_num_blocks=len(items)).map(
            Worker,
            fn_constructor_args=[assignment],
            compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
            num_cpus=cpus,
            memory=memory,
            max_restarts=0,  # Ray's own restarts are silent, and have no limit
        )
        try:
            # Prefetching would hold each block back until the next is done.
            for batch in dataset.iter_batches(batch_size=None, prefetch_batches=0):
                for results in batch["results"]:
                    yield from pickle.loads(results)
        except _LOSSES as error:
            if getattr(error, "actor_init_failed", False):  # an exception, which would recur
                raise
            raise WorkerLostError(_loss(error)) from None

    def _place(self) -> Placement:
        """On the machines that are alive at this moment."""
        nodes = ray.nodes()  # type: ignore[no-untyped-call]
        resources = [node["Resources"] for node in nodes if node["Alive"]]
        machines = [Machine(int(has.get("CPU", 0)), int(has.get("memory", 0))) for has in resources]
        return place_workers(machines, self._load_options["threads"], self._memory)


def _cause(error: ray.exceptions.RayError) -> str:
    """What went wrong, without the worker's traceback."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error.cause)
    return str(error).strip().rpartition("\n")[2]


def _loss(error: ray.exceptions.RayError) -> str:
    """In short, since Ray's own account fills a screen."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return "Ray ended it, because its machine ran out of memory."
    if isinstance(error, ray.exceptions.NodeDiedError | ray.exceptions.ObjectLostError):
        return "its machine has left the cluster."
    return "it crashed, was killed or lost its machine. Ray's logs say more."


def _configure_ray_data() -> None:
    # `max_restarts` has no other way in. Ray plans to drop this one in 2.64.
    warnings.filterwarnings("ignore", "`ray_remote_args` is deprecated", module=__name__)
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.execution_no_progress_timeout_s = -1  # a block of long replies may take hours
    context.raise_original_map_exception = True
    context.enable_progress_bars = False
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # the others write Ray's log files
            handler.setLevel(logging.CRITICAL)
