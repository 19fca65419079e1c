"""Closing a model, and using it from asyncio."""

import asyncio
import gc
import os
import shutil
import threading
import time
from importlib.metadata import version

import psutil
import pytest

import nibblelm
from nibblelm.runtime.model import responder_of

SAMPLED = {"max_new_tokens": 24, "seed": 3, "ignore_eos": True}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True, "seed": 3}


@pytest.fixture
def model(tiny_artifact):
    return nibblelm.load(tiny_artifact, threads=1)


@pytest.fixture
def slow(model, monkeypatch):
    """Its steps take 10 ms or more, so that an endless reply outlasts any test."""
    program = responder_of(model).engine.parts.program
    step = program.step
    monkeypatch.setattr(program, "step", lambda it: time.sleep(0.01) or step(it))
    return model


def is_idle(model):
    """Whether a new request has its step to itself."""
    spans = []
    model.generate([7], max_new_tokens=0)
    with responder_of(model).engine.watch(spans.extend):
        model.generate([7], max_new_tokens=0)
    return len(spans) == 1


def test_the_version_is_the_packages():
    assert nibblelm.__version__ == version("nibblelm")


@pytest.mark.real_model
@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_closing_frees_threads_and_files_at_once(artifact_of, family, tmp_path):
    path, process = shutil.copy(artifact_of(family), tmp_path), psutil.Process()

    def held():
        opened = [it.path for it in (*process.open_files(), *process.memory_maps())]
        return {it.id for it in process.threads()}, os.path.realpath(path) in opened

    gc.disable()
    try:
        before, _ = held()
        with nibblelm.load(path, threads=3, draft=path, prompt_cache=tmp_path) as model:
            next(stream := model.stream("Once", **ENDLESS))
            threads, is_open = held()
            assert threads - before and is_open
        time.sleep(0.05)  # the system lists a thread for a moment after it has been joined
        threads, is_open = held()
        assert not threads - before and not is_open
    finally:
        gc.enable()
    model.close()
    for use in (lambda: list(stream), lambda: model.generate("a"), lambda: model.logits([1])):
        with pytest.raises(nibblelm.NibbleError, match="closed"):
            use()


def test_closing_ends_another_threads_reply(slow):
    threading.Timer(0.05, slow.close).start()
    with pytest.raises(nibblelm.NibbleError, match="closed"):
        slow.generate("Once", **ENDLESS)


def test_async_replies_are_the_same_and_share_steps(slow):
    async def pieces(prompt):
        stream = slow.astream(prompt, **SAMPLED)
        text = "".join([piece async for piece in stream])
        assert text == stream.completion.text
        return stream.completion

    async def main():
        ways = (pieces, lambda prompt: slow.agenerate(prompt, **SAMPLED))
        return await asyncio.gather(*(ways[it % 2]([it + 3]) for it in range(20)))

    steps = []
    with responder_of(slow).engine.watch(steps.append):
        results = asyncio.run(main())
    assert len(steps) < 20 * 24 / 4
    assert results == list(slow.generate_many([[it + 3] for it in range(20)], **SAMPLED))


def test_async_parts_and_errors(model):
    async def main():
        parts = [part async for part in model.astream("Once", **SAMPLED).parts()]
        assert parts == list(model.stream("Once", **SAMPLED).parts())
        with pytest.raises(nibblelm.OptionError, match="temperature"):
            await model.agenerate("Once", temperature=-1)

    asyncio.run(main())


@pytest.mark.parametrize("way", ["agenerate", "reading", "between reads", "aclose", "break"])
def test_an_async_reply_can_be_cancelled(slow, way):
    kept = []

    async def read():
        if way == "agenerate":
            await slow.agenerate("Once", **ENDLESS)
        if way != "break":
            kept.append(slow.astream("Once", **ENDLESS))
        async for _ in kept[0] if kept else slow.astream("Once", **ENDLESS):
            if way == "between reads":
                await asyncio.sleep(60)
            elif way == "aclose":
                await kept[0].aclose()
            elif way == "break":
                break

    async def main():
        steps = []
        with responder_of(slow).engine.watch(steps.append):
            task = asyncio.create_task(read())
            while not steps:
                await asyncio.sleep(0.01)  # which wakes only if the loop is not blocked
        if way in ("aclose", "break"):
            await task
        await asyncio.sleep(0.1)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.sleep(0)
        assert is_idle(slow)

    asyncio.run(main())


def test_async_replies_that_fail_leave_no_thread(model):
    async def raising():
        async for _ in model.astream("Once", **ENDLESS):
            raise KeyError

    async def main():
        tasks = [asyncio.create_task(model.agenerate("Once", **ENDLESS)) for _ in range(5)]
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        failing = (raising(), model.agenerate([1] * 10**5), model.agenerate("Once", **SAMPLED))
        await asyncio.gather(*tasks, *failing, return_exceptions=True)

    before = set(threading.enumerate())
    asyncio.run(main())
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
