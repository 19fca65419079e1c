"""The `xnnpack` back end: a .pte of ExecuTorch's stock operators, which any of its apps runs."""

import torch

from nibblelm.export.backend import Backend
from nibblelm.export.xnnpack.app import app_files
from nibblelm.export.xnnpack.attention import lacking_option
from nibblelm.export.xnnpack.decoder import LOWERINGS, overhead_bytes, write_program
from nibblelm.export.xnnpack.encodings import ENCODINGS
from nibblelm.quant.activations import round_per_token
from nibblelm.quant.codecs import BF16, CODECS, INT8, IntegerCodec, ScaleRule
from nibblelm.quant.plan import Storage

_OTHER_CODES = tuple(it for it in CODECS if isinstance(it, IntegerCodec) and it not in ENCODINGS)

XNNPACK = Backend(
    name="xnnpack",
    scales=ScaleRule(torch.bfloat16, signed=False),
    mixers=LOWERINGS,
    storage=Storage(
        without_groups=(INT8,), lacking=(BF16, *_OTHER_CODES), shared_table=False, has_ranges=False
    ),
    activations=lambda codec: "asymmetric int8 per token",
    round_inputs=lambda x, matrix: round_per_token(x),
    default_context=2048,
    fixed_context=True,
    lacking_option=lacking_option,
    overhead_bytes=overhead_bytes,
    write_program=write_program,
    side_files=app_files,
)
