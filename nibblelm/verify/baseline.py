"""A record of one release, to which CI holds the next. docs/format.md specifies the file."""

import difflib
import hashlib
import json
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from nibblelm.artifact.acceptance import Probe, Soundness
from nibblelm.artifact.manifest import OPTIONAL_TEXT_KEYS
from nibblelm.artifact.reader import Artifact
from nibblelm.errors import NibbleError
from nibblelm.files import read_json, replacing
from nibblelm.runtime.model import Model
from nibblelm.verify.conversation import CONVERSATIONS
from nibblelm.verify.verdicts import Verdict

ANSWER_TOKENS = 24
# How far the KL may rise. Calibration samples other text on another CPU, so its files vary more.
TOLERANCE, CALIBRATED_TOLERANCE, KL_SLACK = 0.15, 0.4, 0.001
LOSS_NOISE = 0.002  # nats, between the float model on two machines
FIXED_PROBES = ("prose", "technical", "code")  # the chat probe, for one, may hold today's date


class Answer(msgspec.Struct, frozen=True):
    prompt: str
    text: str
    # Ids, as numbers with spaces between. A template may write the date, so the prompt's are kept.
    prompt_ids: Annotated[str, msgspec.Meta(pattern=r"\A\d{1,9}( \d{1,9})*\Z")]
    reply_ids: Annotated[str, msgspec.Meta(pattern=r"\A\d{1,9}( \d{1,9})*\Z")]


class Baseline(msgspec.Struct, frozen=True):
    format: Literal["nibblelm-baseline"]
    version: Literal[1]
    settings: dict[str, Any]  # all that must stay exactly as it is
    float_losses: dict[str, float]  # these tell one checkpoint from another of the same name
    kl: Annotated[float, msgspec.Meta(ge=0)]
    kl_tolerance: Annotated[float, msgspec.Meta(ge=0)]
    answers: list[Answer]


def read_baseline(path: Path, update: bool) -> Baseline | None:
    if update and not (path.exists() and path.stat().st_size):
        return None
    if not path.exists():
        raise NibbleError(f"There is no baseline {path}. Record one with --update, and commit it.")
    try:
        return read_json(path, Baseline)
    except NibbleError as error:
        raise NibbleError(f"{path} is not a baseline, and stays as it is. {error}") from None


def measure(
    artifact: Artifact, model: Model, probes: list[Probe], stored: Soundness | None, kl: float
) -> Baseline:
    manifest, text = artifact.manifest, artifact.manifest.text
    settings = {
        **{key: getattr(manifest, key) for key in ("model", "adapter", "backend", "recipe")},
        "parameters": manifest.parameters,
        "calibration": manifest.calibration and manifest.calibration.text,
        "kv_cache": model.kv_cache,
        "tokenizer_sha256": hashlib.sha256(artifact.read("tokenizer")).hexdigest(),
        "bos_id": text.bos_id,
        "stop_ids": sorted(text.stop_ids),
        "special_tokens": text.special_tokens,
        "sampling": text.sampling,
        "chat_template": text.chat_template and text.chat_template.split("\n"),
        **{key: getattr(text, key) for key in OPTIONAL_TEXT_KEYS},
    }
    prompts = {probe.name: probe.tokens[: probe.prompt_tokens] for probe in probes[:3]}
    with suppress(NibbleError):  # a model without a template continues the probes instead
        prompts = {
            question: model.prompt_ids([{"role": "user", "content": question}])
            for question, *_ in CONVERSATIONS
        }
    losses = stored.float_losses if stored else {}
    return Baseline(
        "nibblelm-baseline",
        1,
        msgspec.json.decode(msgspec.json.encode(settings)),
        {name: loss for name, loss in losses.items() if name in FIXED_PROBES},
        float(f"{kl:.3g}"),
        CALIBRATED_TOLERANCE if manifest.calibration else TOLERANCE,
        [_answer(model, prompt, ids) for prompt, ids in prompts.items()],
    )


def write_baseline(path: Path, now: Baseline, earlier: Baseline | None) -> Verdict:
    if earlier is not None:  # the user may have chosen it
        now = msgspec.structs.replace(now, kl_tolerance=earlier.kl_tolerance)
    with replacing(path) as draft:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(now)) + b"\n")
    return Verdict("baseline", True, f"recorded in {path}")


def judge_baseline(path: Path, recorded: Baseline, now: Baseline, model: Model) -> Verdict:
    limit = recorded.kl * (1 + recorded.kl_tolerance) + KL_SLACK
    changes = list(_changed_settings(recorded.settings, now.settings))
    for name, loss in recorded.float_losses.items():
        if abs((new := now.float_losses.get(name, loss)) - loss) > LOSS_NOISE:
            changes += [f"the checkpoint's weights (its loss on {name}):", f"- {loss}", f"+ {new}"]
            break
    if not now.kl <= limit:
        changes += [f"the KL (limit {limit:.3g}):", f"- {recorded.kl}", f"+ {now.kl}"]
    if recorded.settings.get("tokenizer_sha256") == now.settings["tokenizer_sha256"]:
        changes += _changed_answers(recorded, model)
    if not changes:
        return Verdict("baseline", True, f"as in {path}; KL {now.kl}, limit {limit:.3g}")
    diff = "".join(f"\n{'      ' if line[:1] in '+-' else '    '}{line}" for line in changes)
    remedy = "If the change is meant, record it with --update."
    return Verdict("baseline", False, f"it differs from {path}:{diff}", remedy)


def _answer(model: Model, prompt: str, ids: list[int]) -> Answer:
    ids = ids[: model.context - 1]
    done = model.generate(ids, temperature=0, max_new_tokens=ANSWER_TOKENS)
    reply = done.token_ids
    if done.finish_reason == "stop":  # where it ends is part of the answer
        reply = [*reply, int(model.logits(ids + reply, start=len(ids + reply) - 1).argmax())]
    text = (done.reasoning or "") + done.text
    return Answer(prompt, text, " ".join(map(str, ids)), " ".join(map(str, reply)))


def _changed_settings(recorded: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    def lines(name: str, value: Any) -> list[str]:
        parts = value if name == "chat_template" and isinstance(value, list) else [value]
        return [json.dumps(part, ensure_ascii=False) for part in parts]

    for name, value in recorded.items():
        if name in now and now[name] != value:
            yield f"{name}:"
            diff = difflib.ndiff(lines(name, value), lines(name, now[name]))
            yield from (line for line in diff if line[0] in "+-")


def _changed_answers(recorded: Baseline, model: Model) -> Iterator[str]:
    """Another CPU may break a near tie the other way, and then write other text.

    So the recorded reply is fed to the model, and has changed only if one of its tokens is now
    less likely than the best by more than rounding can explain.
    """
    margin = 1 + 8 * math.sqrt(recorded.kl)  # a logit's error goes with the root of the KL
    for answer in recorded.answers:
        prompt, reply = (list(map(int, it.split())) for it in (answer.prompt_ids, answer.reply_ids))
        try:
            logits = model.logits(prompt + reply[:-1], start=len(prompt) - 1)
            if (logits.max(1) - logits[np.arange(len(reply)), reply]).max() <= margin:
                continue
            text = _answer(model, answer.prompt, prompt).text
        except (NibbleError, IndexError):
            text = "(this file's context or vocabulary does not hold it)"
        yield from (f"the answer to {answer.prompt!r}:", f"- {answer.text!r}", f"+ {text!r}")
