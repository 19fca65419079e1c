"""Recording what an artifact should compute, and having a new process hold it to that."""

import math
import signal
import subprocess
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nibblelm.artifact.acceptance import AcceptanceTest, Predictions, Probe, is_looping
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.probes import ANSWER, FURTHER_TEXTS, QUESTION, REPEATED, TEXTS, log_entries
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix, QuantizedMatrix
from nibblelm.quant.simulation import simulated_logits
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.turns import turns_of
from nibblelm.verify.verdicts import Report, Verdict, explain

TOP_TOKENS = 16
SCORED_TOKENS = 128  # of each probe
FURTHER_TOKENS = 40  # that are scored of each further probe
LONG_TOKENS, PAST_WINDOW = 1100, 128  # the long probe has at least the first, and this many more
MAX_LONG_TOKENS = 8448
PROMPT_TOKENS = 24  # so that the sample crosses from one cache page to the next
_BATCH_LOGITS = 1 << 27  # half a gigabyte


@dataclass(frozen=True)
class _Text:
    name: str
    text: str
    tokens: list[int]
    scored: Tensor  # the first of `tokens`, as far as they are run
    prompt_tokens: int
    start: int = 0  # of the positions that are stored


class Recording(NamedTuple):
    test: AcceptanceTest
    further_probes: list[Probe]
    float_losses: dict[str, float]
    weight_kl: float  # of the stored weights from the checkpoint's, with no activations rounded


class _Scored(NamedTuple):
    probe: Probe
    float_loss: float
    weight_kls: Tensor  # at each position


@torch.no_grad()
def record_acceptance(
    checkpoint: Checkpoint,
    weights: Weights[Matrix],
    backend: Backend,
    context: int,
    user_probes: list[str],
    progress: Progress,
) -> Recording:
    """What `weights`, which are `checkpoint` quantized, should compute within `context` tokens."""
    tokenizer = _ProbeTokenizer(checkpoint, context)
    texts, further = tokenizer.standard(user_probes), tokenizer.further()
    size = max(_BATCH_LOGITS // (SCORED_TOKENS * checkpoint.spec.vocab_size), 1)
    batches = [
        group[first : first + size]
        for group in (texts, further, tokenizer.repeat(), [tokenizer.long()])
        for first in range(0, len(group), size)
    ]
    recorded: list[_Scored] = []
    for index in progress(len(batches), "Recording the acceptance test"):
        # Measuring the long probe's own noise would take a further pass over all its tokens.
        is_long = index == len(batches) - 1
        noise = max(it.probe.rounding_noise for it in recorded[: len(TEXTS)]) if is_long else None
        recorded += _record(batches[index], checkpoint, weights, backend, noise)
    probes = [it.probe for it in recorded]
    losses = {it.probe.name: it.float_loss for it in recorded}
    weight_kl = float(torch.cat([it.weight_kls for it in recorded[:-1]]).mean().clamp(min=0))
    return Recording(AcceptanceTest(probes[: len(texts)]), probes[len(texts) :], losses, weight_kl)


def check_in_new_process(draft: Path, max_kl: float | None) -> list[Verdict]:
    """Returns the checkpoint's own flaws, and raises for the export's.

    A new process has none of the exporter's imports or state, as a user's will not.
    """
    command = [sys.executable, "-P", "-m", "nibblelm", "check", "--json", str(draft.absolute())]
    if max_kl is not None:
        command.append(f"--max-kl={max_kl}")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode < 0:
        cause = f"The check died: {signal.strsignal(-done.returncode)}."
    elif not done.stdout:
        cause = done.stderr.strip().removeprefix("nibblelm: ")
    else:
        failures = msgspec.json.decode(done.stdout.splitlines()[-1], type=Report).failures
        if not (ours := [verdict for verdict in failures if verdict.blame == "export"]):
            return failures
        cause = f"the file failed its check.\n{explain(ours)}"
    raise NibbleError(f"{cause}\nThe file was not written. --no-check writes it all the same.")


class _ProbeTokenizer:
    def __init__(self, checkpoint: Checkpoint, context: int) -> None:
        self._checkpoint, self._context = checkpoint, context
        config, vocab_size = checkpoint.text, checkpoint.spec.vocab_size
        self._tokenizer = open_tokenizer(config.tokenizer, checkpoint.tokenizer_file)
        self._encode = PromptEncoder(self._tokenizer, config, vocab_size, context).encode_text

    def standard(self, user_probes: list[str]) -> list[_Text]:
        texts = [self._start_of(name, text) for name, text in TEXTS.items()]
        # Stored as rendered, since a template may write today's date. One that refuses a lone
        # question gets no probe: the model may still continue text well.
        if turns := turns_of(self._checkpoint.text, self._tokenizer):
            prompt = turns.first_user.before + QUESTION + turns.first_user.after
            texts.append(self._start_of("chat", prompt + ANSWER, len(self._encode(prompt))))
        return texts + [self._start_of(f"user {n}", it) for n, it in enumerate(user_probes, 1)]

    def further(self) -> list[_Text]:
        return [self._start_of(name, it, most=FURTHER_TOKENS) for name, it in FURTHER_TEXTS.items()]

    def repeat(self) -> list[_Text]:
        """A sentence that nobody could predict, and then again, where only that part is scored."""
        once, twice = len(self._encode(REPEATED)), f"{REPEATED} {REPEATED}"
        fits = len(self._encode(twice)) <= self._context
        return [self._end_of("repeat", twice, most=once * 3 // 4)] if fits else []

    def long(self) -> _Text:
        """Its end repeats its start, so it is predicted from as far back as the model sees."""
        windows = (it.window or 0 for it in self._checkpoint.spec.mixers(Attention).values())
        window = max((it for it in windows if it + PAST_WINDOW <= MAX_LONG_TOKENS), default=0)
        length = max(LONG_TOKENS, window + PAST_WINDOW)
        text, entries = f"{TEXTS['prose']}\n\n", log_entries()
        while len(self._encode(text)) < length:
            text += "".join(islice(entries, 4))
        return self._end_of("long", f"{text}\n{TEXTS['prose'].partition('. ')[0]}.")

    def _start_of(
        self, name: str, text: str, prompt_tokens: int = PROMPT_TOKENS, most: int = SCORED_TOKENS
    ) -> _Text:
        tokens = self._tokens(name, text)
        scored = torch.tensor(tokens[: min(most, self._checkpoint.spec.context)])
        return _Text(name, text, tokens, scored, max(min(prompt_tokens, len(scored) - 1), 1))

    def _end_of(self, name: str, text: str, most: int = FURTHER_TOKENS) -> _Text:
        tokens = self._tokens(name, text)
        scored = torch.tensor(tokens[: self._context])
        start = max(len(scored) - most, 0)
        return _Text(name, text, tokens, scored, max(start, 1), start)

    def _tokens(self, name: str, text: str) -> list[int]:
        tokens = self._encode(text)
        if not tokens or max(tokens) >= self._checkpoint.spec.vocab_size:
            raise NibbleError(
                f"The tokenizer does not turn the probe {name!r} into tokens of "
                f"{self._checkpoint.name}. Is it this model's tokenizer?"
            )
        return tokens


def _record(
    texts: list[_Text],
    checkpoint: Checkpoint,
    weights: Weights[Matrix],
    backend: Backend,
    noise: float | None,
) -> list[_Scored]:
    tokens = pad_sequence([text.scored for text in texts], batch_first=True)
    skipped = min(text.start for text in texts)

    def round_first_copy(x: Tensor, matrix: QuantizedMatrix) -> Tensor:
        first, second = x.chunk(2)
        return torch.cat([backend.round_inputs(first, matrix), second])

    if noise is None:  # one pass simulates the batch both with and without rounded activations
        both = simulated_logits(weights, tokens.repeat(2, 1), round_first_copy, skipped)
        rounded, unrounded = both.chunk(2)
    else:
        rounded = unrounded = simulated_logits(weights, tokens, backend.round_inputs, skipped)
    floats = decoder_logits(checkpoint, tokens, skipped)

    probes = []
    for text, *logits in zip(texts, floats, rounded, unrounded, strict=True):
        # An overflow is for the check to report, and JSON has no NaN.
        stored = slice(text.start - skipped, len(text.scored) - skipped)
        exact, simulated, smooth = (it[stored].nan_to_num(0, 0, 0).log_softmax(-1) for it in logits)
        simulation = Predictions.of(simulated.numpy(), TOP_TOKENS)
        probe = Probe(
            name=text.name,
            text=text.text,
            tokens=text.tokens,
            float_model=Predictions.of(exact.numpy(), TOP_TOKENS),
            simulation=simulation,
            rounding_noise=simulation.kl_to(smooth.numpy()) if noise is None else noise,
            prompt_tokens=text.prompt_tokens,
            float_continues=_continues(exact, text, checkpoint.text.stop_ids),
            start=text.start,
        )
        weight_kls = (exact - smooth).mul_(exact.exp()).sum(-1)
        probes.append(_Scored(probe, round(probe.loss(exact.numpy()), 4), weight_kls))
    return probes


def _continues(log_probs: Tensor, text: _Text, stop_ids: tuple[int, ...]) -> bool:
    """Whether the float model would follow the prompt with text that neither ends nor loops.

    Sampling would take a pass over the checkpoint for each token. Teacher forcing answers in one:
    the model is unlikely to stop there, and it predicts the probe's own continuation, which does
    not loop, with under half the loss of a guess.
    """
    rest = text.scored[text.prompt_tokens :]
    if text.start or len(rest) < PROMPT_TOKENS or is_looping(rest.tolist()):
        return False
    rows = log_probs[text.prompt_tokens - 1 : -1]
    stopping = rows[0, list(stop_ids)].exp().sum()
    loss = -rows.gather(1, rest[:, None]).mean()
    return bool(stopping < 0.02 and loss < math.log(rows.shape[1]) / 2)
