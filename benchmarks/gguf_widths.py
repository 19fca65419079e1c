"""Measure what it costs to round a GGUF file's dequantized tensors again, at each width.

    python -m benchmarks.gguf_widths TEXT float.gguf Q4_K.gguf Q5_K.gguf

Each figure is a KL from the float model, on the second halves of chunks of the text. Activations
are not rounded, and the tensors that export keeps exactly are left as they are.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models.decoder import decoder_logits
from nibblelm.quant.codecs import INTEGER_CODECS
from nibblelm.quant.matrix import BLOCK
from nibblelm.quant.packing import PANEL_SCALES
from nibblelm.quant.rounding import round_matrix
from nibblelm.text.tokenizer import open_tokenizer

CHUNKS, CHUNK_TOKENS = 4, 512


def dequantized(checkpoint: Checkpoint) -> list[str]:
    stored = checkpoint.tensors
    return [it for it in stored.shapes if stored.is_quantized(it) and it not in stored.quantized]


def rounded_again(checkpoint: Checkpoint, bits: int) -> Checkpoint:
    names = dequantized(checkpoint)

    def read(name: str) -> Tensor:
        weight = checkpoint.tensors.read(name)
        if name not in names:
            return weight
        return round_matrix(weight, INTEGER_CODECS[bits], BLOCK, PANEL_SCALES).dequantize()

    return replace(checkpoint, tensors=replace(checkpoint.tensors, read=read))


@torch.no_grad()
def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("reference", help="the float model")
    parser.add_argument("files", nargs="+")
    args = parser.parse_args()
    reference = open_checkpoint(ModelSource(args.reference))
    tokenizer = open_tokenizer(reference.text.tokenizer, reference.tokenizer_file)
    ids = tokenizer.encode(args.text.read_text("utf-8"))[: CHUNKS * CHUNK_TOKENS]
    chunks = torch.tensor(ids).view(CHUNKS, -1)

    def predict(checkpoint: Checkpoint) -> Tensor:
        return decoder_logits(checkpoint, chunks, CHUNK_TOKENS // 2).log_softmax(-1)

    def kl(checkpoint: Checkpoint) -> float:
        return float((expected.exp() * (expected - predict(checkpoint))).sum(-1).mean())

    expected = predict(reference)
    for name in args.files:
        checkpoint = open_checkpoint(ModelSource(name))
        own = min(checkpoint.tensors.bits[it] for it in dequantized(checkpoint))
        widths = [bits for bits in INTEGER_CODECS if own < bits <= own + 4]
        figures = (f"{bits} bits {kl(rounded_again(checkpoint, bits)):.4f}" for bits in widths)
        print(f"{checkpoint.name}: as it is {kl(checkpoint):.4f}, {', '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
