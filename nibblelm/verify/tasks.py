"""Running lm-eval's tasks on an artifact. This module needs the `tasks` extra."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from nibblelm.errors import NibbleError
from nibblelm.progress import Progress, silent
from nibblelm.runtime.model import Model
from nibblelm.verify.divergence import log_softmax

T = TypeVar("T")

# A whole window's logits can take gigabytes, so they are asked for this many rows at a time.
_BLOCK_ROWS = 256


@dataclass(frozen=True)
class TaskScore:
    task: str
    metric: str
    filter: str  # lm-eval's name for how the answer was taken from the reply
    value: float
    error: float | None  # the standard error, where the metric has one


def score_tasks(
    model: Model, tasks: Sequence[str], *, limit: int | None = None, progress: Progress = silent
) -> list[TaskScore]:
    """Run tasks, each a name that lm-eval knows or a YAML file, on `limit` documents each."""
    if not tasks:
        raise NibbleError("Name at least one task.")
    names = [task for task in tasks if not Path(task).is_file()]
    manager = TaskManager(include_defaults=bool(names))  # indexing them reads thousands of files
    if unknown := [name for name in names if name not in manager.task_index]:
        raise NibbleError(
            f"{', '.join(unknown)}: no such lm-eval task or file. `lm-eval ls tasks` lists them."
        )
    try:
        loaded = _load(manager, tasks)
        report = evaluate(Adapter(model, progress), loaded, limit=limit, log_samples=False)
    except NibbleError:
        raise
    except Exception as error:  # tasks download data and run code of their own
        raise NibbleError(f"lm-eval failed with {type(error).__name__}: {error}") from error
    return [score for task, row in report["results"].items() for score in _scores(task, row)]


def _load(manager: TaskManager, tasks: Sequence[str]) -> Any:
    """Seeded as by lm-eval's `simple_evaluate`, which would also import torch and call git."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    loaded = manager.load(list(tasks))
    for task in loaded["tasks"].values():
        task.set_fewshot_seed(DEFAULT_OTHER_SEED)
    return loaded


def _scores(task: str, row: dict[str, Any]) -> Iterator[TaskScore]:
    """lm-eval's keys are "acc,none", "acc_stderr,none", and notes without a comma."""
    for key, value in row.items():
        metric, _, filter = key.partition(",")
        if filter and not metric.endswith("_stderr"):
            error = row.get(f"{metric}_stderr,{filter}", "N/A")
            error = None if error == "N/A" else float(error)
            yield TaskScore(task, metric, filter, float(value), error)


class Adapter(TemplateLM):  # type: ignore[misc]
    """A model as lm-eval wants it. As in its own adapters, a long input loses its start."""

    def __init__(self, model: Model, progress: Progress = silent) -> None:
        super().__init__()
        self._model = model
        self._progress = progress

    @property
    def eot_token_id(self) -> int:
        """What stands before a text that has no context."""
        text = self._model.manifest.text
        return text.stop_ids[0] if text.bos_id is None else text.bos_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        ids = self._model.tokenize(string)
        has_bos = self._model.manifest.text.bos_id is not None
        return ids[1:] if has_bos and add_special_tokens is False else ids

    def _loglikelihood_tokens(
        self, requests: list[tuple[object, list[int], list[int]]], **_: object
    ) -> list[tuple[float, bool]]:
        return [self._score(*pair) for _, *pair in self._track(requests, "Scoring answers")]

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        totals = []
        for request in self._track(requests, "Scoring documents"):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            windows = get_rolling_token_windows(ids, self.eot_token_id, self._model.context, 1)
            totals.append(sum(self._score(*make_disjoint_window(pair))[0] for pair in windows))
        return totals

    def generate_until(self, requests: list[Instance]) -> list[str]:
        replies = []
        for seed, request in enumerate(self._track(requests, "Generating")):
            prompt, settings = request.args
            options = {"temperature": 0, "top_k": 0, "seed": seed} | normalize_gen_kwargs(settings)
            del options["do_sample"]  # the temperature now says the same
            stop = [text for text in options.pop("until") if text]
            # The prompt keeps half the context, however long a reply the task allows.
            limit = options.pop("max_gen_toks")
            room = max(self._model.context - limit, self._model.context // 2)
            ids = self.tok_encode(prompt)[-room:] or [self.eot_token_id]
            reply = self._model.generate(ids, max_new_tokens=limit, stop=stop, **options)
            replies.append(reply.text)
        return replies

    def _score(self, context: list[int], answer: list[int]) -> tuple[float, bool]:
        """The log-probability of `answer`, and whether greedy decoding would write it."""
        if len(answer) > self._model.context:
            raise NibbleError(f"An answer has {len(answer):,} tokens. Raise --context to hold it.")
        ids = [*(context or [self.eot_token_id]), *answer][-self._model.context - 1 :]
        total, is_greedy = 0.0, True
        for start in range(len(ids) - len(answer) - 1, len(ids) - 1, _BLOCK_ROWS):
            targets = ids[start + 1 : start + 1 + _BLOCK_ROWS]
            rows = log_softmax(self._model.logits(ids[: start + len(targets)], start=start))
            total += float(rows[np.arange(len(targets)), targets].sum(dtype=np.float64))
            is_greedy &= rows.argmax(-1).tolist() == targets
        return total, is_greedy

    def _track(self, requests: list[T], description: str) -> Iterator[T]:
        return (requests[index] for index in self._progress(len(requests), description))
