"""Train a model briefly with torchao's 8da4w QAT, export it, and measure the file against it.

    python -m benchmarks.qat HuggingFaceTB/SmolLM2-135M-Instruct wiki.txt

The first chunks of the text are scored, as `nibblelm eval` scores them, and training sees only
text from its end. A few steps show the route. They do not make a good model.
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.qat import QATConfig
from transformers import AutoModelForCausalLM, AutoTokenizer

import nibblelm
from nibblelm.cli.flags import positive
from nibblelm.export import export_model
from nibblelm.files import read_text
from nibblelm.verify.perplexity import DEFAULT_CHUNK_SIZE, DEFAULT_CHUNKS, first_scored

A8W4 = Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32))
STEP_TOKENS = 256
LEARNING_RATE = 2e-5


def train(model: torch.nn.Module, batches: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), LEARNING_RATE)
    for step, tokens in enumerate(batches[:, None], 1):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    model.eval()


@torch.no_grad()
def predict(
    model: torch.nn.Module, tokens: torch.Tensor, first: int, rounding: bool
) -> torch.Tensor:
    """Log-probabilities, with or without the int8 rounding of each linear's input."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.activation_quantization = "int8_asym_per_token" if rounding else None
    return model(tokens[None], logits_to_keep=len(tokens) - first).logits[0].log_softmax(-1)


def divergence(expected: torch.Tensor, actual: torch.Tensor) -> float:
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hugging Face id or folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=positive, default=4)
    parser.add_argument("--chunks", type=positive, default=DEFAULT_CHUNKS)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument(
        "--backends", nargs="+", choices=["fused", "xnnpack"], default=["fused", "xnnpack"]
    )
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(read_text(args.text), verbose=False).input_ids)
    held_out, seen = args.chunks * DEFAULT_CHUNK_SIZE, args.steps * STEP_TOKENS
    if held_out + seen > len(tokens):
        parser.error(f"{args.text} has {len(tokens):,} tokens, and this needs {held_out + seen:,}")
    chunks = tokens[:held_out].view(args.chunks, -1)[:, :-1]
    first = first_scored(DEFAULT_CHUNK_SIZE)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    quantize_(model, QATConfig(A8W4, step="prepare"))
    train(model, tokens[-seen:].view(args.steps, -1))
    quantize_(model, QATConfig(A8W4, step="convert"))

    with TemporaryDirectory() as folder:
        files = {}
        for backend in args.backends:
            path = Path(folder, f"{backend}.pte")
            export_model(model, path, tokenizer=tokenizer, backend=backend, check=False, warn=print)
            print(f"{backend}: {path.stat().st_size / 1e6:.1f} MB", flush=True)
            files[backend] = nibblelm.load(path, threads=args.threads)

        totals: dict[str, torch.Tensor] = {}
        for chunk in chunks:
            rounded, smooth = (predict(model, chunk, first, it) for it in (True, False))
            rows = {"model, int8 activations": rounded} | {
                name: torch.from_numpy(file.logits(chunk.tolist(), start=first)).log_softmax(-1)
                for name, file in files.items()
            }
            for name, actual in rows.items():
                kls = torch.tensor([divergence(it, actual) for it in (smooth, rounded)])
                totals[name] = totals.get(name, 0) + kls / len(chunks)

    print(
        f"\n{'KL from the trained model with':32}{'float activations':>20}{'int8 activations':>20}"
    )
    for name, (from_smooth, from_rounded) in totals.items():
        print(f"{name:32}{from_smooth:20.4f}{from_rounded:20.4f}")


if __name__ == "__main__":
    main()
