"""Spending spare bytes where they buy the most quality."""

from collections.abc import Mapping
from dataclasses import replace

from nibblelm.models.spec import ModelSpec
from nibblelm.quant.plan import Format


def spend(
    spare_bytes: int, plan: dict[str, Format], spec: ModelSpec, losses: Mapping[str, float]
) -> dict[str, Format]:
    """Give 8 bits to the 4-bit matrices that lose the most for each byte, while they fit."""
    wider = {name: replace(f, encoding="int8") for name, f in plan.items() if f.encoding == "int4"}
    costs = {
        name: wider[name].stored_bytes(*shape) - plan[name].stored_bytes(*shape)
        for name, shape in spec.matrix_shapes().items()
        if name in wider
    }
    chosen = {}
    for name in sorted(wider, key=lambda name: losses[name] / costs[name], reverse=True):
        if costs[name] <= spare_bytes:
            spare_bytes -= costs[name]
            chosen[name] = wider[name]
    return plan | chosen
