"""A GGUF model, in one file or in parts, as a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path

import torch

from nibblelm.artifact.manifest import Source, TextConfig
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.checkpoints.download import Folder, printable
from nibblelm.checkpoints.gguf import blocks, rope, tensors
from nibblelm.checkpoints.gguf.architectures import read_config
from nibblelm.checkpoints.gguf.header import Header, TensorInfo, read_headers
from nibblelm.checkpoints.gguf.metadata import Metadata
from nibblelm.checkpoints.gguf.parts import model_name
from nibblelm.checkpoints.gguf.text import read_text, with_templates
from nibblelm.checkpoints.model_card import license_of
from nibblelm.checkpoints.source import ModelSource
from nibblelm.checkpoints.text_files import read_huggingface_text
from nibblelm.errors import NibbleError

_NOT_MODELS = {  # by general.type
    "adapter": "a LoRA adapter. Merge it into its model with llama-export-lora",
    "mmproj": "a projector for images or audio. Name the file of the text model",
    "imatrix": "an importance matrix. Name the file of the model",
}


def open_gguf(parts: list[Path], source: ModelSource) -> Checkpoint:
    header, where = read_headers(parts), printable(parts[0].name)
    general = Metadata(header.metadata, "general.", where)
    _refuse_flags(source, where)
    architecture = _architecture(general)
    for name, info in header.tensors.items():
        blocks.require_readable(name, info, where)
    config = read_config(header, architecture, where)
    spec, layout, notes = config.spec(), tensors.layout(config, architecture), list(config.notes)
    text, tokenizer, text_files = _read_text(header, source, where, spec.vocab_size, notes)

    stored = {name: info for name, info in header.tensors.items() if name not in rope.TENSORS}
    if f"{architecture}.nextn_predict_layers" in header.metadata:
        stored = {name: it for name, it in stored.items() if _layer_of(name) < spec.n_layers}
        notes.append(f"The head for multi-token prediction of {where} is left out.")
    checkpoint = Checkpoint(
        printable(model_name(parts[0])),
        replace(spec, tied=spec.tied or _may_repeat_table(stored)),
        replace(text, reasoning_tags=config.REASONING_TAGS),
        tokenizer,
        layout,
        tensors.open_tensors(stored, spec, layout, architecture),
        base_dtype=_float_type(stored),
        source=Source(license=_license(general)),
        notes=tuple(notes),
    )
    return checkpoint.checked().read_from(*parts, *text_files)


def _refuse_flags(source: ModelSource, where: str) -> None:
    if source.params_path is not None:
        raise NibbleError(f"{where} describes itself. Drop --params-path.")
    if source.lora is not None:
        raise NibbleError(
            f"A PEFT adapter fits a model as transformers saves it, and {where} is not one. "
            "Give the Hugging Face id or folder that it was trained on."
        )


def _architecture(general: Metadata) -> str:
    is_projector = general.get("architecture", str, None) == "clip"  # older ones have no type
    kind = "mmproj" if is_projector else general.get("type", str, "model")
    if kind != "model":
        what = _NOT_MODELS.get(kind, f"of the type {kind!r}. Name the file of a model")
        raise NibbleError(f"{general.where} is {what}.")
    return str(general.get("architecture", str))


def _read_text(
    header: Header, source: ModelSource, where: str, vocab_size: int, notes: list[str]
) -> tuple[TextConfig, bytes, list[Path]]:
    """The settings, the tokenizer, and any other files that were read for them."""
    given = source.tokenizer_path
    if given and given.suffix.lower() != ".json" and "tokenizer.ggml.tokens" in header.metadata:
        # torchchat's commands name a tokenizer.model, which lacks the tokens of a chat.
        notes.append(f"{given} is not used, since {where} has its own tokenizer.")
        given = None
    if given is None:
        return *read_text(header.metadata, where, vocab_size, notes.append), []
    beside = Folder(given.parent)
    text, tokenizer, remarks = read_huggingface_text(beside, given, vocab_size)
    notes += remarks
    if text.chat_template is None:
        text = with_templates(text, header.metadata, where, notes.append)
    return text, tokenizer, [given, *beside.found]


def _layer_of(name: str) -> int:
    return int(layer[1]) if (layer := re.match(r"blk\.(\d+)\.", name, re.ASCII)) else 0


def _may_repeat_table(stored: dict[str, TensorInfo]) -> bool:
    """Some files of tied models have a head all the same. One row tells most others apart."""
    table, head = stored["token_embd.weight"], stored["output.weight"]
    row = torch.tensor([table.rows // 2])
    is_alike = (table.type, table.shape) == (head.type, head.shape)
    return is_alike and torch.equal(blocks.read_floats(table, row), blocks.read_floats(head, row))


def _float_type(stored: dict[str, TensorInfo]) -> torch.dtype | None:
    """That of the largest float matrix. What is dequantized reads as fp32, and so does not tell."""
    floats = [it for it in stored.values() if it.type in blocks.FLOAT_TYPES and it.rows > 1]
    largest = max(floats, key=lambda it: it.rows * it.shape[-1], default=None)
    return blocks.FLOAT_TYPES[largest.type] if largest else None


def _license(general: Metadata) -> str | None:
    return license_of(general.get("license", object, None), general.get("license.name", str, None))
