"""What a request may hold. A field that is not named here is refused by name."""

import re
from hashlib import sha256
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from nibblelm.options import MAX_LOGPROBS
from nibblelm.server.errors import ApiError
from nibblelm.server.limits import MAX_CHOICES, MAX_STOPS, check_json_values

# Labels and hints, which cannot change an answer.
WITHOUT_EFFECT = frozenset(
    {"metadata", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention"}
)
# Unsupported, but clients often spell out the value that asks for nothing.
NEUTRAL = {"best_of": 1, "echo": False, "suffix": "", "store": False, "modalities": ["text"]}

Count = Annotated[int, Meta(ge=0)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Meta(min_length=1, max_length=1000)]


class Closed(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class TextPart(Closed, frozen=True, tag="text"):
    text: str
    prompt_cache_breakpoint: Any = None  # every prefix is cached anyway


class RefusalPart(Closed, frozen=True, tag="refusal"):
    refusal: str


Content = str | list[TextPart | RefusalPart]


class Call(Struct, frozen=True):
    name: str
    arguments: str


class ToolCall(Struct, frozen=True, tag="function"):
    id: str
    function: Call


class Message(Closed, frozen=True, tag_field="role"):
    """Templates splice the role into their markers, so it is never free text."""


class UserMessage(Message, frozen=True, tag="user"):
    content: Content
    name: str | None = None


class SystemMessage(UserMessage, frozen=True, tag="system"):
    pass


class DeveloperMessage(SystemMessage, frozen=True, tag="developer"):
    pass


class AssistantMessage(Message, frozen=True, tag="assistant", forbid_unknown_fields=False):
    """Clients send replies back with their own notes added, such as `parsed`."""

    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    audio: None = None
    function_call: None = None


class ToolMessage(Message, frozen=True, tag="tool"):
    content: Content
    tool_call_id: str
    name: str | None = None


AnyMessage = SystemMessage | DeveloperMessage | UserMessage | AssistantMessage | ToolMessage


class Function(Closed, frozen=True):
    name: Annotated[str, Meta(pattern=r"\A[\w.-]{1,128}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Closed, frozen=True, tag="function"):
    function: Function


class JsonSchema(Closed, frozen=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always obeyed


class TextFormat(Closed, frozen=True, tag="text"):
    pass


class ObjectFormat(Closed, frozen=True, tag="json_object"):
    pass


class SchemaFormat(Closed, frozen=True, tag="json_schema"):
    json_schema: JsonSchema


class StreamOptions(Closed, frozen=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Request(Closed, frozen=True, kw_only=True):
    """What both routes take. The runtime checks the ranges of its own options."""

    model: str | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    response_format: TextFormat | ObjectFormat | SchemaFormat | None = None
    user: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    # Not OpenAI's, but other local servers have them under these names.
    cache_salt: Any = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool | None = None

    @property
    def salt(self) -> bytes:
        """Requests share cached prefixes only if they agree in this."""
        names = self.user, self.safety_identifier, self.prompt_cache_key, self.cache_salt
        return sha256(msgspec.json.encode(names)).digest()


class ChatRequest(Request, frozen=True, kw_only=True):
    messages: Annotated[list[AnyMessage], Meta(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[Tool] = msgspec.field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)


class TextRequest(Request, frozen=True, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopCount | None = None


R = TypeVar("R", bound=Request)


def parse(body: bytes, kind: type[R]) -> R:
    check_json_values(body)
    try:
        given = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ApiError(f"The body must be one JSON object, in UTF-8. {error}.") from None
    fields = {
        name: _whole(value)
        for name, value in given.items()
        if value not in (None, NEUTRAL.get(name)) and name not in WITHOUT_EFFECT
    }
    for name in fields:
        if name not in kind.__struct_fields__:
            message = f"This server does not support {name!r}. Leave it out."
            raise ApiError(message, name, code="unsupported_parameter")
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        missing = re.search(r"field `(\w+)`", problem)
        param = place.removesuffix("`") or (missing[1] if missing else None)
        raise ApiError(f"{param}: {problem}.", param) from None


def _whole(value: Any, depth: int = 2) -> Any:
    """JSON has one kind of number, so 8.0 is 8: in a field, or in a list of lists of token ids."""
    if isinstance(value, list) and depth:
        return [_whole(item, depth - 1) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
