"""The operators of a `fused` program, each defined in plain PyTorch.

Export traces only their shapes. The definitions are what tests hold the native kernels to.
"""

from nibblelm.export.fused.operators.attention import (
    attention_v1,
    attention_v2,
    rope_v1,
    rope_v2,
    shared_attention_v1,
)
from nibblelm.export.fused.operators.matrix import (
    embedding_v1,
    embedding_v2,
    linear_v1,
    linear_v2,
    linear_v3,
    linear_v4,
)
from nibblelm.export.fused.operators.recurrent import gated_delta_v1, short_conv_v1
from nibblelm.export.fused.operators.stream import (
    add_normed_v1,
    layer_input_v1,
    select_rows_v1,
    soft_cap_v1,
)

__all__ = [
    "add_normed_v1",
    "attention_v1",
    "attention_v2",
    "embedding_v1",
    "embedding_v2",
    "gated_delta_v1",
    "layer_input_v1",
    "linear_v1",
    "linear_v2",
    "linear_v3",
    "linear_v4",
    "rope_v1",
    "rope_v2",
    "select_rows_v1",
    "shared_attention_v1",
    "short_conv_v1",
    "soft_cap_v1",
]
