"""The names that training tools leave on a transformers model's tensors, put back as its own."""

import re

from nibblelm.checkpoints.checkpoint import StoredTensors
from nibblelm.errors import NibbleError
from nibblelm.models.layout import Layout

# torch.compile, FSDP and activation checkpointing may wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# DDP, Lightning, TRL and PEFT wrap the whole model. Its own `model.` is put back where it belongs.
_OUTER_WRAPPERS = re.compile(r"^((module|_forward_module|pretrained_model|base_model|model)\.)+")
# Constants that old versions saved, and the value head of TRL's PPO, which only training reads.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|\bposition_ids$|^v_head\.")


def own_name(stored: str, layout: Layout) -> str:
    name = _OUTER_WRAPPERS.sub("", _INNER_WRAPPERS.sub("", stored))
    in_body = (f"{layout.embedding}.", f"{layout.norm}.", layout.layer.partition("{")[0])
    return f"model.{name}" if f"model.{name}".startswith(in_body) else name


def under_own_names(tensors: StoredTensors, layout: Layout, tied: bool) -> StoredTensors:
    stored_as: dict[str, str] = {}
    for stored in tensors.shapes:
        name = own_name(stored, layout)
        if ".lora_" in name:
            raise NibbleError(
                f"The weights hold an adapter that is not merged, as in {stored}. Merge it with "
                "PEFT's merge_and_unload, save the result and export that folder."
            )
        if not _UNUSED.search(name) and (twin := stored_as.setdefault(name, stored)) != stored:
            raise NibbleError(f"The weights hold {name} twice, as {twin} and as {stored}.")
    table, head = f"{layout.embedding}.weight", f"{layout.head}.weight"
    if tied and table not in stored_as and head in stored_as:  # safetensors keeps either one
        stored_as[table] = stored_as.pop(head)
    shapes = {name: tensors.shapes[stored] for name, stored in stored_as.items()}
    grids = tensors.quantized
    quantized = {name: grids[stored] for name, stored in stored_as.items() if stored in grids}
    return StoredTensors(shapes, lambda name: tensors.read(stored_as[name]), quantized)
