"""A request's fields as the runtime's options."""

from collections.abc import Collection
from typing import Any

from nibblelm.server.errors import ApiError
from nibblelm.server.schemas import ChatRequest, Function, Request, TurnRequest

Json = dict[str, Any]

_MODES = ("auto", "none", "required", "any")
_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "ignore_eos", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def sampling_options(request: Request, stop_ids: Collection[int]) -> Json:
    """Only those that the request gives. `stop_ids` are the model's own."""
    options = {name: it for name in _SAME_NAME if (it := getattr(request, name)) is not None}
    for limit in (request.max_tokens, request.max_completion_tokens):  # the second wins
        if limit is not None:
            options["max_new_tokens"] = None if limit < 0 else limit
    if request.stop is not None:
        stops = [request.stop] if isinstance(request.stop, str) else request.stop
        options["stop"] = [stop for stop in stops if stop]
    # Other servers say "none" with -1.
    if request.seed is not None:
        options["seed"] = None if request.seed == -1 else request.seed % 2**64
    if request.top_k == -1:
        options["top_k"] = 0
    if not request.do_sample:
        options["temperature"] = 0
    if not set(request.stop_token_ids) <= set(() if request.ignore_eos else stop_ids):
        message = "stop_token_ids can hold only those that end a reply anyway. Give text as `stop`."
        raise ApiError(message, "stop_token_ids", code="unsupported_parameter")
    return options


def constraints(request: Request) -> dict[str, Json]:
    """Each that the request gives, by its field."""
    given = {name: getattr(request, name) for name in ("json_schema", "regex", "choices")}
    found = {name: {name: value} for name, value in given.items() if value is not None}
    if request.response_format and (schema := request.response_format.constraint) is not None:
        # A bare json_object says no more than a schema beside it does.
        is_implied = schema in ({"type": "object"}, request.json_schema) and "json_schema" in found
        found |= {} if is_implied else {"response_format": {"json_schema": schema}}
    return found


def thinking_arguments(request: TurnRequest) -> Json:
    """Under the names that templates read. One that reads neither is not changed by them."""
    effort, arguments = request.reasoning_effort, dict[str, Any]()
    if effort is not None:
        arguments["enable_thinking"] = effort != "none"
    if effort not in (None, "none"):
        arguments["reasoning_effort"] = effort
    if request.enable_thinking is not None:
        arguments["enable_thinking"] = request.enable_thinking
    return arguments


def tool_options(request: TurnRequest) -> Json:
    tools = list(map(plain_function, request.tools))
    choice, may_repeat = request.tool_choice, request.parallel_tool_calls
    if isinstance(request, ChatRequest) and request.functions:
        if tools:
            raise ApiError("Give functions or tools, not both.", "functions")
        tools, may_repeat = list(map(plain_function, request.functions)), False
    match choice:
        case {"type": "allowed_tools", **fields}:
            tools, choice = _allowed(tools, fields.get("allowed_tools", fields))
        case {"type": str(mode)} if mode in _MODES:
            choice = mode
        case str(name) if name not in _MODES and any(tool["name"] == name for tool in tools):
            choice = {"name": name}
    choice = "required" if choice == "any" else choice
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": may_repeat}


def plain_function(function: Function) -> Json:
    return {it: getattr(function, it) for it in ("name", "description", "parameters", "strict")}


def _allowed(tools: list[Json], choice: Any) -> tuple[list[Json], str]:
    try:
        names = {tool.get("function", tool)["name"] for tool in choice["tools"]}
        return [tool for tool in tools if tool["name"] in names], choice["mode"]
    except (AttributeError, KeyError, TypeError):
        message = "tool_choice of the type allowed_tools needs a mode, and tools with names."
        raise ApiError(message, "tool_choice") from None
