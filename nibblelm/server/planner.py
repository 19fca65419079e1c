"""From a request to replies that are ready to start. All that can be refused is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from nibblelm.errors import NibbleError, OptionError, PromptTooLongError
from nibblelm.options import CONSTRAINTS
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.model import Model, responder_of
from nibblelm.runtime.reply import Reply
from nibblelm.server import schemas
from nibblelm.server.errors import ApiError
from nibblelm.server.limits import SMALL_BODY_BYTES, check_replies
from nibblelm.server.messages import template_messages
from nibblelm.server.schemas import ChatRequest, Request, TextRequest

TEXT_MAX_TOKENS = 16  # OpenAI's default: raw text has no end of turn to wait for

_SAME_NAME = (
    *("temperature", "top_k", "top_p", "min_p", "stop", "ignore_eos", "logit_bias"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_FIELD_OF = {"json_schema": "response_format", "tools": "tools", "tool_choice": "tool_choice"}


@dataclass(frozen=True)
class Plan:
    """All that is kept of a request while it runs. Its parsed body may be many times larger."""

    replies: list[Reply]  # `n` for each prompt
    n: int
    is_chat: bool
    is_stream: bool
    streams_usage: bool


def is_costly(body: bytes, kind: type[Request]) -> bool:
    """Whether planning may take long: for a large prompt, or a schema to compile."""
    if len(body) > SMALL_BODY_BYTES:
        return True
    request = schemas.parse(body, kind)
    has_tools = isinstance(request, ChatRequest) and bool(request.tools)
    return has_tools or isinstance(request.response_format, schemas.SchemaFormat)


class Planner:
    """Tokenizes, renders templates and compiles schemas, so it is called off the event loop."""

    def __init__(self, model: Model, defaults: Mapping[str, Any]) -> None:
        self._model = model
        self._responder = responder_of(model)
        self._defaults = {**model.manifest.text.sampling, **defaults}
        self._template_args = self._defaults.pop("template_args", {})

    def plan(self, body: bytes, kind: type[Request]) -> Plan:
        request = schemas.parse(body, kind)
        prompt_field = "messages" if kind is ChatRequest else "prompt"
        try:
            if isinstance(request, ChatRequest):
                return self._chat(request)
            assert isinstance(request, TextRequest)
            return self._text(request)
        except ApiError:
            raise
        except PromptTooLongError as error:
            raise ApiError(str(error), prompt_field, code="context_length_exceeded") from None
        except OptionError as error:
            raise _naming_field(error) from None
        except NibbleError as error:
            raise ApiError(str(error), prompt_field) from None
        except RecursionError:
            raise ApiError("The request is nested too deeply.") from None

    def _chat(self, request: ChatRequest) -> Plan:
        options = {"max_new_tokens": None} | self._options(request)
        if request.max_completion_tokens is not None:
            options["max_new_tokens"] = request.max_completion_tokens
        if request.logprobs:
            options["logprobs"] = request.top_logprobs
        elif request.top_logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")

        messages = template_messages(request.messages)
        arguments = options["template_args"] = self._template_args | request.chat_template_kwargs
        options["tools"] = msgspec.to_builtins(request.tools)
        options["tool_choice"] = msgspec.to_builtins(request.tool_choice)
        options["parallel_tool_calls"] = request.parallel_tool_calls
        if request.tools and (schema := options.get("json_schema")) is not None:
            # Tried alone first, or `tools` would get the blame for it.
            self._responder.make_replies([0], {"json_schema": schema}, 1, CacheScope(request.salt))
        self._check_names(messages, arguments)
        return self._plan(request, [messages], options)

    def _text(self, request: TextRequest) -> Plan:
        options = self._options(request)
        has_end = any(options.get(name) is not None for name in CONSTRAINTS)
        options.setdefault("max_new_tokens", None if has_end else TEXT_MAX_TOKENS)
        options["logprobs"] = request.logprobs
        prompt = request.prompt
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        prompts: Sequence[Any] = [prompt] if is_single else prompt
        return self._plan(request, prompts, options)

    def _options(self, request: Request) -> dict[str, Any]:
        given = {name: getattr(request, name) for name in _SAME_NAME}
        given["max_new_tokens"] = request.max_tokens
        given["seed"] = None if request.seed is None else request.seed % 2**64
        options = self._defaults | {name: it for name, it in given.items() if it is not None}
        match request.response_format:
            case schemas.SchemaFormat(json_schema=wrapper):
                return _constrained(options, json_schema=wrapper.schema)
            case schemas.ObjectFormat():
                return _constrained(options, json_schema={"type": "object"})
            case schemas.TextFormat():
                return _constrained(options)
        return options

    def _plan(self, request: Request, prompts: Sequence[Any], options: dict[str, Any]) -> Plan:
        n, asked, context = request.n, options["max_new_tokens"], self._model.context
        tokens = context if asked is None else min(asked, context)
        biases = len(options.get("logit_bias") or ())
        check_replies(len(prompts) * n, tokens, options.get("logprobs"), biases)
        scope = CacheScope(request.salt)
        return Plan(
            [
                reply
                for it in prompts
                for reply in self._responder.make_replies(it, options, n, scope)
            ],
            n,
            is_chat=isinstance(request, ChatRequest),
            is_stream=request.stream,
            streams_usage=bool(request.stream_options.include_usage),
        )

    def _check_names(self, messages: list[dict[str, Any]], arguments: dict[str, Any]) -> None:
        """A speaker's name should change the prompt. A tool's only repeats its call's."""
        nameless = [
            {key: value for key, value in it.items() if key != "name" or it["role"] == "tool"}
            for it in messages
        ]
        ids = self._model.prompt_ids
        if nameless != messages and ids(nameless, arguments) == ids(messages, arguments):
            message = "This model's chat template ignores a message's 'name'. Leave it out."
            raise ApiError(message, "messages", code="unsupported_parameter")


def _constrained(options: dict[str, Any], **constraint: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in CONSTRAINTS} | constraint


def _naming_field(error: OptionError) -> ApiError:
    """The runtime's message starts with its own name for the option."""
    option, _, problem = str(error).partition(" ")
    if option not in _SAME_NAME and option not in _FIELD_OF:
        return ApiError(str(error))
    field = _FIELD_OF.get(option, option)
    return ApiError(f"{field} {problem}", field)
