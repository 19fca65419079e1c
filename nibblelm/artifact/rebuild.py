"""The command that exports a .pt2 again, worked out from its manifest."""

import json
import shlex
from typing import Any

from nibblelm.artifact.manifest import Manifest


def rebuild_command(manifest: Manifest, output: str) -> str:
    origin = manifest.calibration.text if manifest.calibration else "off"
    model = manifest.source.model or manifest.model
    is_own = manifest.recipe.get("from_checkpoint")
    flags = {
        "--revision": manifest.source.commit,
        "--name": None if model == manifest.model else manifest.model,
        "--lora": manifest.adapter,
        "--quantize": None if is_own else quantize_flag(manifest.recipe),
        "--dtype": manifest.recipe.get("dtype"),
        "--bits": None
        if manifest.recipe.get("max_size_mb")
        else manifest.recipe.get("bits_per_weight"),
        "--max-size": manifest.recipe.get("max_size_mb"),
        "--calibrate": {"sampled": "auto", "file": "FILE"}.get(origin, "off"),
        "--calibration-tokens": manifest.calibration and manifest.calibration.tokens,
        "--max-seq-length": manifest.default_context,
        "--output-aoti-package-path": output,
    }
    words = (str(word) for flag in flags.items() if flag[1] is not None for word in flag)
    return shlex.join(["nibblelm", "export", model, *words])


def quantize_flag(recipe: dict[str, Any]) -> str:
    embedding, layers, head = (
        scheme and {"bitwidth": scheme.get("bits"), "groupsize": scheme.get("group_size")}
        for scheme in map(recipe.get, ("embedding", "layers", "head"))
    )
    # Only linear:int8 can single out the head, and it takes either width.
    if head == layers:
        linears = {"linear:a8wxdq": layers}
    elif head:
        linears = {"linear:int8": head | {"node_type": "output"}, "linear:a8wxdq": layers}
    else:
        linears = {"linear:int8": layers and layers | {"node_type": "!output"}}
    schemes = {"embedding": embedding, **linears}
    return json.dumps({name: options for name, options in schemes.items() if options})
