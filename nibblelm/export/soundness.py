"""Recording what only the float model can tell: whether the checkpoint itself is sound."""

from pathlib import Path

import msgspec
import torch
from torch import Tensor

from nibblelm.artifact.acceptance import Conversing, Probe, Soundness, TemplateEvidence
from nibblelm.artifact.reader import Artifact
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.errors import NibbleError
from nibblelm.export.probes import ANSWER, QUESTION
from nibblelm.models.decoder import decoder_logits
from nibblelm.runtime.machine import memory_limit
from nibblelm.runtime.model import load
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.reasoning import reasoning_tags
from nibblelm.text.tokenizer import Tokenizer, open_tokenizer
from nibblelm.text.turns import TURN_OPENERS, Turns, find_markers, marker_id, turns_of
from nibblelm.verify import conversation
from nibblelm.verify.eager import eager_model
from nibblelm.verify.soundness import prediction_flaw

# Tokens that training never saw end up with one embedding. These are distances from the nearest
# other row, as shares of the usual row's length. Between the two, nothing is concluded.
UNTRAINED_DISTANCE, TRAINED_DISTANCE = 0.01, 0.1
_TABLE_ROWS = 8192  # made float at once


@torch.no_grad()
def record_soundness(
    checkpoint: Checkpoint, draft: Path, probes: list[Probe], float_losses: dict[str, float]
) -> bytes:
    tokenizer = open_tokenizer(checkpoint.text.tokenizer, checkpoint.tokenizer_file)
    turns = turns_of(checkpoint.text, tokenizer)
    evidence = _template_evidence(checkpoint, tokenizer, turns) if turns else None
    conversing: Conversing = "flawed"
    if turns and not prediction_flaw(float_losses, checkpoint.spec.vocab_size):
        conversing = _converse(checkpoint, draft, turns)
    return msgspec.json.encode(Soundness(probes, float_losses, evidence, conversing))


def _converse(checkpoint: Checkpoint, draft: Path, turns: Turns) -> Conversing:
    """The float model is slow and large, so it is asked only to explain a flaw of the file's."""
    try:
        context = min(conversation.CONTEXT, Artifact.open(draft).manifest.max_context)
        if conversation.find_flaw(load(draft, context=context), turns) is None:
            return "sound"
    except NibbleError:  # the check will say what is wrong with the file
        return "unknown"
    weights = checkpoint.spec.parameters
    if 4 * weights > memory_limit() / 2:
        return "unknown"
    model = eager_model(checkpoint, threads=torch.get_num_threads(), context=context)
    return "flawed" if conversation.find_flaw(model, turns) else "sound"


def _template_evidence(
    checkpoint: Checkpoint, tokenizer: Tokenizer, turns: Turns
) -> TemplateEvidence:
    def tokens_among(markers: list[str]) -> dict[str, int]:
        ids = {marker: marker_id(marker, tokenizer) for marker in markers}
        return {marker: token for marker, token in ids.items() if token is not None}

    used, separator = tokens_among(turns.markers(tokenizer)), turns.first_user.after
    has_own_tokens = any(
        token not in checkpoint.text.stop_ids and marker != turns.end_of_turn(tokenizer)
        for marker, token in tokens_among(find_markers(separator, tokenizer)).items()
    )
    unused = {} if has_own_tokens else tokens_among([it for it in TURN_OPENERS if it not in used])
    distances = _nearest_rows(checkpoint.embedding(), used | unused)
    separator_loss, end_loss = _marker_losses(checkpoint, tokenizer, turns)
    return TemplateEvidence(
        untrained_markers=[it for it in used if distances[it] < UNTRAINED_DISTANCE],
        unused_markers=[it for it in unused if distances[it] > TRAINED_DISTANCE],
        separator_loss=separator_loss,
        end_loss=end_loss,
    )


def _nearest_rows(table: Tensor, tokens: dict[str, int]) -> dict[str, float]:
    if not tokens:
        return {}
    ids = torch.tensor(list(tokens.values()))
    rows, chunks = table[ids].float(), table.split(_TABLE_ROWS)
    distances = torch.cat([torch.cdist(rows, chunk.float()) for chunk in chunks], dim=1)
    distances[torch.arange(len(ids)), ids] = torch.inf
    usual = torch.cat([chunk.float().norm(dim=1) for chunk in chunks]).median()
    return dict(zip(tokens, (distances.amin(1) / usual).tolist(), strict=True))


def _marker_losses(
    checkpoint: Checkpoint, tokenizer: Tokenizer, turns: Turns
) -> tuple[float, float]:
    """Of what follows a question, and of the marker that follows its answer."""
    spec = checkpoint.spec
    encoder = PromptEncoder(tokenizer, checkpoint.text, spec.vocab_size, spec.context)
    encode = encoder.encode_rendered
    asked = turns.first_user.before + QUESTION
    prompt = asked + turns.first_user.after
    closing, end = turns.next_user.before if turns.next_user else "", turns.end_of_turn(tokenizer)
    tags = reasoning_tags(checkpoint.text)
    # No turn ends inside a thought, so one that the template opens is closed first.
    is_thinking = prompt.rstrip().endswith(tags.opening.rstrip())
    reply = f"\n{tags.closing}\n\n{ANSWER}" if is_thinking else ANSWER
    ids = encode(prompt + reply + ("".join(closing.partition(end)[:2]) if end else ""))
    start = len(encode(asked))
    logits = decoder_logits(checkpoint, torch.tensor([ids[:-1]]), start - 1)[0].nan_to_num(0, 0, 0)
    losses = -logits.log_softmax(-1).gather(1, torch.tensor(ids[start:])[:, None]).flatten()
    separator = losses[: len(encode(prompt.rstrip())) - start]
    return round(float(separator.sum()), 3), round(float(losses[-1]), 3)
