"""Bounds on the memory that a request may take. docs/server.md lists them."""

from nibblelm.server.errors import ApiError

MAX_JSON_VALUES = 300_000  # keys count too; two bytes of JSON can become 60 in Python
MAX_CHOICES = 128
MAX_STOPS = 16
# Over all of a request's choices:
MAX_NEW_TOKENS = 2**20
MAX_LOGPROB_ENTRIES = 250_000
MAX_BIASES = 100_000
MAX_SCORED_LABELS = 256  # each is several sequences

SMALL_BODY_BYTES = 64_000  # up to here, a body is cheap to hold and to parse
MAX_LARGE_BODIES = 16  # at --max-body-size, or more smaller ones, being received or planned
MAX_REPEATED_BYTES = 64_000  # of a field that the Responses API gives back


def check_json_values(text: bytes, param: str | None = None) -> None:
    """Count the punctuation outside strings, which is much cheaper than parsing."""
    if len(text) <= MAX_JSON_VALUES:
        return
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = b"".join(unescaped.split(b'"', 2 * MAX_JSON_VALUES)[::2])
    if sum(map(structure.count, b",:[{")) > MAX_JSON_VALUES:
        message = f"The request's JSON is over the limit of {MAX_JSON_VALUES:,} keys and values."
        raise ApiError(message, param, code="request_too_large")


def check_replies(
    choices: int, tokens: int, alternatives: int | None, biases: int, labels: int
) -> None:
    """`tokens` is the most that a choice may have, with any echo of its prompt.

    `alternatives` is None without logprobs.
    """
    if choices > MAX_CHOICES:
        raise ApiError(f"The number of prompts times n must be at most {MAX_CHOICES}.", "prompt")
    replies = f"{choices:,} choices of up to {tokens:,} tokens"
    if alternatives is not None:
        entries = choices * tokens * (1 + alternatives)
        what = f"logprobs, {1 + alternatives} for each token in {replies}"
        remedy = "Give a lower max_tokens, or ask for fewer choices or alternatives."
        _check(entries, MAX_LOGPROB_ENTRIES, what, remedy, "logprobs")
    remedy = "Give a lower max_tokens, or ask for fewer choices."
    _check(choices * tokens, MAX_NEW_TOKENS, f"tokens, in {replies}", remedy, "max_tokens")
    what = f"entries of logit_bias, {biases:,} for each of {choices:,} choices"
    _check(choices * biases, MAX_BIASES, what, "Ask for fewer of either.", "logit_bias")
    what = f"labels to be scored, {labels:,} in `choices` for each of {choices:,} replies"
    _check(choices * labels, MAX_SCORED_LABELS, what, "Ask for fewer of either.", "choices")


def _check(count: int, limit: int, what: str, remedy: str, param: str) -> None:
    if count > limit:
        message = f"The request asks for {count:,} {what}. The limit is {limit:,}. {remedy}"
        raise ApiError(message, param, code="request_too_large")
