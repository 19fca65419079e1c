"""A tiny transformers model rewritten as Meta and torchchat ship theirs, and a tiktoken file."""

import json
import random
from base64 import b64encode
from collections import Counter
from itertools import pairwise

import torch
from safetensors.torch import load_file

from tests.tiny import WORDS

NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}
HEAD_DIM = 16
RANKS = 384
VOCAB_SIZE = RANKS + 256


def meta_state(model_folder):
    state = {}
    for name, tensor in load_file(model_folder / "model.safetensors").items():
        for theirs, metas in NAMES.items():
            name = name.replace(theirs, metas)
        if ".wq." in name or ".wk." in name:
            half = HEAD_DIM // 2
            heads = range(0, len(tensor), HEAD_DIM)
            tensor = tensor[[at + i + j for at in heads for i in range(half) for j in (0, half)]]
        state[name] = tensor
    return state


def write_shards(folder, state, count, embedding_axis=0, **params):
    folder.mkdir(exist_ok=True)
    axes = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}
    for number in range(count):
        shard = {"rope.freqs": torch.ones(HEAD_DIM // 2)}
        for name, tensor in state.items():
            axis = axes.get(name.split(".")[-2], 0)
            shard[name] = tensor if "norm" in name else tensor.chunk(count, axis)[number].clone()
        torch.save(shard, folder / f"consolidated.{number:02}.pth")
    (folder / "params.json").write_text(json.dumps({"n_heads": 4} | params))
    write_ranks(folder / "tokenizer.model")
    return folder


def fuse_qkv(state):
    for name in [name for name in state if ".wq." in name]:
        parts = [state.pop(name.replace("wq", part)) for part in ("wq", "wk", "wv")]
        state[name.replace("wq", "wqkv")] = torch.cat(parts)
    return state


def write_ranks(path):
    """Ranks learnt from a little text, and at the end a word that no merges lead to."""
    text = f"{WORDS}\n\n aaaaaaa abababab     1234 日本語 it's".encode()
    tokens = [bytes([byte]) for byte in random.Random(0).sample(range(256), 256)]
    parts = [bytes([byte]) for byte in text]
    while len(tokens) < RANKS - 1:
        pairs = Counter(a + b for a, b in pairwise(parts) if len(a + b) < 7)
        tokens.append(next(token for token, _ in pairs.most_common() if token not in tokens))
        for at in reversed(range(len(parts) - 1)):
            if b"".join(parts[at : at + 2]) == tokens[-1]:
                parts[at : at + 2] = [tokens[-1]]
    ranks = {token: rank for rank, token in enumerate([*tokens, b"xyzzy"])}
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(token), ranks[token]) for token in ranks))
    return ranks
