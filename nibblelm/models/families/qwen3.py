"""Qwen3: as Qwen2, with an RMSNorm on each head of q and k in place of their biases."""

from dataclasses import replace

from nibblelm.artifact.manifest import Count
from nibblelm.models.families import qwen2
from nibblelm.models.mixers.attention import Attention


class Config(qwen2.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "Qwen3ForCausalLM"
    UNREAD = ("mlp_bias",)

    head_dim: Count | None = 128

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return replace(attention, qkv_bias=self.attention_bias, qk_norm_eps=self.rms_norm_eps)
