"""Granite 3: multipliers on the embedding, the attention scores, each block and the logits."""

from dataclasses import replace

from nibblelm.models.families import llama
from nibblelm.models.layout import Layout
from nibblelm.models.mixers.attention import Attention
from nibblelm.models.rope import Positive
from nibblelm.models.spec import ModelSpec


class Config(llama.Config, frozen=True, kw_only=True):
    ARCHITECTURE = "GraniteForCausalLM"

    attention_multiplier: Positive | None = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), multiplier=self.attention_multiplier)

    def spec(self) -> ModelSpec:
        # Our residual stream is the model's divided by its residual multiplier. Only norms read
        # it, and they undo that once their epsilon is scaled too. So no matrix is touched.
        return replace(
            super().spec(),
            norm_eps=self.rms_norm_eps / self.residual_multiplier**2,
            embedding_scale=self.embedding_multiplier / self.residual_multiplier,
        )

    def layout(self) -> Layout:
        return replace(super().layout(), logit_scale=1 / self.logits_scaling)
