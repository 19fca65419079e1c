"""Hold nibblelm's reading of GGUF files to llama.cpp's, given its built source tree.

    python -m benchmarks.gguf_agreement llama.cpp tokens TEXT llama.cpp/models/ggml-vocab-qwen2.gguf
    python -m benchmarks.gguf_agreement llama.cpp logits TEXT model.gguf [model.pte ...]
    python -m benchmarks.gguf_agreement llama.cpp families

`families` converts a tiny random model of each family with llama.cpp's own converter.
"""

import argparse
import os
import runpy
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.export.library.tokenizer import compile_tokenizer
from nibblelm.export.probes import FURTHER_TEXTS
from nibblelm.models.decoder import decoder_logits
from nibblelm.text.compiled_tokenizer import open_compiled
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.verify.divergence import kl_divergence, log_softmax

Probe = Callable[[Path, str, str], bytes]  # a file, a task and the input, to the output

LOGIT_TOKENS = 640  # past Gemma 3's shortest window
TEXT_LINES = 300
SEPARATOR = "\n__ggml_vocab_test__\n"  # of the texts that llama.cpp has expected ids for


def build_probe(llama: Path, folder: Path) -> Probe:
    program, libraries = folder / "llama_probe", llama.resolve() / "build/bin"
    includes = [f"-I{llama / 'include'}", f"-I{llama / 'ggml/include'}"]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    source, compiler = Path(__file__).with_name("llama_probe.cpp"), os.environ.get("CXX", "c++")
    subprocess.run([compiler, "-std=c++17", source, *includes, *linking, "-o", program], check=True)

    def probe(path: Path, task: str, text: str) -> bytes:
        command = [program, path, task]
        return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout

    return probe


def compare_tokens(probe: Probe, path: Path, prose: str) -> str:
    from nibblelm.checkpoints.gguf.header import read_headers
    from nibblelm.checkpoints.gguf.text import read_text

    metadata = read_headers([path]).metadata
    tokens = metadata["tokenizer.ggml.tokens"]
    config, content = read_text(metadata, path.name, len(tokens), print)
    python = open_tokenizer(config.tokenizer, content)
    compiled = open_compiled(compile_tokenizer(config, content))

    def agreeing(texts: list[str], lines: str, start: list[int]) -> str:
        pairs = zip(texts, lines.splitlines(), strict=True)
        same = sum(
            start + python.encode(text) == start + compiled.encode(text) == [*map(int, ids.split())]
            for text, ids in pairs
        )
        return f"{same} of {len(texts)}"

    results = []
    if (inputs := Path(f"{path}.inp")).exists():
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        results.append(f"expected ids {agreeing(texts, Path(f'{path}.out').read_text(), [])}")
    marked = [f"a{it} b\n{it}{it}\n\nc" for it in list(python.control_ids)[:20]]
    texts = [*prose.splitlines(keepends=True)[:TEXT_LINES], *FURTHER_TEXTS.values(), *marked]
    theirs = probe(path, "tokens", "".join(f"{text}\0" for text in texts)).decode()
    start = [] if config.bos_id is None else [config.bos_id]
    results.append(f"other texts {agreeing(texts, theirs, start)}")
    differing = {*map(int, probe(path, "stops", "").split())} ^ {*config.stop_ids}
    results.append(f"stop tokens that differ {[tokens[it] for it in differing]}")
    return f"{path.name}: {', '.join(results)}"


def llama_logits(probe: Probe, path: Path, ids: list[int]) -> np.ndarray:
    content = probe(path, "logits", " ".join(map(str, ids)))
    return np.frombuffer(content, np.float32).reshape(len(ids), -1)


@torch.no_grad()
def float_logits(path: Path, ids: list[int]) -> np.ndarray:
    return decoder_logits(open_checkpoint(ModelSource(path)), torch.tensor([ids]))[0].numpy()


def compare_logits(probe: Probe, path: Path, artifacts: list[Path], prose: str) -> None:
    ids = [*map(int, probe(path, "tokens", prose[: 8 * LOGIT_TOKENS]).split())][:LOGIT_TOKENS]
    theirs, floats = log_softmax(llama_logits(probe, path, ids)), float_logits(path, ids)

    def distance(reference: np.ndarray, other: np.ndarray) -> str:
        same = (reference.argmax(-1) == other.argmax(-1)).mean()
        return f"KL {kl_divergence(reference, other).mean():.2g}, same top token {same:.1%}"

    floats = log_softmax(floats)
    print(f"llama.cpp from the dequantized model: {distance(floats, theirs)}")
    for artifact in artifacts:
        ours = log_softmax(nibblelm.load(artifact, threads=1).logits(ids))
        print(f"{artifact.name} from the dequantized model: {distance(floats, ours)}")
        print(f"{artifact.name} from llama.cpp: {distance(theirs, ours)}")


@torch.no_grad()
def compare_families(llama: Path, folder: Path) -> None:
    from transformers import AutoModelForCausalLM

    from tests.families import CONFIGS, FOR_GGUF, make_family_model

    # The converter needs the gguf package of its own tree.
    sys.path[:0] = [str(llama), str(llama / "gguf-py")]
    script = runpy.run_path(str(llama / "convert_hf_to_gguf.py"))
    ids = np.random.default_rng(0).integers(384, size=400).tolist()
    for family in CONFIGS:
        saved = make_family_model(folder / family, family, **FOR_GGUF.get(family, {}))
        model = AutoModelForCausalLM.from_pretrained(saved)
        expected = model(torch.tensor([ids])).logits[0].numpy()
        converter = script["get_model_class"](model.config.architectures[0])
        converter.set_vocab = converter._set_vocab_gpt2
        converter.get_vocab_base_pre = lambda *_: "gpt-2"  # it knows real tokenizers by a hash
        converter.no_mtp = family == "qwen3_5_text"
        for is_fused in (False, True):
            path = folder / f"{family}.gguf"
            converter(saved, script["gguf"].LlamaFileType.ALL_F32, path, fuse_qkv=is_fused).write()
            error = np.abs(float_logits(path, ids) - expected).max() / expected.std()
            print(f"{family}, fuse_qkv={is_fused}: {error:.1e} of the logits' deviation at most")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("llama", type=Path, metavar="LLAMA_CPP")
    parser.add_argument("task", choices=["tokens", "logits", "families"])
    parser.add_argument("text", type=Path, nargs="?", metavar="TEXT")
    parser.add_argument("files", type=Path, nargs="*", metavar="FILE")
    args = parser.parse_args()
    if args.task != "families" and not args.files:
        parser.error(f"{args.task} needs a text and a GGUF file")
    with TemporaryDirectory() as folder:
        if args.task == "families":
            compare_families(args.llama, Path(folder))
            return
        probe, prose = build_probe(args.llama, Path(folder)), args.text.read_text("utf-8")
        if args.task == "logits":
            compare_logits(probe, args.files[0], args.files[1:], prose)
        else:
            for path in args.files:
                print(compare_tokens(probe, path, prose), flush=True)


if __name__ == "__main__":
    main()
