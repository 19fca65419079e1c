"""Prefixes on disk. A new `Rig` or model stands for a new process, but where a test starts one."""

import json
import os
import random
import shutil
import stat
import subprocess
import sys
import time
from dataclasses import replace

import pytest

import nibblelm
from nibblelm import _native
from nibblelm.runtime.prompt_folder import PromptFolder
from tests.families import WITH_TAILS
from tests.runtime.rig import TAILS, Rig, request
from tests.tiny import CHATML, WORDS

IDS = random.Random(0).choices(range(3, 384), k=500)
SAMPLED = {"max_new_tokens": 12, "seed": 1, "ignore_eos": True, "logprobs": 0}
every_tail = pytest.mark.parametrize("tail", [{}, *TAILS.values()], ids=["plain", *TAILS])


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def cached(path, folder, prompt=IDS, **settings):
    model = nibblelm.load(path, threads=1, prompt_cache=folder, **settings)
    return model.generate(prompt, max_new_tokens=0).cached_tokens


@pytest.mark.real_model
@every_tail
@pytest.mark.parametrize("seed", range(25))
def test_every_step_sees_its_own_tokens_whatever_befalls_the_files(tmp_path, tail, seed):
    """The rig checks each step. The pools are small, so sequences give way and start again."""
    rng, reused = random.Random(seed), 0
    stems = [rng.choices(range(3), k=rng.randrange(12, 30)) for _ in range(2)]
    folder = PromptFolder(tmp_path, rng.choice([600, 10**6]))
    for _ in range(8):
        rig, sequences = Rig(pages=rng.choice([12, 40]), folder=folder, **tail), []
        for _ in range(rng.randint(1, 5)):
            stem = rng.choice(stems)
            prompt = stem + rng.choices(range(3), k=rng.randrange(1, 8))
            scope, marks = rng.choice([None, None, request()]), [len(stem) // 4 * 4]
            sequences.append(rig.add(prompt, rng.randint(1, 6), scope, marks))
            if rng.random() < 0.3:
                rig.step()
            if rng.random() < 0.2:
                rig.scheduler.plan()  # and dropped
        rig.drain()
        reused += sequences[0].reused
        assert sum(path.stat().st_size for path in files(tmp_path)) <= folder.max_bytes
        if rng.random() < 0.5:
            victim = rng.choice(files(tmp_path))
            size = victim.stat().st_size
            victim.write_bytes(rng.choice([b"", bytes(size), rng.randbytes(size + 1)]))
    assert reused or folder.max_bytes < 1000


@every_tail
def test_damaged_files_are_all_mended_by_one_run(tmp_path, tail):
    def reused():
        rig = Rig(folder=PromptFolder(tmp_path, 10**6), **tail)
        return rig.run([*range(21)], marks=[20]).reused

    assert [reused(), reused()] == [0, 20]
    for path in files(tmp_path):
        path.write_bytes(bytes(path.stat().st_size))
    assert [reused(), reused()] == [0, 20]


@every_tail
def test_clients_with_other_salts_share_no_files(tmp_path, tail):
    def reused(scope):
        rig = Rig(folder=PromptFolder(tmp_path, 10**6), **tail)
        return rig.run([*range(21)], scope=scope, marks=[20]).reused

    assert [*map(reused, [request(b"a"), request(b"b"), None, request(b"a")])] == [0, 0, 0, 20]


@pytest.mark.real_model
@pytest.mark.parametrize("family", ["llama", *WITH_TAILS])
@pytest.mark.parametrize("as_chat", [False, True])
def test_a_second_question_skips_the_system_prompt(artifact_of, tmp_path, family, as_chat):
    system = " ".join(random.Random(1).choices(WORDS, k=300))

    def ask(question, **settings):
        chat = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        kv_cache = "int8" if as_chat else "fp16"
        model = nibblelm.load(
            artifact_of(family), threads=1, chat_template=CHATML, kv_cache=kv_cache, **settings
        )
        return model.generate(chat if as_chat else f"{system}\n{question}", **SAMPLED)

    assert ask("the first question is a longer one", prompt_cache=tmp_path).cached_tokens == 0
    second = ask("and another", prompt_cache=tmp_path)
    assert second.cached_tokens > second.prompt_tokens - 100
    assert replace(second, cached_tokens=0) == ask("and another")


def test_files_serve_only_their_own_program_kernels_and_cache(
    tiny_artifact, tiny_float_artifact, tmp_path, monkeypatch
):
    folder = tmp_path / "cache"
    assert cached(tiny_artifact, folder, kv_cache="fp16") == 0
    assert cached(shutil.copy(tiny_artifact, tmp_path), folder, kv_cache="fp16") == 480
    assert cached(tiny_artifact, folder, kv_cache="int8") == 0
    assert cached(tiny_float_artifact, folder, kv_cache="fp16") == 0
    if _native.supported_kernels() != ["portable"]:
        monkeypatch.setenv("NIBBLELM_KERNELS", "portable")
        assert cached(tiny_artifact, folder, kv_cache="fp16") == 0


def test_a_full_cache_keeps_the_shared_start_and_other_files(tiny_artifact, tmp_path):
    cached(tiny_artifact, tmp_path, IDS[:33])
    [page] = files(tmp_path)
    (note := page.with_name("notes.txt")).write_text("mine")
    os.utime(note, (0, 0))
    limit = page.stat().st_size * 10
    for number in range(4):  # each is longer than the limit
        prompt = [*IDS[:128], number, *IDS[129:]]
        found = cached(tiny_artifact, tmp_path, prompt, prompt_cache_size=limit / 1e6)
        assert found == (128 if number else 32)
        assert sum(path.stat().st_size for path in files(tmp_path)) <= limit + len("mine")
    nibblelm.load(tiny_artifact, prompt_cache=tmp_path, prompt_cache_size=limit / 1e6 / 5)
    assert note.exists() and len(files(tmp_path)) <= 3


def test_files_are_private_in_a_folder_that_is_not(tiny_artifact, tmp_path):
    tmp_path.chmod(0o777)
    umask = os.umask(0)
    try:
        cached(tiny_artifact, tmp_path)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o700, 0o600}


@pytest.mark.parametrize("fault", ["open", "link", "file"])
def test_a_folder_that_others_could_fill_is_refused(tiny_artifact, tmp_path, fault):
    own = PromptFolder(tmp_path, 1).path
    if fault == "open":
        own.chmod(0o777)
    else:
        own.rename(moved := tmp_path / "moved")
        own.symlink_to(moved) if fault == "link" else own.touch()
    with pytest.raises(nibblelm.NibbleError, match="cannot hold a prompt cache"):
        nibblelm.load(tiny_artifact, prompt_cache=tmp_path)


def test_a_folder_that_fails_later_costs_only_a_warning(tiny_artifact, tmp_path, caplog):
    model = nibblelm.load(tiny_artifact, threads=1, prompt_cache=(folder := tmp_path / "cache"))
    shutil.rmtree(folder)
    model.generate(IDS[100:], max_new_tokens=0)
    assert files(folder) and not caplog.records
    shutil.rmtree(folder)
    folder.touch()
    assert model.generate(IDS, **SAMPLED) == nibblelm.load(tiny_artifact).generate(IDS, **SAMPLED)
    assert ["cannot be saved" in it.message for it in caplog.records] == [True]


def test_clearing_the_cache_clears_this_models_files(tiny_artifact, tiny_float_artifact, tmp_path):
    for path in (tiny_artifact, tiny_float_artifact):
        cached(path, tmp_path)
    nibblelm.load(tiny_artifact, prompt_cache=tmp_path).clear_cache()
    assert [cached(tiny_artifact, tmp_path), cached(tiny_float_artifact, tmp_path)] == [0, 480]


@pytest.mark.real_model
def test_an_xnnpack_file_is_refused(export, tiny_checkpoint, tmp_path):
    with pytest.raises(nibblelm.NibbleError, match="--backend fused"):
        cached(export(tiny_checkpoint, backend="xnnpack"), tmp_path)


WORKER = """
import json, random, sys, nibblelm
path, folder, ids, options = sys.argv[1], sys.argv[2], *map(json.loads, sys.argv[3:])
plain = nibblelm.load(path, threads=1)
while True:
    prompt = ids[: random.randrange(100, 400)] + random.choices(ids, k=64)
    model = nibblelm.load(path, threads=1, prompt_cache=folder, prompt_cache_size=0.3)
    done = model.generate(prompt, **options)
    assert done.logprobs == plain.generate(prompt, **options).logprobs
    print(done.cached_tokens, flush=True)
"""


@pytest.mark.real_model
def test_processes_share_a_small_cache_and_may_be_killed(tiny_artifact, tmp_path):
    command = [
        sys.executable,
        "-c",
        WORKER,
        tiny_artifact,
        tmp_path,
        *map(json.dumps, (IDS, SAMPLED)),
    ]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    try:
        for worker in workers:
            assert max(int(worker.stdout.readline()) for _ in range(8)) >= 96
            time.sleep(0.013)
            assert worker.poll() is None
            worker.kill()
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()
    assert cached(tiny_artifact, tmp_path, prompt_cache_size=0.3) >= 96
    assert sum(path.stat().st_size for path in files(tmp_path)) <= 300_000
