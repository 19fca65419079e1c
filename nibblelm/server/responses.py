"""An answer of the Responses API: a list of items, and the events that build it up."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from itertools import count

import msgspec
from msgspec import Raw

from nibblelm.runtime.completion import Completion, Part
from nibblelm.runtime.model import Model, responder_of
from nibblelm.server.answer import Answer, Updates, data_event, new_id
from nibblelm.server.choices import Json, TokenBytes, spelt_function, spelt_logprobs
from nibblelm.server.driver import Update
from nibblelm.server.errors import ApiError
from nibblelm.server.planner import Plan
from nibblelm.server.visits import Visit
from nibblelm.text.reasoning import reasoning_tags
from nibblelm.text.tokenizer import Detokenizer
from nibblelm.text.tools.calls import ToolCall

Event = tuple[str, Json]  # its type after "response.", and its fields


class ResponsesAnswer(Answer):
    def __init__(self, model: Model, plan: Plan, visit: Visit) -> None:
        super().__init__(model, plan, visit)
        self._id = new_id("resp_")
        self._output = Output(model.token_bytes)
        self._numbers = count()

    async def whole(self, job: Updates) -> bytes:
        async for updates in self._follow(job):
            for update in updates:
                self._output.add(update)
        return await asyncio.to_thread(lambda: msgspec.json.encode(self._finished()))

    async def events(self, job: Updates) -> AsyncIterator[bytes]:
        for name in ("created", "in_progress"):
            yield self._event(f"response.{name}", {"response": self._response("in_progress")})
        try:
            async for updates in self._follow(job):
                events = [event for update in updates for event in self._output.add(update)]
                yield b"".join(self._event(f"response.{name}", fields) for name, fields in events)
        except ApiError as error:  # too late for a status
            failure = {"code": "server_error", "message": str(error)}
            yield self._event("error", failure | {"param": error.param})
            failed = self._response("failed") | {"error": failure}
            yield self._event("response.failed", {"response": failed})
        else:
            response = await asyncio.to_thread(self._finished)
            yield self._event(f"response.{response['status']}", {"response": response})

    def _event(self, kind: str, fields: Json) -> bytes:
        event = {"type": kind, "sequence_number": next(self._numbers), **fields}
        return f"event: {kind}\n".encode() + data_event(event)

    def _response(self, status: str) -> Json:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model.manifest.model,
            "status": status,
            "output": self._output.items,
            "store": False,
            **dict.fromkeys(["error", "incomplete_details", "previous_response_id", "usage"]),
            **{"tools": [], "tool_choice": "auto", **self._plan.repeated},
        }

    def _finished(self) -> Json:
        done, (read, cached, written) = self._completions[0], self._usage()
        is_cut = done.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
                "output_tokens": written,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens(done)},
                "total_tokens": read + written,
            },
        }

    def _reasoning_tokens(self, done: Completion) -> int:
        """Those up to the end of the closing tag."""
        if done.reasoning is None:
            return 0
        closing, tail = reasoning_tags(self._model.manifest.text).closing, ""
        detokenizer = Detokenizer(responder_of(self._model).tokenizer, starts_text=False)
        for number, token in enumerate(done.token_ids, 1):
            tail = tail[-len(closing) :] + detokenizer.push(token)
            if closing in tail:
                return number
        return len(done.token_ids)


class Output:
    """A thought or a message stays open until something else comes. A call comes whole."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self.items: list[Json] = []  # those that are done
        self._token_bytes = token_bytes
        self._open: Json | None = None
        self._pieces: list[str] = []  # of the open item's text
        self._logprobs: list[Raw] = []  # likewise, as JSON, which is several times smaller
        self._logprobs_sent = 0

    def add(self, update: Update) -> list[Event]:
        return list(self._events(update))

    def _events(self, update: Update) -> Iterator[Event]:
        entries = spelt_logprobs(update.logprobs or [], self._token_bytes)
        self._logprobs += [Raw(msgspec.json.encode(entry)) for entry in entries]
        for part in update.parts:
            yield from self._add_call(part) if isinstance(part, ToolCall) else self._add_text(part)
        if done := update.completion:
            if not (self.items or self._open):  # an empty reply is still a message
                yield from self._begin(is_reasoning=False)
            self._logprobs_sent = len(self._logprobs)
            if self._open and done.choices:
                self._open["choices"] = done.choices
            yield from self._end("incomplete" if done.finish_reason == "length" else "completed")

    def _add_text(self, part: Part) -> Iterator[Event]:
        if self._open is None or part.is_reasoning != self._is_thinking:
            yield from self._end()
            yield from self._begin(part.is_reasoning)
        self._pieces.append(part.text)
        unsent, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        yield self._text_event("delta", {"delta": part.text}, unsent)

    def _add_call(self, call: ToolCall) -> Iterator[Event]:
        yield from self._end()
        self._logprobs.clear()
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id}
        function, index = spelt_function(call), {"output_index": len(self.items)}
        place = index | {"item_id": item["id"]}
        begun = item | function | {"arguments": "", "status": "in_progress"}
        yield "output_item.added", index | {"item": begun}
        yield "function_call_arguments.delta", place | {"delta": function["arguments"]}
        yield "function_call_arguments.done", place | function
        self.items.append(item | function | {"status": "completed"})
        yield "output_item.done", index | {"item": self.items[-1]}

    def _begin(self, is_reasoning: bool) -> Iterator[Event]:
        if is_reasoning:
            self._open = {"id": new_id("rs_"), "type": "reasoning", "summary": []}
        else:
            self._open = {"id": new_id("msg_"), "type": "message", "role": "assistant"}
        item = self._open | {"content": [], "status": "in_progress"}
        yield "output_item.added", {"output_index": len(self.items), "item": item}
        yield "content_part.added", self._place | {"part": self._part("", [])}

    def _end(self, status: str = "completed") -> Iterator[Event]:
        if self._open is None:
            return
        logprobs = self._logprobs[: self._logprobs_sent]  # any others start the next item
        part = self._part("".join(self._pieces), logprobs)
        yield self._text_event("done", {"text": part["text"]}, logprobs)
        yield "content_part.done", self._place | {"part": part}
        item = self._open | {"content": [part], "status": status}
        yield "output_item.done", {"output_index": len(self.items), "item": item}
        self.items.append(item)
        del self._logprobs[: self._logprobs_sent]
        self._open, self._pieces, self._logprobs_sent = None, [], 0

    def _text_event(self, stage: str, fields: Json, logprobs: list[Raw]) -> Event:
        if self._is_thinking:
            return f"reasoning_text.{stage}", self._place | fields
        return f"output_text.{stage}", self._place | fields | {"logprobs": logprobs}

    def _part(self, text: str, logprobs: list[Raw]) -> Json:
        if self._is_thinking:
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    @property
    def _is_thinking(self) -> bool:
        return self._open is not None and self._open["type"] == "reasoning"

    @property
    def _place(self) -> Json:
        assert self._open is not None
        return {"item_id": self._open["id"], "output_index": len(self.items), "content_index": 0}
