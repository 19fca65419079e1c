"""A generated checkpoint of Llama 3.2 1B's real shape, exported and run as a user would."""

import json
import math
import os
import random
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import nibblelm
from tests.tiny import make_hf_model

DIM, HIDDEN, KV_DIM, LAYERS, VOCABULARY = 2048, 8192, 512, 16, 128256
CONFIG = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": DIM,
    "intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": True,
}
LAYER_SHAPES = {
    "input_layernorm": (DIM,),
    "self_attn.q_proj": (DIM, DIM),
    "self_attn.k_proj": (KV_DIM, DIM),
    "self_attn.v_proj": (KV_DIM, DIM),
    "self_attn.o_proj": (DIM, DIM),
    "post_attention_layernorm": (DIM,),
    "mlp.gate_proj": (HIDDEN, DIM),
    "mlp.up_proj": (HIDDEN, DIM),
    "mlp.down_proj": (DIM, HIDDEN),
}


def write_checkpoint(folder):
    """A shard at a time, beside the tiny model's tokenizer."""
    (make_hf_model(folder, vocab_size=VOCABULARY) / "model.safetensors").unlink()
    # Repeating noise is cheaper than drawing it. A prime length keeps the rows distinct.
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    shifts = random.Random(0)

    def tensor(shape):
        count, shifted = math.prod(shape), noise.roll(shifts.randrange(len(noise)))
        values = shifted.repeat(count // len(noise) + 1)[:count].view(shape)
        return 1 + values if len(shape) == 1 else values

    shards = [{"embed_tokens": (VOCABULARY, DIM), "norm": (DIM,)}]
    shards += [{f"layers.{i}.{n}": s for n, s in LAYER_SHAPES.items()} for i in range(LAYERS)]
    homes = {}
    for number, shapes in enumerate(shards):
        tensors = {f"model.{name}.weight": tensor(shape) for name, shape in shapes.items()}
        save_file(tensors, folder / f"{number}.safetensors")
        homes |= dict.fromkeys(tensors, f"{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.mark.slow
def test_llama_1b_exports_within_2_5_gib_and_runs(tmp_path):
    folder, path = write_checkpoint(tmp_path / "model"), tmp_path / "model.pte"
    arguments = ["export", folder, "--calibrate", "off", "--output-pte-path", path]
    with subprocess.Popen([sys.executable, "-m", "nibblelm", *arguments]) as process:
        _, status, usage = os.wait4(process.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"The export's resident memory peaked at {peak / 1e9:.2f} GB.")
    assert status == 0
    assert peak < 2.5 * 2**30

    done = nibblelm.load(path).generate("Once upon a time", max_new_tokens=8, ignore_eos=True)
    assert len(done.token_ids) == 8
