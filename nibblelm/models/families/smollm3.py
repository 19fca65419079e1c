"""SmolLM3: some layers have no RoPE, and those may have a window."""

from dataclasses import replace

from nibblelm.artifact.manifest import Count
from nibblelm.models.families import llama
from nibblelm.models.mixers.attention import Attention


class Config(llama.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "SmolLM3ForCausalLM"
    ROPE_THETA = 2e6
    UNREAD = ()

    num_key_value_heads: Count | None = 4
    max_position_embeddings: Count = 32768
    tie_word_embeddings: bool = True
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    no_rope_layers: list[int] | None = None  # despite the name, 1 for a layer that has RoPE
    no_rope_layer_interval: Count | None = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_rope_layers and len(self.no_rope_layers) < self.num_hidden_layers:
            raise ValueError("no_rope_layers has fewer entries than the model has layers")

    def window(self) -> int | None:
        return self.sliding_window

    def slides(self, layer: int) -> bool:
        return self.use_sliding_window and not self._has_rope(layer)

    def attention(self, layer: int) -> Attention:
        attention = super().attention(layer)
        return attention if self._has_rope(layer) else replace(attention, rope=None)

    def _has_rope(self, layer: int) -> bool:
        if self.no_rope_layers:
            return bool(self.no_rope_layers[layer])
        return not self.no_rope_layer_interval or (layer + 1) % self.no_rope_layer_interval != 0
