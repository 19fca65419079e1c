"""Recording what an artifact should compute, and having a new process hold it to that."""

import math
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nibblelm.artifact.acceptance import AcceptanceTest, Predictions, Probe, is_looping
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.backend import Backend
from nibblelm.export.probes import ANSWER, QUESTION, TEXTS
from nibblelm.models.decoder import decoder_logits
from nibblelm.models.weights import Weights
from nibblelm.progress import Progress
from nibblelm.quant.matrix import Matrix
from nibblelm.quant.simulation import simulated_logits
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.template import ChatTemplate
from nibblelm.text.tokenizer import open_tokenizer

TOP_TOKENS = 16
SCORED_TOKENS = 128  # of each probe
PROMPT_TOKENS = 24  # so that the sample crosses from one cache page to the next
_BATCH_LOGITS = 1 << 27  # half a gigabyte


@dataclass(frozen=True)
class _Text:
    name: str
    text: str
    tokens: list[int]
    scored: Tensor  # the first of `tokens`
    prompt_tokens: int


@torch.no_grad()
def record_acceptance(
    checkpoint: Checkpoint,
    weights: Weights[Matrix],
    backend: Backend,
    user_probes: list[str],
    progress: Progress,
) -> bytes:
    """The acceptance test of `weights`, which are `checkpoint` quantized, as it is stored."""
    texts = _tokenize(checkpoint, user_probes)
    size = max(_BATCH_LOGITS // (SCORED_TOKENS * checkpoint.spec.vocab_size), 1)
    probes = []
    for index in progress(math.ceil(len(texts) / size), "Recording the acceptance test"):
        probes += _record(texts[index * size : (index + 1) * size], checkpoint, weights, backend)
    return msgspec.json.encode(AcceptanceTest(probes))


def check_in_new_process(draft: Path, max_kl: float | None) -> None:
    """A new process has none of the exporter's imports or state, as a user's will not."""
    command = [sys.executable, "-P", "-m", "nibblelm", "check", str(draft.absolute())]
    if max_kl is not None:
        command.append(f"--max-kl={max_kl}")
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode == 0:
        return
    if done.returncode < 0:
        cause = f"The check died: {signal.strsignal(-done.returncode)}."
    else:
        cause = done.stderr.strip().removeprefix("nibblelm: ")
    raise NibbleError(f"{cause}\nThe file was not written. --no-check writes it all the same.")


def _tokenize(checkpoint: Checkpoint, user_probes: list[str]) -> list[_Text]:
    config, spec = checkpoint.text, checkpoint.spec
    tokenizer = open_tokenizer(config.tokenizer, checkpoint.tokenizer_file)
    encode = PromptEncoder(tokenizer, config, spec.vocab_size, spec.context).encode_text

    def tokenized(name: str, text: str, prompt_tokens: int = PROMPT_TOKENS) -> _Text:
        tokens = encode(text)
        if not tokens or max(tokens) >= spec.vocab_size:
            raise NibbleError(
                f"The tokenizer does not turn the probe {name!r} into tokens of {checkpoint.name}. "
                "Is it this model's tokenizer?"
            )
        scored = torch.tensor(tokens[: min(SCORED_TOKENS, spec.context)])
        return _Text(name, text, tokens, scored, max(min(prompt_tokens, len(scored) - 1), 1))

    texts = [tokenized(name, text) for name, text in TEXTS.items()]
    if config.chat_template is not None:
        # Stored as rendered, since a template may write today's date. One that refuses a lone
        # question gets no probe: the model may still continue text well.
        with suppress(NibbleError):
            template = ChatTemplate(config.chat_template, config.special_tokens, tokenizer)
            prompt = template.render([{"role": "user", "content": QUESTION}])
            texts.append(tokenized("chat", prompt + ANSWER, len(encode(prompt))))
    return texts + [tokenized(f"user {n}", text) for n, text in enumerate(user_probes, start=1)]


def _record(
    texts: list[_Text], checkpoint: Checkpoint, weights: Weights[Matrix], backend: Backend
) -> list[Probe]:
    tokens = pad_sequence([text.scored for text in texts], batch_first=True)

    def round_first_copy(x: Tensor) -> Tensor:
        first, second = x.chunk(2)
        return torch.cat([backend.round_activations(first), second])

    # One pass over the weights simulates the batch both with and without rounded activations.
    rounded, unrounded = simulated_logits(weights, tokens.repeat(2, 1), round_first_copy).chunk(2)
    floats = decoder_logits(checkpoint, tokens)

    probes = []
    for text, *logits in zip(texts, floats, rounded, unrounded, strict=True):
        # An overflow is for the check to report, and JSON has no NaN.
        exact, simulated, smooth = (
            rows[: len(text.scored)].nan_to_num(0, 0, 0).log_softmax(-1) for rows in logits
        )
        simulation = Predictions.of(simulated.numpy(), TOP_TOKENS)
        probes.append(
            Probe(
                name=text.name,
                text=text.text,
                tokens=text.tokens,
                float_model=Predictions.of(exact.numpy(), TOP_TOKENS),
                simulation=simulation,
                rounding_noise=simulation.kl_to(smooth.numpy()),
                prompt_tokens=text.prompt_tokens,
                float_continues=_continues(exact, text, checkpoint.text.stop_ids),
            )
        )
    return probes


def _continues(log_probs: Tensor, text: _Text, stop_ids: tuple[int, ...]) -> bool:
    """Whether the float model would follow the prompt with text that neither ends nor loops.

    Sampling would take a pass over the checkpoint for each token. Teacher forcing answers in one:
    the model is unlikely to stop there, and it predicts the probe's own continuation, which does
    not loop, with under half the loss of a guess.
    """
    rest = text.scored[text.prompt_tokens :]
    if len(rest) < PROMPT_TOKENS or is_looping(rest.tolist()):
        return False
    rows = log_probs[text.prompt_tokens - 1 : -1]
    stopping = rows[0, list(stop_ids)].exp().sum()
    loss = -rows.gather(1, rest[:, None]).mean()
    return bool(stopping < 0.02 and loss < math.log(rows.shape[1]) / 2)
