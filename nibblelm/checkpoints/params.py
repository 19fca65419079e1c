"""The params.json of Meta and torchchat, and llama2.c's model_args, restated as a config.json."""

from typing import Any

import msgspec

from nibblelm.artifact.manifest import Count
from nibblelm.checkpoints.checkpoint import Shape
from nibblelm.checkpoints.config import convert, parse_config
from nibblelm.errors import NibbleError
from nibblelm.models.families.llama import Config
from nibblelm.models.rope import Positive

SYNONYMS = {"n_local_heads": "n_kv_heads", "rope_base": "rope_theta", "block_size": "max_seq_len"}
UNUSED = {
    *("multiple_of", "ffn_dim_multiplier"),  # they give hidden_dim, and so do the weights
    *("use_tiktoken", "use_hf_tokenizer"),  # the tokenizer's file shows its kind
    *("dropout", "max_batch_size", "max_seq_length"),  # settings of a run, not of the model
}
GRANITE = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")

# Meta's files state neither of these. The values are those of its config.json for the same models.
ROPE_FACTORS = {  # by dim and n_layers
    (2048, 16): 32.0,  # Llama 3.2 1B
    (3072, 28): 32.0,  # Llama 3.2 3B
    (4096, 32): 8.0,  # Llama 3.1 8B
    (8192, 80): 8.0,  # Llama 3.1 and 3.3 70B
    (16384, 126): 8.0,  # Llama 3.1 405B
}
CONTEXTS = {5e5: 8192, 1e6: 16384}  # by rope_theta: Llama 3, Code Llama
LLAMA_2_CONTEXT, SCALED_CONTEXT = 4096, 131072


class Params(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    n_heads: Count
    dim: Count | None = None
    n_layers: Count | None = None
    n_kv_heads: Count | None = None
    head_dim: Count | None = None
    hidden_dim: Count | None = None
    vocab_size: Count | None = None
    max_seq_len: Count | None = None
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    use_scaled_rope: bool = False
    rope_scale_factor: Positive | None = None
    sliding_window: Count | None = None
    tie_word_embeddings: bool = False
    tokenizer_prepend_bos: bool = True
    attention_bias: bool = False
    feed_forward_bias: bool = False
    attention_multiplier: Positive | None = None
    embedding_multiplier: Positive | None = None
    residual_multiplier: Positive | None = None
    logits_scaling: Positive | None = None

    def config(self, shapes: dict[str, Shape], where: str) -> Config:
        """A size that is left out is read from the weights. One that is stated is held to them."""

        def rows(module: str) -> int:
            if len(shape := shapes.get(f"{module}.weight", ())) != 2:
                raise NibbleError(f"The checkpoint lacks the matrix {module}.weight.")
            return shape[0]

        dim = self.dim or rows("layers.0.attention.wo")
        n_layers = self.n_layers or sum(name.endswith("ffn_norm.weight") for name in shapes)
        head_dim = self.head_dim or max(dim // self.n_heads, 1)
        scaling = self.rope_scaling or self._implied_scaling(dim, n_layers, where)
        context = SCALED_CONTEXT if scaling else CONTEXTS.get(self.rope_theta, LLAMA_2_CONTEXT)
        multipliers = {name: value for name in GRANITE if (value := getattr(self, name))}
        family = "mistral" if self.sliding_window else "llama"
        fields = {
            "model_type": "granite" if multipliers else family,
            "vocab_size": self.vocab_size or rows("tok_embeddings"),
            "hidden_size": dim,
            "intermediate_size": self.hidden_dim or rows("layers.0.feed_forward.w1"),
            "num_hidden_layers": n_layers,
            "num_attention_heads": self.n_heads,
            "num_key_value_heads": self.n_kv_heads or rows("layers.0.attention.wk") // head_dim,
            "head_dim": head_dim,
            "max_position_embeddings": self.max_seq_len or context,
            "rms_norm_eps": self.norm_eps,
            "rope_theta": self.rope_theta,
            "rope_scaling": scaling and {"type": "llama3", **scaling},
            "sliding_window": self.sliding_window,
            # Meta stores a tied table twice, and the two are compared later.
            "tie_word_embeddings": self.tie_word_embeddings or "output.weight" in shapes,
            "attention_bias": self.attention_bias,
            "mlp_bias": self.feed_forward_bias,
            "attention_multiplier": None,
            **multipliers,
        }
        return parse_config(fields, where)

    def _implied_scaling(self, dim: int, n_layers: int, where: str) -> dict[str, Any] | None:
        if not self.use_scaled_rope:
            return None
        factor = self.rope_scale_factor or ROPE_FACTORS.get((dim, n_layers))
        if factor is None:
            raise NibbleError(
                f"{where} sets use_scaled_rope, whose factor depends on the model, and none of "
                f"Meta's has {n_layers} layers of width {dim}. Add rope_scale_factor to it: 8 for "
                "a model made from Llama 3.1, or 32 for one made from Llama 3.2 1B or 3B."
            )
        return {
            "factor": factor,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        }


def parse_params(*sources: dict[str, Any], where: str) -> Params:
    """A later source wins. A key that we do not know is refused, as it may change the maths."""
    fields = {
        SYNONYMS.get(key, key): value
        for source in sources
        for key, value in source.items()
        if key not in UNUSED and value not in (None, -1)  # Llama 2 has a vocab_size of -1
    }
    if "model_type" in fields:
        raise NibbleError(
            f"{where} has a model_type, so it describes a multimodal model or torchtune's modules. "
            "For a text model, give Meta's params.json."
        )
    if fields.get("dim") == 4096:  # the default shape in Meta's and torchchat's code
        fields.setdefault("n_heads", 32)
    return convert(fields, Params, where)
