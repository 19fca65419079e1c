"""The steps of an export, in order."""

import os
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.nn import Module

from nibblelm.artifact.acceptance import MEMBER, SOUNDNESS_MEMBER
from nibblelm.artifact.archive import LIBRARY_MEMBER, append_members
from nibblelm.artifact.manifest import Manifest
from nibblelm.checkpoints.chat_settings import TextOverrides, settle_chat
from nibblelm.checkpoints.checkpoint import Checkpoint
from nibblelm.checkpoints.download import printable
from nibblelm.checkpoints.loader import open_checkpoint, open_live_model
from nibblelm.checkpoints.long_context import reaching
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export.acceptance import check_in_new_process, record_acceptance
from nibblelm.export.aoti import AOTI
from nibblelm.export.backend import Backend, Warn
from nibblelm.export.calibration_text import CalibrationRequest
from nibblelm.export.fused import FUSED
from nibblelm.export.library import LibraryMember
from nibblelm.export.memory import releasing_memory
from nibblelm.export.probes import read_probes
from nibblelm.export.quantize import quantize_model
from nibblelm.export.size_budget import PROBE_BYTES
from nibblelm.export.soundness import record_soundness
from nibblelm.export.trained_grids import added_loss
from nibblelm.export.writing import write_artifact
from nibblelm.export.xnnpack import XNNPACK
from nibblelm.files import refuse_overwriting, replacing, work_folder
from nibblelm.models.device import choose_device
from nibblelm.progress import Progress, silent
from nibblelm.quant.recipe import parse_recipe
from nibblelm.verify.verdicts import explain

FLAWED_CHECKPOINT = "The export is faithful, but the checkpoint fails `nibblelm check`:"
BACKENDS = {backend.name: backend for backend in (FUSED, XNNPACK, AOTI)}


@torch.inference_mode(False)  # calibration takes gradients, whatever the caller is doing
def export_model(
    model: str | os.PathLike[str] | ModelSource | Module,
    output: str | os.PathLike[str],
    *,
    tokenizer: object = None,
    name: str | None = None,
    lora: str | os.PathLike[str] | None = None,
    quantize: str | dict[str, Any] | Path | None = None,
    dtype: str | None = None,
    bits: float | None = None,
    max_size: float | None = None,
    calibrate: str | os.PathLike[str] = "auto",
    calibration_tokens: int | None = None,
    device: str | None = None,
    backend: str | None = None,
    max_seq_length: int | None = None,
    chat_template: str | None = None,
    template_args: Mapping[str, Any] | None = None,
    stop_tokens: Sequence[str] | None = None,
    probes: str | os.PathLike[str] | None = None,
    check: bool = True,
    max_kl: float | None = None,
    progress: Progress = silent,
    warn: Warn = warnings.warn,
) -> Manifest:
    """Quantize `model` and write it to `output`, which changes only if all goes well.

    The arguments are the `export` command's flags. `warn` hears of what will not stop the export.
    A transformers, PEFT or torchao model in memory needs its `tokenizer`, and is left unchanged.
    """
    output, progress = Path(output), releasing_memory(progress)
    source = _source_of(model, tokenizer)
    source = source if lora is None else replace(source, lora=Path(lora))
    recipe = parse_recipe(quantize, dtype, max_size, device, bits)
    calibration = CalibrationRequest(calibrate, calibration_tokens)
    overrides = TextOverrides(chat_template, template_args, stop_tokens)
    calibrate_on = choose_device(device)
    user_probes = read_probes(None if probes is None else Path(probes))
    target = _choose_backend(backend, output)
    if max_kl is not None and not max_kl >= 0:
        raise NibbleError(f"--max-kl must be 0 or more, not {max_kl}.")
    if name is not None and (not name.strip() or printable(name) != name):
        raise NibbleError(f"--name must be one line of text, not {name!a}.")
    if output.is_dir():
        raise NibbleError(f"{output} is a folder. Name the file to write.")
    if re.search(r"[\ud800-\udfff]", os.path.realpath(output.parent)):  # torch cannot map it
        raise NibbleError(f"The folder of {str(output)!a} is not named in UTF-8. Use another.")
    target.require_tools()

    # The work folder lies beside the output, since the system's is often held in memory.
    with (
        replacing(output) as draft,
        ExitStack() as side_drafts,
        work_folder(beside=output) as folder,
    ):
        if isinstance(model, Module):
            checkpoint = open_live_model(model, tokenizer, folder / "model", source)
        else:
            checkpoint = open_checkpoint(source)
        checkpoint = settle_chat(reaching(checkpoint, max_seq_length), overrides)
        for note in checkpoint.notes:
            warn(note)
        checkpoint = replace(checkpoint, name=name or checkpoint.name)
        _require_lowerings(checkpoint, target)
        context = _default_context(checkpoint, target, max_seq_length)
        side_files = target.side_files(output, checkpoint, context, warn)
        named = (
            Path(it) for it in (quantize, calibrate, probes) if isinstance(it, str | os.PathLike)
        )
        refuse_overwriting([output, *side_files], [*checkpoint.files, *named])
        for path, content in side_files.items():
            side_drafts.enter_context(replacing(path)).write_bytes(content)
        further_bytes = PROBE_BYTES * len(user_probes)
        if library := LibraryMember.prepare(checkpoint) if target.name == FUSED.name else None:
            further_bytes += library.most_bytes(len(user_probes))
        quantized = quantize_model(
            checkpoint,
            recipe,
            target,
            context,
            calibration,
            further_bytes,
            folder,
            progress,
            calibrate_on,
        )
        for note in (*(library.notes if library else ()), *quantized.notes):
            warn(note)
        if quantized.calibration is None and device not in (None, "cpu", "fast"):
            warn(f"--device {device} had no effect, since this export is not calibrated.")
        longest = context if target.fixed_context else checkpoint.spec.context
        test, further_probes, float_losses, weight_kl = record_acceptance(
            checkpoint, quantized.weights, target, longest, user_probes, progress
        )
        for note in added_loss(checkpoint, quantized.plan, quantized.kept, weight_kl):
            warn(note)
        members = {MEMBER: msgspec.json.encode(test)}
        all_probes = [*test.probes, *further_probes]
        manifest = write_artifact(draft, quantized, target, context, members, progress, all_probes)
        if library:
            content = library.write(draft, manifest, test.probes, further_probes)
            append_members(draft, {LIBRARY_MEMBER: content})
        for _ in progress(1, "Trying a conversation"):
            soundness = record_soundness(checkpoint, draft, further_probes, float_losses)
            append_members(draft, {SOUNDNESS_MEMBER: soundness})
        if max_size is not None and (size := draft.stat().st_size / 1e6) > max_size:
            raise NibbleError(f"The file came to {size:,.2f} MB, which is over --max-size.")
        if check:
            for _ in progress(1, "Checking in a new process"):
                if flaws := check_in_new_process(draft, max_kl):
                    warn(f"{FLAWED_CHECKPOINT}\n{explain(flaws)}")
    return manifest


def _source_of(model: object, tokenizer: object) -> ModelSource:
    if isinstance(model, Module):
        return ModelSource()
    if not isinstance(model, ModelSource | str | os.PathLike):
        raise NibbleError(
            f"A {type(model).__name__} cannot be exported. Give a model, its folder or its id."
        )
    if tokenizer is not None:
        raise NibbleError(
            "`tokenizer` goes only with a model in memory. For a saved one, pass "
            "ModelSource(model, tokenizer_path=...)."
        )
    return model if isinstance(model, ModelSource) else ModelSource(os.fspath(model))


def _choose_backend(name: str | None, output: Path) -> Backend:
    is_package = output.suffix.lower() == ".pt2"
    if name is None:
        return AOTI if is_package else FUSED
    if name not in BACKENDS:
        raise NibbleError(f"There is no back end {name!r}. Choose from {', '.join(BACKENDS)}.")
    if name == AOTI.name and not is_package:
        raise NibbleError(f"An AOTInductor package's name must end in .pt2, unlike {output}.")
    if name != AOTI.name and is_package:
        raise NibbleError(
            f"The {name} back end writes a .pte. For {output}, use --output-aoti-package-path."
        )
    return BACKENDS[name]


def _require_lowerings(checkpoint: Checkpoint, backend: Backend) -> None:
    for block in checkpoint.spec.blocks:
        if (lacking := backend.lacks(block.mixer)) is not None:
            raise NibbleError(
                f"{checkpoint.name} ({checkpoint.spec.family}) has {lacking}, which "
                f"the {backend.name} back end cannot express. Use --backend fused."
            )


def _default_context(checkpoint: Checkpoint, backend: Backend, asked: int | None) -> int:
    longest = checkpoint.spec.context
    if asked is None:
        return min(longest, backend.default_context)
    if not 2 <= asked <= longest:  # a token of prompt, and one of reply
        raise NibbleError(
            f"--max-seq-length is {asked:,}, but {checkpoint.name} takes 2 to {longest:,} tokens."
        )
    return asked
