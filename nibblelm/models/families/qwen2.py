"""Qwen2 and 2.5: biases on q, k and v, and an optional window in the upper layers."""

from dataclasses import replace
from typing import ClassVar

from nibblelm.artifact.manifest import Count
from nibblelm.models.families import llama
from nibblelm.models.mixers.attention import Attention


class Config(llama.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "Qwen2ForCausalLM"
    UNREAD: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    num_key_value_heads: Count | None = 32
    max_position_embeddings: Count = 32768
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28

    def window(self) -> int | None:
        return self.sliding_window if self.use_sliding_window else None

    def slides(self, layer: int) -> bool:
        return layer >= self.max_window_layers

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), qkv_bias=True)
