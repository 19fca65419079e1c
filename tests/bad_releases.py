"""Checkpoints that are faithfully exported gibberish, each made from SmolLM2-135M.

`python -m tests.bad_releases FOLDER [NAME ...]` exports each, and prints the verdicts it fails.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.export import ModelSource, export_model

INSTRUCT, BASE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"
TABLE, END_OF_TURN = "model.embed_tokens.weight", 2


def template(user, reply, end):
    return (
        f"{{% for m in messages %}}{{% if m.role == 'assistant' %}}{{{{ m.content }}}}{end}"
        f"{{% else %}}{user}{{{{ m.content }}}}{reply}{{% endif %}}{{% endfor %}}"
    )


def linked_copy(folder, model=INSTRUCT):
    folder.mkdir(parents=True, exist_ok=True)
    for path in open_checkpoint(ModelSource(model)).files:
        (folder / path.name).unlink(missing_ok=True)
        (folder / path.name).symlink_to(path.resolve())
    return folder


def edit(path, **fields):
    content = json.loads(path.read_text()) | fields
    path.unlink()  # or the write would follow the link
    path.write_text(json.dumps(content))


def edit_weights(folder, change):
    change(tensors := load_file(path := folder / "model.safetensors"))
    path.unlink()
    save_file(tensors, path)


def with_template(folder, source, model=INSTRUCT):
    edit(linked_copy(folder, model) / "tokenizer_config.json", chat_template=source)
    return folder


def wrong_stop_token(folder):
    edit(linked_copy(folder) / "generation_config.json", eos_token_id=0)
    edit(folder / "tokenizer_config.json", eos_token="<|endoftext|>")


def llama_2_template(folder):
    with_template(folder, template("[INST] ", " [/INST] ", "<|im_end|>"))


def gemma_template(folder):
    turn = "<start_of_turn>user\n", "<end_of_turn>\n<start_of_turn>model\n", "<end_of_turn>\n"
    with_template(folder, template(*turn))


def base_model_with_a_template(folder):
    turn = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n", "<|im_end|>\n"
    with_template(folder, template(*turn), BASE)
    edit(folder / "tokenizer_config.json", eos_token="<|im_end|>")


def never_ends_its_turn(folder):
    """Its head gives the end of a turn the score of a token that is never written."""

    def untie(tensors):
        tensors["lm_head.weight"] = tensors[TABLE].clone()
        tensors["lm_head.weight"][END_OF_TURN] = -tensors[TABLE][END_OF_TURN]

    edit_weights(linked_copy(folder), untie)


def unpermuted_q_and_k(folder):
    """As when a converter copies Meta's rows under transformers' names. It has no template."""

    def interleave(tensors):
        for name, rows in tensors.items():
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                tensors[name] = rows.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)

    edit_weights(linked_copy(folder, BASE), interleave)


def swapped_gate_and_up(folder):
    def swap(tensors):
        for gate in [name for name in tensors if "gate_proj" in name]:
            up = gate.replace("gate_proj", "up_proj")
            tensors[gate], tensors[up] = tensors[up], tensors[gate]

    edit_weights(linked_copy(folder, BASE), swap)


def one_scale_a_row(folder):
    linked_copy(folder)
    whole_rows = {"bitwidth": 4, "groupsize": None}
    return {"embedding": whole_rows, "linear:a8wxdq": whole_rows}


RELEASES = (
    *(wrong_stop_token, llama_2_template, gemma_template, base_model_with_a_template),
    *(never_ends_its_turn, unpermuted_q_and_k, swapped_gate_and_up, one_scale_a_row),
)


def release(spoil, folder, **options):
    """Exported at 8 bits unless the recipe is the fault, so that rounding is not."""
    recipe, path = spoil(model := folder / spoil.__name__) or "int8", model.with_suffix(".pte")
    export_model(model, path, quantize=recipe, calibrate="off", **options)
    return path


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for spoil in RELEASES:
        if spoil.__name__ in (sys.argv[2:] or [spoil.__name__]):
            print(
                spoil.__name__,
                nibblelm.check(release(spoil, Path(sys.argv[1]), check=False)),
                flush=True,
            )
