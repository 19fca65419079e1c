"""A SentencePiece BPE model as a tokenizer.json, which can take added tokens and suits any app."""

from collections.abc import Mapping
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

Json = dict[str, Any]

SPACE = "\u2581"  # how SentencePiece writes a space

_Piece = ModelProto.SentencePiece


def as_tokenizer_json(data: bytes, control_ids: Mapping[str, int]) -> Json | None:
    """None for a unigram model, which no list of merges can imitate."""
    model = ModelProto.FromString(data)
    if model.trainer_spec.model_type != TrainerSpec.BPE:
        return None
    vocabulary = {piece.piece: index for index, piece in enumerate(model.pieces)}
    # An added token is found before spaces are marked, so one with a mark must come from merges.
    symbols = {
        piece.piece: index
        for index, piece in enumerate(model.pieces)
        if piece.type == _Piece.USER_DEFINED and len(piece.piece) > 1 and SPACE not in piece.piece
    }
    scores = {
        piece.piece: piece.score
        for piece in model.pieces
        if piece.type == _Piece.NORMAL
        or (piece.type == _Piece.USER_DEFINED and SPACE in piece.piece)
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": content, "special": content in control_ids, **flags}
            for content, index in sorted({**symbols, **control_ids}.items(), key=lambda it: it[1])
        ],
        "normalizer": {"type": "Sequence", "normalizers": _normalizers(model)},
        "model": {
            "type": "BPE",
            "unk_token": next(it.piece for it in model.pieces if it.type == _Piece.UNKNOWN),
            "fuse_unk": True,
            "byte_fallback": model.trainer_spec.byte_fallback,
            "vocab": vocabulary,
            "merges": merges_by_score(scores),
        },
    }


def replacement(old: str, new: str, kind: str = "String") -> Json:
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def _normalizers(model: ModelProto) -> list[Json]:
    spec = model.normalizer_spec
    steps: list[Json] = [{"type": "NFKC"}] if "nfkc" in spec.name else []
    if spec.name.startswith("nmt"):
        steps.append(replacement(r"[\t\n\r]", " ", "Regex"))
    if spec.remove_extra_whitespaces:
        steps += [replacement(" +", " ", "Regex"), replacement(r"\A | \z", "", "Regex")]
    if spec.add_dummy_prefix:
        steps.append({"type": "Prepend", "prepend": SPACE})
    return [*steps, replacement(" ", SPACE)]


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins the pair that makes the best piece, and the leftmost of equals.

    Runs of spaces all score alike. There the leftmost piece is the one that has grown longest.
    """
    pairs = [
        (piece[:cut], piece[cut:])
        for piece in scores
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(pairs, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
