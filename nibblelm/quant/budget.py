"""Spending spare bytes where they buy the most quality."""

from collections.abc import Mapping

from nibblelm.models.spec import ModelSpec
from nibblelm.quant.codecs import IntegerCodec
from nibblelm.quant.plan import ANY_FORMAT, Format, Storage
from nibblelm.quant.recipe import Scheme


def spend(
    spare_bytes: int,
    plan: dict[str, Format],
    spec: ModelSpec,
    losses: Mapping[str, float],
    storage: Storage = ANY_FORMAT,
) -> dict[str, Format]:
    """Give a wider codec to those in `losses` that lose the most for each byte, while they fit."""
    wider, costs = {}, {}
    for name, shape in spec.matrix_shapes().items():
        narrow = plan[name]
        if name in losses and isinstance(narrow.codec, IntegerCodec) and narrow.codec.wider:
            scheme = Scheme(narrow.codec.wider.bits, narrow.asked_group_size or narrow.group_size)
            wider[name] = storage.quantized(spec, name, scheme, shape[1])
            before, after = (storage.cost(spec, name, it, shape) for it in (narrow, wider[name]))
            costs[name] = after - before
    chosen = {}
    for name in sorted(wider, key=lambda name: losses[name] / costs[name], reverse=True):
        if costs[name] <= spare_bytes:
            spare_bytes -= costs[name]
            chosen[name] = wider[name]
    return plan | chosen
