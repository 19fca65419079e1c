"""A prompt, a batch file and a chat of any size, with what each costs and what it has to cost.

A job has to run each token once, and to hold the cache of the sequences that run together.
"""

import json
import random
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import process_time
from typing import NamedTuple

from nibblelm.batch.json_output import JsonOutput
from nibblelm.batch.results import describe_origin, open_results
from nibblelm.batch.rows import Settings, answer_lines
from nibblelm.batch.source import open_source
from nibblelm.chat.conversation import Conversation
from nibblelm.runtime.batching import BATCH_SIZE
from nibblelm.runtime.model import Model, responder_of
from nibblelm.runtime.profile import measuring
from nibblelm.verify.speed import peak_memory

WORDS = "the old keeper of a small light saw two ships come home in rain and wind before night"
REPLY = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
_PAGE_TOKENS = 32


class Cost(NamedTuple):
    seconds: float  # of CPU time
    forward_share: float
    tokens_run: int
    tokens_needed: int
    peak_bytes: int
    added_bytes: int  # since the weights were paged in
    cache_bytes: int  # that the job needs


Job = Callable[[Model, int], list[int]]  # gives the final length of each sequence, in tokens


def prompt(model: Model, words: int) -> list[int]:
    done = model.generate(_text(words, seed=0), **REPLY)
    return [done.prompt_tokens + len(done.token_ids)]


def batch(model: Model, rows: int) -> list[int]:
    settings, lengths = Settings("jsonl", REPLY), []
    with TemporaryDirectory() as folder:
        path, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"prompt": _text(12, row)}) + "\n" for row in range(rows))
        with (
            open_source(path) as source,
            open_results(
                output, JsonOutput(), describe_origin(model, source, settings), False
            ) as results,
        ):
            for result in answer_lines(model, source.lines(), settings):
                results.write(result)
                lengths.append(result["prompt_tokens"] + REPLY["max_new_tokens"])
    return lengths


def chat(model: Model, turns: int) -> list[int]:
    conversation = Conversation(model, **REPLY)
    for turn in range(turns):
        done = conversation.answer(_text(12, turn))
    return [done.prompt_tokens + len(done.token_ids)]


def measure(model: Model, job: Job, size: int) -> Cost:
    before, began = peak_memory(), process_time()
    with measuring(responder_of(model).engine) as profile:
        lengths = job(model, size)
    pages = sum(-(-length // _PAGE_TOKENS) for length in sorted(lengths)[-BATCH_SIZE:])
    token_bytes = sum(2 * 2 * layer.kv_heads * layer.head_dim for layer in model.manifest.cache)
    return Cost(
        seconds=process_time() - began,
        forward_share=profile.forward / profile.total,
        tokens_run=profile.tokens,
        tokens_needed=sum(length - 1 for length in lengths),  # the last is sampled, not run
        peak_bytes=peak_memory(),
        added_bytes=peak_memory() - before,
        cache_bytes=pages * _PAGE_TOKENS * token_bytes,  # keys and values, in fp16
    )


def _text(words: int, seed: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS.split(), k=words))
