"""What a request to each route may hold, once spellings.py has put it in the server's own words."""

from hashlib import sha256
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from nibblelm.options import MAX_LOGPROBS
from nibblelm.server.limits import MAX_CHOICES, MAX_STOPS

TokenLimit = Annotated[int, Meta(ge=-2)]  # llama.cpp and Ollama have -1 and -2 for none
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=1000)]


class Annotatable(Struct, frozen=True, kw_only=True):
    """Clients add their own notes, such as `id` and `cache_control`, which no template reads."""


class Closed(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class TextPart(Annotatable, frozen=True):
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"] = "text"
    text: str | None = None
    refusal: str | None = None

    def __post_init__(self) -> None:
        if self.text is None and self.refusal is None:
            raise ValueError("Object missing required field `text`")


Content = str | list[str | TextPart]


class Call(Annotatable, frozen=True):
    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Annotatable, frozen=True):
    function: Call
    type: Literal["function"] | None = None
    id: str | None = None


class Message(Annotatable, frozen=True):
    # Templates splice the role into their markers, so it is never free text.
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None  # vLLM's name for it, and Ollama's
    tool_calls: list[ToolCall] | None = None
    function_call: Call | None = None
    tool_call_id: str | None = None
    # Mistral's and Moonshot's ways to say continue_final_message:
    prefix: bool | None = None
    partial: bool | None = None
    # These are not notes, and so may not be ignored.
    audio: None = None
    images: Annotated[list[Any], Meta(max_length=0)] | None = None

    def __post_init__(self) -> None:
        if self.content is None and self.role in ("system", "developer", "user"):
            raise ValueError("Object missing required field `content`")


class Function(Annotatable, frozen=True):
    type: Literal["function"] | None = None
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class JsonSchema(Closed, frozen=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always obeyed


class Format(JsonSchema, frozen=True, kw_only=True):
    """The chat API has a schema under `json_schema`. Responses and llama.cpp put it by `type`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def __post_init__(self) -> None:
        if self.type == "json_schema" and self.constraint is None:
            raise ValueError("Object missing required field `schema`")

    @property
    def constraint(self) -> dict[str, Any] | None:
        schema = None if self.type == "text" else (self.json_schema or self).schema
        return {"type": "object"} if schema is None and self.type == "json_object" else schema


class StreamOptions(Annotatable, frozen=True):
    include_usage: bool | None = None


class Request(Closed, frozen=True, kw_only=True):
    """What every route takes. The runtime checks the ranges of its own options."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: Format | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # Not OpenAI's, but other local servers have most of them under these names.
    cache_salt: Any = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None
    do_sample: bool = True
    stop_token_ids: list[int] = []
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = None

    @property
    def salt(self) -> bytes:
        """Requests share cached prefixes only if they agree in this."""
        names = self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt
        return sha256(msgspec.json.encode(names)).digest()


class TextRequest(Request, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopCount | bool = False
    echo: bool = False


class TurnRequest(Request, frozen=True, kw_only=True):
    """What the two routes share that ask for an assistant's turn."""

    logprobs: TopCount | bool = False
    top_logprobs: TopCount = 0
    tools: list[Function] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Meta(pattern=r"\A[a-z]{1,16}\Z")] | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None


class ChatRequest(TurnRequest, frozen=True, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    functions: list[Function] = []  # OpenAI's first form of `tools`


class Item(Annotatable, frozen=True):
    """A message, a call, its result or a thought, in the input of the Responses API."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | dict[str, Any] | None = None
    output: Content | None = None

    def __post_init__(self) -> None:
        if self.type == "item_reference":
            raise ValueError(
                "This server stores nothing. Send the item itself, with `store: false`"
            )
        if (kind := self.type or "message") not in _ITEM_FIELDS:
            raise ValueError(f"The type must be one of {', '.join(_ITEM_FIELDS)}")
        for field in _ITEM_FIELDS[kind]:
            if getattr(self, field) is None:
                raise ValueError(f"Object missing required field `{field}`")


_ITEM_FIELDS = {  # those that each type must have
    "message": ("role", "content"),
    "function_call": ("name",),
    "function_call_output": ("output",),
    "reasoning": (),
}


class ResponsesRequest(TurnRequest, frozen=True, kw_only=True):
    input: str | Annotated[list[Item], Meta(min_length=1)]
    n: Literal[1] = 1
    instructions: str | None = None
    include: list[str] = []
    metadata: Any = None  # only to be repeated in the answer


ROUTES: dict[str, type[Request]] = {
    "/v1/chat/completions": ChatRequest,
    "/v1/completions": TextRequest,
    "/v1/responses": ResponsesRequest,
}
