"""Mistral: a sliding window in every layer."""

from nibblelm.artifact.manifest import Count
from nibblelm.models.families import llama


class Config(llama.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "MistralForCausalLM"
    UNREAD = ("attention_bias", "mlp_bias")

    num_key_value_heads: Count | None = 8
    max_position_embeddings: Count = 131072
    sliding_window: Count | None = 4096

    def window(self) -> int | None:
        return self.sliding_window
