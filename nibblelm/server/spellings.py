"""The fields of other servers and their clients, and what each comes to here.

A field that is neither in these tables nor in schemas.py is refused by name, since it might change
the answer. docs/clients.md lists them for users.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec

from nibblelm.server.inner_spellings import plain_item, plain_message, plain_tool
from nibblelm.server.limits import check_json_values

Fields = dict[str, Any]

# Objects whose fields count as the request's own: Ollama's, and one that the openai package unpacks
# but its imitators may not.
WRAPPERS = ("options", "extra_body")

# Whatever their value, these cannot change an answer.
WITHOUT_EFFECT = frozenset(
    [
        # OpenAI's. No model here was trained on a verbosity, and no prompt is ever truncated.
        *("metadata", "store", "service_tier", "prediction", "verbosity", "truncation"),
        *("prompt_cache_options", "prompt_cache_retention", "max_tool_calls", "client_metadata"),
        # vLLM's
        *("priority", "request_id", "stream_interval", "include_reasoning", "length_penalty"),
        *("spaces_between_special_tokens", "guided_decoding_backend", "early_stopping"),
        # llama.cpp's. The second line tunes samplers that are refused unless they are off.
        *("cache_prompt", "id_slot", "slot_id", "n_keep", "n_cache_reuse", "timings_per_token"),
        *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold", "dry_base"),
        *("dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
        *("return_progress", "sse_ping_interval"),
        # Ollama's, for loading a model
        *("keep_alive", "num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread"),
        *("use_mmap", "use_mlock", "numa", "low_vram", "main_gpu", "f16_kv"),
        # Open WebUI's own records, and those of gateways such as LiteLLM and OpenRouter
        *("id", "chat_id", "session_id", "parent_id", "model_item", "background_tasks"),
        *("features", "variables", "stream_response", "tool_servers", "tool_ids"),
        *("usage", "provider", "cache_control", "drop_params", "timeout", "extra_headers"),
    ]
)

# Unsupported, but clients spell out a value that asks for nothing. So does any empty value.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["echo", "background", "use_beam_search", "return_token_ids"], (False,)),
    **dict.fromkeys(["include_stop_str_in_output", "return_tokens_as_token_ids"], (False,)),
    **dict.fromkeys(["return_tokens", "post_sampling_probs", "safe_prompt"], (False,)),
    **dict.fromkeys(["raw", "enable_search", "no_stop_trim", "vocab_only"], (False,)),
    **dict.fromkeys(["skip_special_tokens", "penalize_nl", "penalize_newline"], (True,)),
    **dict.fromkeys(["separate_reasoning", "stream_reasoning"], (True,)),
    **dict.fromkeys(["best_of", "num_beams", "typical_p", "tfs_z"], (1,)),
    **dict.fromkeys(["min_tokens", "mirostat", "dynatemp_range", "xtc_probability"], (0,)),
    **dict.fromkeys(["dry_multiplier", "top_a", "n_probs", "min_keep", "top_logprobs"], (0,)),
    **dict.fromkeys(["truncate_prompt_tokens", "repeat_last_n"], (-1,)),
    "top_n_sigma": (-1, 0),
    "tool_choice": ("none", "auto"),
    "modalities": (["text"],),
    "reasoning_format": ("auto", "deepseek", "parsed"),
}

# They tune the repetition penalty, and so do nothing without one.
FOR_PENALTY = ("repeat_last_n", "penalize_nl", "penalize_newline")

# Standing settings that clients also send with raw text, which has no template for them to change.
FOR_CHATS = (
    *("reasoning_effort", "reasoning", "think", "thinking", "enable_thinking"),
    *("chat_template_kwargs", "parallel_tool_calls", "raw"),
)

SYNONYMS = {
    **dict.fromkeys(["max_output_tokens", "max_new_tokens", "n_predict"], "max_tokens"),
    "num_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
    "stop_sequences": "stop",
    "random_seed": "seed",
    "n_cmpl": "n",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "function_call": "tool_choice",
}


def _guided_json(value: Any) -> Fields:
    if isinstance(value, str):
        check_json_values(value.encode(), "guided_json")
        value = msgspec.json.decode(value)
    return {"json_schema": value}


def _structured_outputs(value: Any) -> Fields | None:
    match _without_nulls(value):
        case {"json": schema, **others} if not any(others.values()):
            return _guided_json(schema)
        case {"regex": pattern, **others} if not any(others.values()):
            return {"regex": pattern}
        case {"choice": labels, **others} if not any(others.values()):
            return {"choices": labels}
        case {"json_object": True, **others} if not any(others.values()):
            return _format("json")
    return None


def _format(value: Any) -> Fields:
    return {"json_schema": {"type": "object"} if value == "json" else value}


def _text(value: Any) -> Fields | None:
    match _without_nulls(value):
        case dict(text) if text.keys() <= {"format", "verbosity"}:
            return {"response_format": text.get("format")}
    return None


def _reasoning(value: Any) -> Fields | None:
    """Thoughts come back whole, whatever summary is asked for. A budget for them is refused."""
    match _without_nulls(value):
        case bool(enabled):
            return {"enable_thinking": enabled}
        case str(effort):
            return {"reasoning_effort": effort}
        case {"type": "disabled"} | {"enabled": False}:
            return {"enable_thinking": False}
        case {"max_tokens": _} | {"budget_tokens": _}:
            return None
        case {"type": "enabled"}:
            return {"enable_thinking": True}
        case dict(asked):
            return {
                "reasoning_effort": asked.get("effort"),
                "enable_thinking": asked.get("enabled"),
            }
    return None


def _logit_bias(value: Any) -> Fields:
    """llama.cpp has a list of pairs, in which false bans a token."""
    if isinstance(value, list):
        value = {str(token): -100 if bias is False else bias for token, bias in value}
    return {"logit_bias": value}


def _each(name: str, plain: Callable[[Any], Any], value: Any) -> Fields:
    return {name: list(map(plain, value)) if isinstance(value, list) else value}


def _without_nulls(value: Any) -> Any:
    is_object = isinstance(value, dict)
    return {key: it for key, it in value.items() if it is not None} if is_object else value


# Each gives the fields that a value stands for, or None if it cannot be honoured.
REWRITES: dict[str, Callable[[Any], Fields | None]] = {
    "guided_json": _guided_json,
    "structured_outputs": _structured_outputs,
    "format": _format,
    "text": _text,
    **dict.fromkeys(["reasoning", "think", "thinking"], _reasoning),
    "logit_bias": _logit_bias,
    "messages": partial(_each, "messages", plain_message),
    "input": partial(_each, "input", plain_item),
    **{name: partial(_each, name, plain_tool) for name in ("tools", "functions")},
}
