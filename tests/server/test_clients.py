"""Real frameworks, pointed at the server. Their tracing is off, so they call nothing else."""

import asyncio
import json
from typing import Literal

import pydantic
import pytest

from benchmarks.server import TEXT

pytestmark = pytest.mark.real_model  # not for a model: each takes seconds to import

HELLO = [{"role": "user", "content": "Hello"}]


class Verdict(pydantic.BaseModel):
    sound: bool


def weather(city: Literal["Oslo", "Rome"]) -> str:
    """A city's weather."""
    return f"Rain in {city}."


@pytest.fixture
def base_url(tiny_server, monkeypatch, tmp_path):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{name}_TRACING_V2", "false")
        monkeypatch.setenv(f"{name}_TRACING", "false")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    return f"http://127.0.0.1:{tiny_server.port}/v1"


@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_an_agent_calls_a_tool_and_then_answers(base_url, api):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)

    async def run():
        async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
            agent = agents.Agent(
                name="Forecaster",
                instructions="Be brief.",
                model=getattr(agents, api)("any", client),
                tools=[agents.function_tool(weather)],
                output_type=Verdict,
                model_settings=agents.ModelSettings(
                    tool_choice="weather", parallel_tool_calls=False, extra_body={"seed": 1}
                ),
            )
            streamed = agents.Runner.run_streamed(agent, "Hello")
            async for _ in streamed.stream_events():
                pass
            return streamed, await agents.Runner.run(agent, "Hello")

    for result in asyncio.run(run()):
        assert result.new_items[1].output in (weather("Oslo"), weather("Rome"))
        assert isinstance(result.final_output, Verdict)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(base_url, twin, use_responses_api):
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(
        model="any",
        base_url=base_url,
        api_key="unused",
        max_tokens=150,
        extra_body={"seed": 1},
        use_responses_api=use_responses_api,
    )
    expected = twin.generate(HELLO, max_new_tokens=150, seed=1).text
    assert model.invoke("Hello").text == expected
    assert "".join(chunk.text for chunk in model.stream("Hello")) == expected
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            model.with_structured_output(Verdict, method=method).invoke("Hi"), Verdict
        )
    asked = model.bind_tools([weather], tool_choice="weather").invoke("Hello")
    (call,) = asked.tool_calls
    result = ToolMessage(weather(**call["args"]), tool_call_id=call["id"])
    answer = model.bind_tools([weather]).invoke([*HELLO, asked, result])
    assert answer.usage_metadata["input_tokens"] > asked.usage_metadata["total_tokens"]


@pytest.mark.slow
def test_lm_eval(base_url, tiny_checkpoint, twin, tmp_path):
    import lm_eval
    import numpy as np
    from lm_eval.tasks import TaskManager

    prompt, endings = "Once upon", ["the forest", "a cat and"]
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"endings": endings}))
    task = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": prompt,
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": "endings", "doc_to_target": 0}
    write = {"doc_to_target": "a", "generation_kwargs": {"until": ["never"], "max_gen_toks": 8}}

    def responses(config, model, route, **flags):
        arguments = {"model": "any", "base_url": base_url.removesuffix("/v1") + route}
        if route == TEXT:
            arguments |= {"tokenizer": str(tiny_checkpoint), "tokenizer_backend": "huggingface"}
        results = lm_eval.simple_evaluate(
            model,
            arguments,
            tasks=[task | config | {"task": "own"}],
            task_manager=TaskManager(include_defaults=False),
            **flags,
        )
        return results["samples"]["own"][0]["filtered_resps"]

    def score(ending):
        ids, start = twin.tokenize(f"{prompt} {ending}"), len(twin.tokenize(prompt))
        logits = twin.logits(ids[:-1], start=start - 1).astype(np.float64)
        rows = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        return rows[range(len(rows)), ids[start:]].sum()

    scores = [it for it, _ in responses(choose, "local-completions", TEXT, batch_size=2)]
    assert scores == pytest.approx(list(map(score, endings)), abs=1e-3)
    greedy = {"temperature": 0, "max_new_tokens": 8}
    assert responses(write, "local-completions", TEXT) == [twin.generate(prompt, **greedy).text]
    chat = responses(
        write, "local-chat-completions", "/v1/chat/completions", apply_chat_template=True
    )
    assert chat == [twin.generate([{"role": "user", "content": prompt}], **greedy).text]
