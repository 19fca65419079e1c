"""From a request to replies that are ready to start. All that can be refused is refused here."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec

from nibblelm.errors import (
    DroppedMessageError,
    NibbleError,
    OptionError,
    PromptTooLongError,
    RefusedMessagesError,
    known_tokens,
)
from nibblelm.options import CONSTRAINTS
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.model import Model, responder_of
from nibblelm.runtime.reply import Reply
from nibblelm.server.echo import Echo, echo_of
from nibblelm.server.errors import ApiError
from nibblelm.server.limits import MAX_REPEATED_BYTES, SMALL_BODY_BYTES, check_replies
from nibblelm.server.messages import input_messages, template_messages, with_speakers_in_text
from nibblelm.server.options import (
    constraints,
    plain_function,
    sampling_options,
    thinking_arguments,
    tool_options,
)
from nibblelm.server.parsing import Names, parse
from nibblelm.server.schemas import (
    ChatRequest,
    Message,
    Request,
    ResponsesRequest,
    TextRequest,
    TurnRequest,
)
from nibblelm.server.settings import Settings
from nibblelm.text.roles import plainer_chats

TEXT_MAX_TOKENS = 16  # OpenAI's default: raw text has no end of turn to wait for


@dataclass(frozen=True)
class Plan:
    """All that is kept of a request while it runs. Its parsed body may be many times larger."""

    replies: list[Reply]  # `n` for each prompt
    n: int
    is_stream: bool
    streams_usage: bool
    echoes: list[Echo] = field(default_factory=list)  # one for each prompt, if asked for
    has_functions: bool = False  # so a call is answered in that older form
    repeated: dict[str, msgspec.Raw] = field(default_factory=dict)  # by the Responses API


def is_costly(body: bytes, kind: type[Request]) -> bool:
    """Whether planning may take long: for a large prompt, or a constraint to compile."""
    if len(body) > SMALL_BODY_BYTES:
        return True
    request, _ = parse(body, kind)
    has_tools = any(getattr(request, name, None) for name in ("tools", "functions"))
    return has_tools or bool(constraints(request))


class Planner:
    """Tokenizes, renders templates and compiles schemas, so it is called off the event loop."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._responder = responder_of(model)
        self._system = settings.system
        self._defaults = {**model.manifest.text.sampling, **settings.defaults}
        self._template_args = self._defaults.pop("template_args", {})

    def plan(self, body: bytes, kind: type[Request]) -> Plan:
        request, names = parse(body, kind)
        prompt_field = next(name for name in ("messages", "input", "prompt") if name in names)
        names["messages"] = prompt_field
        try:
            options = self._options(request, names)
            if isinstance(request, ChatRequest):
                plan = self._turn(request, request.messages, options)
                return replace(plan, has_functions=bool(request.functions))
            if isinstance(request, ResponsesRequest):
                plan = self._turn(request, input_messages(request), options)
                return replace(plan, repeated=_repeated(request))
            assert isinstance(request, TextRequest)
            return self._text(request, options)
        except ApiError as error:
            error.param = names.get(error.param or "", error.param)
            raise
        except PromptTooLongError as error:
            counts = {"prompt_tokens": known_tokens(error), "context": error.context}
            code = "context_length_exceeded"
            raise ApiError(str(error), prompt_field, code=code, details=counts) from None
        except OptionError as error:
            raise _naming_field(error, names) from None
        except NibbleError as error:
            raise ApiError(str(error), prompt_field) from None

    def _options(self, request: Request, names: Names) -> dict[str, Any]:
        """Adds to `names` the fields that options came from, where the two are not alike."""
        options = self._defaults | sampling_options(request, self._model.manifest.text.stop_ids)
        asked = constraints(request)
        if len(asked) > 1:
            first, second, *_ = map(names.get, asked)
            raise ApiError(f"Give {first} or {second}, not both.", second)
        if asked or request.response_format:  # even plain text replaces the operator's constraint
            options = {name: it for name, it in options.items() if name not in CONSTRAINTS}
        if "response_format" in asked:
            names["json_schema"] = names["response_format"]
        if isinstance(request, ChatRequest) and request.functions:
            names["tools"] = "functions"
        return options | next(iter(asked.values()), {})

    def _turn(self, request: TurnRequest, said: list[Message], options: dict[str, Any]) -> Plan:
        options = {"max_new_tokens": None, **options, **tool_options(request)}
        options["logprobs"] = _alternatives(request)
        options["continue_final_message"] = _continues(request, said)
        # A label is scored at once, whatever effort a client asks for as a rule.
        thinking = {} if options.get("choices") else thinking_arguments(request)
        options["template_args"] = self._template_args | thinking | request.chat_template_kwargs
        messages = template_messages(said)
        if self._system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self._system})
        named_in_text = with_speakers_in_text(messages)
        is_as_given = named_in_text == messages or self._template_reads_names
        try:
            return self._plan(request, [messages if is_as_given else named_in_text], options)
        except (RefusedMessagesError, DroppedMessageError):
            # OpenAI takes roles in any order, and its clients know nothing of templates.
            for chat in plainer_chats(named_in_text):
                with suppress(RefusedMessagesError, DroppedMessageError):
                    return self._plan(request, [chat], options)
            raise

    def _text(self, request: TextRequest, options: dict[str, Any]) -> Plan:
        has_end = any(options.get(name) is not None for name in CONSTRAINTS)
        options.setdefault("max_new_tokens", None if has_end else TEXT_MAX_TOKENS)
        options["logprobs"] = None if request.logprobs is False else int(request.logprobs)
        prompt = request.prompt
        is_single = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
        prompts: Sequence[Any] = [prompt] if is_single else prompt
        if not request.echo:
            return self._plan(request, prompts, options)
        options["prompt_logprobs"] = options["logprobs"] is not None
        self._check_size(len(prompts) * request.n, options)  # before any prompt is tokenized
        ids = list(map(self._responder.prompts.encode, prompts))
        plan = self._plan(request, ids, options, echoed=max(map(len, ids)))
        tokenizer = self._responder.tokenizer
        return replace(
            plan, echoes=[echo_of(*it, tokenizer) for it in zip(prompts, ids, strict=True)]
        )

    def _plan(
        self, request: Request, prompts: Sequence[Any], options: dict[str, Any], echoed: int = 0
    ) -> Plan:
        self._check_size(len(prompts) * request.n, options, echoed)
        make, scope = self._responder.make_replies, CacheScope(request.salt)
        return Plan(
            [reply for prompt in prompts for reply in make(prompt, options, request.n, scope)],
            request.n,
            is_stream=request.stream,
            streams_usage=bool(request.stream_options.include_usage),
        )

    def _check_size(self, choices: int, options: dict[str, Any], echoed: int = 0) -> None:
        asked, context = options["max_new_tokens"], self._model.context
        tokens = context if asked is None else min(echoed + asked, context)
        biases, labels = (len(options.get(name) or ()) for name in ("logit_bias", "choices"))
        check_replies(choices, tokens, options["logprobs"], biases, labels)

    @cached_property
    def _template_reads_names(self) -> bool:
        nameless = {"role": "user", "content": "Hi"}
        ids, arguments = self._model.prompt_ids, self._template_args
        return ids([nameless], arguments) != ids([nameless | {"name": "Ada"}], arguments)


def _alternatives(request: TurnRequest) -> int | None:
    """How many to give with each token's log-probability, or None for no log-probabilities."""
    if isinstance(request, ResponsesRequest) and (
        request.top_logprobs or "message.output_text.logprobs" in request.include
    ):
        return request.top_logprobs
    if request.logprobs:  # some clients give the count here, as for a text completion
        return request.top_logprobs or (0 if request.logprobs is True else request.logprobs)
    if request.top_logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return None


def _continues(request: TurnRequest, said: list[Message]) -> bool:
    continues = request.continue_final_message or any(it.prefix or it.partial for it in said[-1:])
    if request.add_generation_prompt is continues:
        message = "add_generation_prompt must be the opposite of continue_final_message."
        raise ApiError(message, "add_generation_prompt")
    return continues


def _repeated(request: ResponsesRequest) -> dict[str, msgspec.Raw]:
    """Held while the request waits, so as JSON, and only if that is small."""
    same = ("instructions", "metadata", "temperature", "top_p", "tool_choice")
    fields = {name: getattr(request, name) for name in (*same, "parallel_tool_calls")}
    fields["max_output_tokens"] = request.max_tokens
    fields["tools"] = [{"type": "function", **plain_function(tool)} for tool in request.tools]
    encoded = {name: msgspec.json.encode(value) for name, value in fields.items()}
    return {name: msgspec.Raw(it) for name, it in encoded.items() if len(it) <= MAX_REPEATED_BYTES}


def _naming_field(error: OptionError, names: Names) -> ApiError:
    """The runtime's message starts with its own name for the option."""
    option, _, problem = str(error).partition(" ")
    if option not in names:
        return ApiError(str(error))
    return ApiError(f"{names[option]} {problem}", names[option])
