"""An export with every quantized encoding, and with ranges of rows, which needs no calibration."""

from dataclasses import dataclass
from itertools import cycle
from unittest import mock

from nibblelm.export import export_model, pipeline
from nibblelm.export.writing import QuantizedModel
from nibblelm.quant.codecs import INT3, INT3I, INT4I, INT5, INT5I, INT6, INT6I, INT8
from nibblelm.quant.matrix import RangedMatrix
from nibblelm.quant.plan import Format
from nibblelm.quant.rounding import RoundedWeights, round_to_format

MIXED = (INT6I, INT5I, INT8, INT3I, INT6, INT5, INT4I, INT3)
RANGED = ("embedding", "head", "layers.0.qkv")


@dataclass(frozen=True)
class MixedWeights(RoundedWeights):
    def matrix(self, name, weight):
        if name not in RANGED:
            return super().matrix(name, weight)
        parts = zip(weight.split(64), cycle(MIXED))
        return RangedMatrix(
            tuple(round_to_format(rows, Format(codec, 32), self.rule) for rows, codec in parts)
        )


def export_mixed(model, path, **options):
    """The manifest gives a matrix with ranges the encoding of its place in the cycle."""

    def quantize_model(checkpoint, recipe, backend, *_):
        formats = zip(checkpoint.spec.matrix_shapes(), cycle(MIXED))
        plan = {name: Format(codec, 32) for name, codec in formats}
        weights = MixedWeights(checkpoint, plan, backend.scales)
        return QuantizedModel(checkpoint, recipe, plan, weights)

    with mock.patch.object(pipeline, "quantize_model", quantize_model):
        export_model(model, path, max_kl=9, **options)
    return path
