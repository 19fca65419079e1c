"""What an artifact says about itself. docs/format.md specifies each field."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

FORMAT_VERSION = 1

# The keys of `text` that a runtime must not ignore.
_BINDING_TEXT_KEYS = (
    "omits_chat_bos",
    "reasoning_tags",
    "stop_strings",
    "suppressed_ids",
    "template_args",
    "tool_template",
)
OPTIONAL_TEXT_KEYS = (*_BINDING_TEXT_KEYS, "shown_ids")  # a file may lack them

_OPERATOR_VERSIONS = {
    "add_normed": 1,
    "attention": 2,
    "embedding": 2,
    "gated_delta": 1,
    "layer_input": 1,
    "linear": 4,
    "rope": 2,
    "select_rows": 1,
    "shared_attention": 1,
    "short_conv": 1,
    "soft_cap": 1,
}

FEATURES = frozenset(
    {
        "backend:aoti",
        "backend:fused",
        "backend:xnnpack",
        *(f"cache:{name}" for name in ("attention", "groups", "masked", "state")),
        *(f"encoding:{name}" for name in ("int8", "fp32", "fp16", "bf16")),
        *(f"encoding:int{bits}{scales}" for bits in (3, 4, 5, 6) for scales in ("", "i")),
        *(
            f"operator:{name}_v{version}"
            for name, newest in _OPERATOR_VERSIONS.items()
            for version in range(1, newest + 1)
        ),
        *(f"text:{key}" for key in _BINDING_TEXT_KEYS),
        "tokenizer:huggingface",
        "tokenizer:sentencepiece",
    }
)
"""What this runtime can run. An artifact lists the ones that it needs."""

Count = Annotated[int, Meta(ge=1, lt=2**31)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Text = Annotated[str, Meta(min_length=1)]
KvCache = Literal["fp16", "int8"]
PageShape = tuple[Count, Count]  # layers, bytes

LAYER_TABLE = "layer_embedding"  # the matrix with a row for each token, and a part for each layer

BACKENDS = ("fused", "xnnpack", "aoti")
SAMPLING_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class TextConfig:
    """All that it takes, beside the tokenizer's own file, to get from text to ids and back."""

    tokenizer: Literal["huggingface", "sentencepiece"]
    bos_id: TokenId | None  # what starts a prompt, if this model wants one
    stop_ids: tuple[TokenId, ...]
    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # `bos_token`, ... in templates
    sampling: dict[str, int | float] = field(default_factory=dict)  # the model's own settings
    tool_template: str | None = None  # takes the place of `chat_template` where there are tools
    template_args: dict[str, Any] = field(default_factory=dict)  # a request's own win
    omits_chat_bos: bool = False  # whether a chat goes without a BOS that its template lacks
    stop_strings: tuple[Text, ...] = ()
    suppressed_ids: tuple[TokenId, ...] = ()  # never sampled
    shown_ids: tuple[TokenId, ...] = ()  # the special tokens that are part of a reply's text
    reasoning_tags: tuple[Text, Text] | None = None  # in place of <think> and </think>


def text_features(text: TextConfig) -> set[str]:
    return {f"text:{key}" for key in _BINDING_TEXT_KEYS if getattr(text, key)}


def template_source(text: TextConfig, with_tools: bool) -> str | None:
    return text.tool_template if with_tools and text.tool_template else text.chat_template


def with_template(text: TextConfig, source: str | None) -> TextConfig:
    """With this in place of all of the model's templates, unless it is None."""
    return text if source is None else replace(text, chat_template=source, tool_template=None)


@dataclass(frozen=True)
class StoredRange:
    encoding: str
    rows: Count
    group_size: Count | None
    bytes: Count


@dataclass(frozen=True)
class StoredMatrix:
    name: str  # "embedding", "head", LAYER_TABLE, or "layers.N." and the name of a linear
    encoding: str  # a codec's name, such as int4, int5i or bf16
    rows: Count
    columns: Count
    group_size: Count | None  # None for floats
    asked_group_size: Count | None  # set only where the recipe's size did not fit
    bytes: Count
    kept: bool = False  # the checkpoint was already quantized, and these are its codes
    hadamard: int = 0  # how many of its inputs are transformed together at run time, if any
    # Its runs of rows, where those differ. `encoding` and `group_size` are then the longest's.
    ranges: tuple[StoredRange, ...] = ()


def ranges_in(matrix: StoredMatrix) -> tuple[StoredRange, ...]:
    whole = StoredRange(matrix.encoding, matrix.rows, matrix.group_size, matrix.bytes)
    return matrix.ranges or (whole,)


@dataclass(frozen=True)
class CacheLayer:
    kind: Literal["attention"]
    kv_heads: Annotated[int, Meta(ge=1, le=2**10)]
    head_dim: Annotated[int, Meta(ge=1, le=2**18)]
    window: Count | None = None  # how many positions a token sees, if not all


@dataclass(frozen=True)
class StateLayer:
    """A recurrent layer, which keeps as much for a long sequence as for a short one."""

    floats: Annotated[int, Meta(ge=1, le=2**28)]


Layer = CacheLayer | StateLayer
GroupKind = Literal["full", "windowed", "state"]
GROUP_KINDS = get_args(GroupKind)  # files depend on this order


def group_kind(layer: Layer) -> GroupKind:
    return "state" if isinstance(layer, StateLayer) else "windowed" if layer.window else "full"


def cache_groups(layers: Iterable[Layer]) -> dict[Layer, int]:
    """Equal layers share a buffer. This counts them, in the order that a program takes those."""
    return Counter(sorted(layers, key=lambda layer: GROUP_KINDS.index(group_kind(layer))))


def cache_features(groups: dict[Layer, int]) -> set[str]:
    kinds = {"cache:state" if isinstance(it, StateLayer) else "cache:attention" for it in groups}
    return kinds | {"cache:groups"} if len(groups) > 1 else kinds


@dataclass(frozen=True)
class Platform:
    system: str
    machine: str
    torch: str | None

    def __str__(self) -> str:
        return f"{self.system} {self.machine}" + (f" with torch {self.torch}" if self.torch else "")


@dataclass(frozen=True)
class PackageInfo:
    """A .pt2 brings its own kernels, so it sets the shape of the cache."""

    built_for: Platform
    page_tokens: Count
    page_shape: PageShape
    int8_page_shape: PageShape
    further_groups: tuple[tuple[PageShape, PageShape], ...] = ()  # those two, for each


@dataclass(frozen=True)
class ProgramInfo:
    bytes: Annotated[int, Meta(ge=1)]
    sha256: str
    max_step_tokens: Count
    memory_bytes: int | None = None  # an estimate, for a program that holds its own cache
    package: PackageInfo | None = None


@dataclass(frozen=True)
class Calibration:
    text: str  # "sampled" by the model, or from the user's "file"; never the text itself
    tokens: Count


@dataclass(frozen=True)
class Source:
    """Where the checkpoint came from. The first two are None for one that was not on the Hub."""

    model: str | None = None  # the MODEL that names it there
    commit: str | None = None
    license: str | None = None  # as its model card names it


@dataclass(frozen=True)
class Manifest:
    format_version: int
    features: tuple[str, ...]  # a runtime must know every one
    exported_by: str
    model: str
    backend: str
    program: ProgramInfo
    spec: dict[str, Any]  # for people and tools; the runtime does not read it
    vocab_size: Count
    max_context: Count
    default_context: Annotated[int, Meta(ge=1, le=2**24)]
    cache: tuple[CacheLayer, ...]
    recipe: dict[str, Any]
    activations: str
    matrices: tuple[StoredMatrix, ...]
    text: TextConfig
    calibration: Calibration | None = None
    adapter: str | None = None  # the name of a LoRA adapter that was merged into `model`
    source: Source = field(default_factory=Source)
    default_kv_cache: KvCache = "fp16"  # an `xnnpack` program holds its own instead
    states: tuple[StateLayer, ...] = ()

    @property
    def parameters(self) -> int:
        return sum(matrix.rows * matrix.columns for matrix in self.matrices)

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.bytes for matrix in self.matrices)


def cache_groups_of(manifest: Manifest) -> dict[Layer, int]:
    return cache_groups([*manifest.cache, *manifest.states])


def resident_bytes(manifest: Manifest) -> int:
    """Of the weights that stay in memory. A per-layer table is paged in a row at a time."""
    return sum(matrix.bytes for matrix in manifest.matrices if matrix.name != LAYER_TABLE)
