"""The ways in which models write tool calls."""

from dataclasses import replace

from nibblelm.text.tools.formats.format import Format, WritableFormat
from nibblelm.text.tools.formats.gemma_calls import GemmaCalls
from nibblelm.text.tools.formats.json_calls import JsonCalls, NamedJsonCalls
from nibblelm.text.tools.formats.python_calls import PythonCalls
from nibblelm.text.tools.formats.xml_calls import XmlCalls

HERMES = JsonCalls("<tool_call>", "</tool_call>", padding="\n")
QWEN_XML = XmlCalls("<tool_call>", "</tool_call>", padding="\n")
LLAMA = JsonCalls("<|python_tag|>", is_bare=True, key="parameters", endings=("<|eom_id|>",))
MISTRAL_LIST = JsonCalls("[TOOL_CALLS]", padding=" ", is_list=True)
MISTRAL_NAMED = NamedJsonCalls("[TOOL_CALLS]")
GRANITE = JsonCalls("<|tool_call|>", is_list=True, other_openings=("<tool_call>",))
PHI = JsonCalls("<|tool_call|>", "<|/tool_call|>", is_list=True)
LFM = PythonCalls("<|tool_call_start|>", "<|tool_call_end|>", is_list=True)
GEMMA = GemmaCalls("<|tool_call>", "<tool_call|>", endings=("<|tool_response>",))
FUNCTION_GEMMA = GemmaCalls(
    "<start_function_call>",
    "<end_function_call>",
    endings=("<start_function_response>",),
    quote="<escape>",
)
# For a template without tools. SmolLM2 was trained on this one, though its template is silent.
GENERIC = JsonCalls("<tool_call>", "</tool_call>", is_list=True)

# A template that writes calls has the first of these that reads one back.
FORMATS: tuple[Format, ...] = (
    *(HERMES, QWEN_XML, LLAMA, MISTRAL_LIST, MISTRAL_NAMED, PHI, GRANITE, GEMMA, FUNCTION_GEMMA),
    *(replace(LFM, raw_quote=quote) for quote in ("", "'", '"')),
)
# One that only lists the tools is known by a piece of that list.
BY_HINT: dict[str, WritableFormat] = {
    "<|/tool|>": PHI,
    "<|tool_call|>": GRANITE,
    "<tool_call>": HERMES,
    "List of tools:": LFM,
}
