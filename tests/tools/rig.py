"""The runtime around a model that writes what it is told to, with a token for every marker."""

import os
from collections import Counter
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from nibblelm.artifact.manifest import TextConfig
from nibblelm.options import Options
from nibblelm.runtime.engine.prefix_cache import common_length
from nibblelm.runtime.responder import Responder
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.reasoning import Phase
from nibblelm.text.tokenizer import open_tokenizer
from nibblelm.text.tools.caller import ToolCaller
from tests.tools.templates import TEMPLATES

# CONTRIBUTING.md says how to hold the tests to real templates as well.
REAL = filter(None, os.environ.get("NIBBLELM_TEST_TEMPLATES", "").split(":"))
SOURCES = TEMPLATES | {Path(path).name: Path(path).read_text() for path in REAL}
ENDS = [
    "<|im_end|>",
    "</s>",
    "<|eot_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
]
MARKERS = [
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    *("<|tool_call|>", "<|/tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>"),
    *("<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>", "<|eom_id|>"),
    *("<start_function_call>", "<end_function_call>", "<escape>", "<start_function_response>"),
]
CONTROLS = [*ENDS, *MARKERS, "<s>", "<|im_start|>", "<|channel>"]
HELLO = [{"role": "user", "content": "Hello"}]


class Rig:
    def __init__(self, source, shows_markers):
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.plain = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
        self.plain.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        self.plain.decoder = decoders.ByteLevel()
        self.plain.add_special_tokens(CONTROLS)
        self.ids = {it: self.plain.token_to_id(it) for it in CONTROLS}
        shown = tuple(self.ids[it] for it in MARKERS if shows_markers)
        self.tokenizer = open_tokenizer("huggingface", self.plain.to_str().encode(), shown)
        self.stops, self.size = tuple(self.ids[it] for it in ENDS), self.plain.get_vocab_size()
        specials = {"bos_token": "<s>", "eos_token": "</s>"}
        config = TextConfig("huggingface", None, self.stops, source, specials, shown_ids=shown)
        prompts = PromptEncoder(self.tokenizer, config, self.size, context=50_000)
        self.engine = SimpleNamespace(takes_snapshots=False, saves_states=False, seconds=Counter())
        manifest = SimpleNamespace(text=config, vocab_size=self.size)
        tools = ToolCaller(prompts, self.tokenizer, config)
        self.responder = Responder(manifest, 50_000, self.tokenizer, prompts, self.engine, tools)

    def prompt_ids(self, chat, **options):
        turn = self.responder.tools.turn(chat, Options(**options))
        return turn.encoder.encode(turn.prompt, turn.options.template_args)

    def prompt(self, chat, **options):
        return self.plain.decode(self.prompt_ids(chat, **options), skip_special_tokens=False)

    def rendered(self, message, tools):
        """The tokens that the template gives an assistant's message."""
        asked = self.prompt_ids(HELLO, tools=tools)
        arguments = {"add_generation_prompt": False}
        whole = self.prompt_ids([*HELLO, message], tools=tools, template_args=arguments)
        return whole[common_length(asked, whole) :]

    def reply(self, script, **options):
        """The parts and the completion, if the model writes these tokens, or this text."""
        tokens = self.tokenizer.encode(script) if isinstance(script, str) else script

        def submit(request):
            request.tokens += tokens
            request.finished = True

        self.engine.submit = submit
        reply = self.responder.make_reply(HELLO, options)
        reply.start()
        return reply.read(), reply.completion

    def follower(self, **options):
        """A function from a reply's tokens so far to the set of those that may come next."""
        turn, compiler = (
            self.responder.tools.turn(HELLO, Options(**options)),
            self.responder.constraints(),
        )
        mask = turn.constraint(lambda it: compiler.compile(it, Phase.START, True)).masker(0)

        def allowed(tokens):
            logits = np.zeros(self.size, np.float32)
            mask(logits.data, tokens)
            return set(np.flatnonzero(logits == 0).tolist())

        return allowed

    def allows(self, script, **options):
        """Whether the constraint lets the model write this, and then stop."""
        tokens = self.tokenizer.encode(script) if isinstance(script, str) else script
        ends = {*self.stops, self.ids["<|tool_response>"]}
        end = next((at for at, token in enumerate(tokens) if token in ends), len(tokens))
        tokens, allowed = [*tokens[:end], self.stops[0]], self.follower(**options)
        return all(token in allowed(tokens[:at]) for at, token in enumerate(tokens))


@cache
def rig_of(name, shows_markers=False):
    return Rig(SOURCES[name], shows_markers)


def tool(name, required=(), **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    return {"name": name, "description": f"Does {name}.", "parameters": parameters}
