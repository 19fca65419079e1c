"""A prompt as a text completion repeats it."""

from dataclasses import dataclass

from nibblelm.text.tokenizer import Detokenizer, Tokenizer


@dataclass(frozen=True)
class Echo:
    text: str
    token_ids: list[int]
    offsets: list[int]  # where each token starts in `text`


def echo_of(prompt: object, ids: list[int], tokenizer: Tokenizer) -> Echo:
    """A string comes back as it was sent, and ids as a reply of those tokens would read."""
    detokenizer = Detokenizer(tokenizer, starts_text=True)
    pieces = list(map(detokenizer.push, ids))
    text = prompt if isinstance(prompt, str) else "".join(pieces) + detokenizer.flush()
    controls = {token: name for name, token in tokenizer.control_ids.items()}
    offsets, at = [], 0
    for token, piece in zip(ids, pieces, strict=True):
        offsets.append(min(at, len(text)))
        # A string spells out control tokens, but not a BOS or a space that the tokenizer added.
        forms = (controls.get(token, piece), piece, piece.removeprefix(" "))
        at += len(next((form for form in forms if text.startswith(form, at)), piece))
    return Echo(text, ids, offsets)
