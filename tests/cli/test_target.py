"""TARGET, and the commands that manage the caches, against a Hub on the loopback interface."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import scan_cache_dir

import nibblelm.export
from nibblelm.artifact.reader import Artifact
from nibblelm.artifact.rebuild import rebuild_command
from nibblelm.checkpoints import download
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import (
    HUB_ALIASES,
    HUGGINGFACE_FILES,
    STORIES_REPOSITORY,
    ModelSource,
)
from nibblelm.store import exports
from tests.hub import fetch_as_another_tool, publish, serving_hub
from tests.tiny import make_hf_model, make_llama2c_checkpoint

GREEDY = ("--max-new-tokens", 8, "--temperature", 0)
QUICK = (*GREEDY, "--calibrate", "off")
SMOL = HUB_ALIASES["smollm2"]


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def exported(monkeypatch, tiny_artifact):
    """Stands in for the export itself, and lists the calibration that each was asked for."""
    calls = []

    def export_model(source, output, *, calibrate, calibration_tokens, **options):
        calls.append(calibration_tokens or calibrate)
        shutil.copy(tiny_artifact, output)
        return SimpleNamespace(calibration=calibration_tokens)

    monkeypatch.setattr(nibblelm.export, "export_model", export_model)
    return calls


@pytest.fixture
def folder(tmp_path, tiny_checkpoint):
    return shutil.copytree(tiny_checkpoint, tmp_path / "my model")


def cached_files():
    files = exports.cache_folder().rglob("*")
    return sorted(path.suffix or path.name for path in files if path.is_file())


def listed(cli):
    return {row["name"]: row for row in map(json.loads, cli("list", "--json").out.splitlines())}


@pytest.mark.real_model
def test_a_warm_start_needs_no_torch_and_no_hub(cli, cli_process, hub, folder, export):
    publish(hub, SMOL, folder)
    argv = ("generate", "SmolLM2", "--quantize", "int8", *QUICK)
    cold = cli(*argv)
    assert "Exporting" in cold.err
    assert cold.out == cli("generate", export(folder, quantize="int8"), *GREEDY).out
    hub.requests.clear()
    warm = cli_process(*argv, without=("torch", "executorch", "safetensors"))
    assert (warm.status, warm.out, hub.requests) == (0, cold.out, [])
    assert "Exporting" not in warm.err


def test_a_cache_that_cannot_be_written_has_a_remedy(cli, folder, monkeypatch):
    monkeypatch.setenv("NIBBLELM_CACHE", str(folder / "config.json" / "cache"))
    cli("generate", folder, *QUICK).assert_refused("config.json/cache", "NIBBLELM_CACHE")


def test_a_cold_start_without_torch_names_the_extra(cli_process, hub):
    cli_process("generate", "smollm2", without=("torch",)).assert_refused("first use", "[export]")
    assert hub.requests == []


def test_a_changed_checkpoint_replaces_its_export(cli, folder, exported, tmp_path):
    cli("generate", folder, *QUICK)
    (folder / "results.json").write_text("{}")
    cli("generate", folder, *QUICK)
    assert len(exported) == 1

    weights = folder / "model.safetensors"
    before = weights.stat()
    shutil.copy(make_hf_model(tmp_path / "other", seed=1) / weights.name, weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weights.stat().st_size == before.st_size
    cli("generate", folder, *QUICK)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    cli("generate", folder, *QUICK)
    assert (len(exported), cached_files().count(".pte")) == (3, 1)


def test_the_key_covers_every_file_that_export_reads(folder, monkeypatch):
    asked, find = set(), download.Folder.find
    monkeypatch.setattr(
        download.Folder, "find", lambda self, name: asked.add(name) or find(self, name)
    )
    open_checkpoint(ModelSource(str(folder)))
    assert asked - set(HUGGINGFACE_FILES) == {"model.safetensors"}


def test_the_key_is_what_the_recipe_means(cli, folder, exported, tmp_path):
    int4 = '{"linear:a8w4dq": {"groupsize": 32}, "embedding": {"bitwidth": 4, "groupsize": 32}}'
    for same in ((), ("--quantize", "INT4"), ("--quantize", int4), ("--calibrate", "auto")):
        cli("generate", folder, *GREEDY, *same)
    assert exported == ["auto"]
    text = tmp_path / "text.txt"
    text.write_text("one")
    for other in (("--quantize", "int8"), ("--dtype", "bf16"), ("--calibrate", text)):
        cli("generate", folder, *GREEDY, *other)
    text.write_text("another")
    cli("generate", folder, *GREEDY, "--calibrate", text)
    assert (len(exported), cached_files().count(".pte")) == (5, 4)


def test_only_new_weights_on_the_hub_are_exported_again(cli, hub, folder, exported, tmp_path):
    publish(hub, "owner/tiny", folder)
    cli("generate", "owner/tiny", *QUICK)
    hub.commit = "b" * 40
    cli("download", "owner/tiny")
    cli("generate", "owner/tiny", *QUICK)
    assert len(exported) == 1
    hub.commit = "c" * 40
    make_hf_model(hub.root / "owner/tiny", seed=1)
    cli("download", "owner/tiny")
    cli("generate", "owner/tiny", *QUICK)
    assert len(exported) == 2

    shutil.rmtree(tmp_path / "downloads")
    hub.requests.clear()
    assert (cli("generate", "owner/tiny", *QUICK).status, hub.requests) == (0, [])


def test_an_upgrade_replaces_the_export(cli, folder, exported, monkeypatch):
    cli("generate", folder, *QUICK)
    monkeypatch.setattr(exports, "version", lambda package: "99")
    cli("generate", folder, *QUICK)
    assert (len(exported), cached_files().count(".pte")) == (2, 1)


def test_each_revision_has_its_own_export(cli, hub, folder, exported):
    publish(hub, "owner/tiny", folder)
    hub.revisions = dict.fromkeys(("v1", "c" * 40), "c" * 40)
    make_hf_model(hub.root / ("c" * 40), seed=1)
    assert "--revision v1" in cli("download", "owner/tiny", "--revision", "v1").err
    assert "c" * 40 in cli("where", "owner/tiny", "--revision", "v1").out
    cli("where", "owner/tiny").assert_refused("not downloaded")
    for pin in 2 * [("--revision", "v1"), ()]:
        assert cli("generate", "owner/tiny", *pin, *QUICK).status == 0
    assert (len(exported), cached_files().count(".pte")) == (2, 2)
    assert cli("remove", "owner/tiny").status == 0
    assert not (hub.downloads / "models--owner--tiny").exists()


def test_a_revision_is_refused_for_what_is_on_this_machine(cli, folder, tiny_artifact, tmp_path):
    for argv in [
        ("generate", folder),
        ("generate", tiny_artifact),
        ("export", folder, "--output-pte-path", tmp_path / "m.pte"),
        ("eval", tiny_artifact, "--reference", folder, "--text", folder / "config.json"),
    ]:
        cli(*argv, "--revision", "v1").assert_refused("--revision", "on this machine")


@pytest.mark.real_model
def test_a_file_has_its_name_commit_and_licence(cli, hub, folder, tmp_path):
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    publish(hub, "owner/tiny", folder)
    path = tmp_path / "m.pte"
    argv = ("export", "owner/tiny", "--output-pte-path", path, "--calibrate", "off", "--no-check")
    cli(*argv, "--name", "a\nb").assert_refused("--name")
    for table in (cli(*argv, "--name", "Pirate 2").err, cli("inspect", path).out):
        assert re.search(
            rf"Pirate 2,.*\n.*owner/tiny at commit {hub.commit}\n.*Licence +mit", table
        )
    command = rebuild_command(Artifact.open(path).manifest, "m.pt2")
    assert f"export owner/tiny --revision {hub.commit} --name 'Pirate 2'" in command


def test_a_large_model_gets_fewer_tokens_and_says_so(cli, folder, exported, monkeypatch):
    monkeypatch.setattr("nibblelm.export.calibration_text.quick_tokens", lambda spec: 512)
    notes = [cli("generate", folder, *GREEDY).err.count("only 512 tokens") for _ in range(2)]
    assert (notes, exported) == ([1, 0], [512])
    for flags in (("--quantize", "int8"), ("--calibrate", "auto"), ()):
        assert "only 512" not in cli("generate", folder, *GREEDY, *flags).err
    assert exported == [512, "auto", "auto"]


def test_a_small_model_does_not_settle_for_an_uncalibrated_export(cli, folder, exported):
    cli("generate", folder, *QUICK)
    cli("generate", folder, *GREEDY)
    assert exported == ["off", "auto"]


def test_a_damaged_export_is_made_again(cli, folder, exported):
    cli("generate", folder, *QUICK)
    Path(cli("where", folder, "--exports").out.strip()).write_bytes(b"")
    assert (cli("generate", folder, *QUICK).status, len(exported)) == (0, 2)


def test_two_first_uses_export_once(folder, exported, monkeypatch):
    waiting, export_model = threading.Event(), nibblelm.export.export_model

    def export_once_the_other_waits(*args, **options):
        assert waiting.wait(60)
        export_model(*args, **options)

    def notify(message):
        if "Waiting" in message:
            waiting.set()

    def first_use(_):
        return exports.CachedExport(ModelSource(str(folder))).make(notify, None)

    monkeypatch.setattr(nibblelm.export, "export_model", export_once_the_other_waits)
    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(first_use, range(2)))) == 1
    assert len(exported) == 1


@pytest.mark.real_model
def test_a_killed_export_leaves_nothing_behind_the_next(cli, folder, exported, tiny_checkpoint):
    script = (
        "import os, sys; from nibblelm.cli import main; from nibblelm.export import pipeline;"
        "pipeline.check_in_new_process = lambda *_: os.kill(os.getpid(), 9); main(sys.argv[1:])"
    )
    argv = [sys.executable, "-c", script, "generate", folder, "--calibrate", "off"]
    assert subprocess.run(argv, capture_output=True).returncode == -9
    assert ".partial" in cached_files()
    cli("where", folder, "--exports").assert_refused("no export")
    cli("generate", tiny_checkpoint, *QUICK)
    assert set(cached_files()) - {".nibblelm-lock"} == {".pte", "name"}


def test_a_llama2c_checkpoint_is_a_model(cli, exported, tmp_path):
    path = make_llama2c_checkpoint(tmp_path / "stories")
    assert cli("generate", path, *QUICK).status == 0
    assert cli("generate", "--checkpoint-path", path, *QUICK).status == 0
    assert len(exported) == 1


@pytest.mark.parametrize("name", ["smol.pte", "out/smol.PTE", "out/a.pt", "./a/b", "smolm2"])
def test_a_mistyped_path_is_not_looked_up(cli, hub, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # `make demo` leaves a smol.pte in the checkout
    cli("generate", name).assert_refused("does not exist")
    assert hub.requests == []


def test_export_flags_beside_an_artifact_are_reported(cli, tiny_artifact):
    flags = ("--dtype", "fp32", "--quantize", "int8", "--calibrate", "off")
    status, _, err = cli("generate", "stories15M", "--pte-path", tiny_artifact, *GREEDY, *flags)
    assert status == 0
    assert all(f"{flag} has no effect" in err for flag in flags[::2])


def test_a_missing_template_is_named_before_any_export(cli, folder, exported):
    cli("chat", folder, "--chat-template", "absent.jinja").assert_refused("absent.jinja")
    assert exported == []


def test_every_reader_takes_an_artifact_on_the_hub(cli, hub, tiny_artifact, tmp_path):
    publish(hub, "owner/repo/cpu/m.pte", tiny_artifact)
    name, text = "hf:owner/repo/cpu/m.pte", tmp_path / "text.txt"
    assert cli("generate", name, *GREEDY).out == cli("generate", tiny_artifact, *GREEDY).out
    hub.requests.clear()
    text.write_text("Once upon a time there was a girl. " * 10)
    assert cli("inspect", name).status == 0
    assert cli("check", name, "--max-probes", 1, "--fidelity-only").status == 0
    assert cli("bench", name, "--prefill", 4, "--decode", 2, "--repeats", 1).status == 0
    assert cli("eval", name, "--text", text, "--chunk-size", 16).status == 0
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hf:owner/repo", "hf:OWNER/REPO/FILE"),
        ("hf:owner/repo/../m.pte", "hf:OWNER/REPO/FILE"),
        ("hf:owner/repo/absent.pte", "has no absent.pte"),
        ("hf:owner/absent/m.pte", "hf auth login"),
        ("hf:owner/a--b/m.pte", "owner/a--b is not"),
        ("hf:owner/repo/config.json", "not a nibblelm artifact"),
        ("owner/absent", "hf auth login"),
    ],
)
@pytest.mark.parametrize("command", ["generate", "download"])
def test_wrong_hub_names_are_explained(cli, hub, folder, command, name, cause):
    publish(hub, "owner/repo", folder)
    cli(command, name).assert_refused(cause)


def test_download_list_where_and_remove(cli, hub, folder, exported):
    publish(hub, SMOL, folder)
    publish(hub, "owner/fork", folder)
    cli("where", "smollm2").assert_refused("nibblelm download smollm2")
    assert listed(cli)[SMOL]["downloaded_bytes"] is None
    assert cli("download", "smollm2").status == cli("download", "owner/fork").status == 0
    weights = Path(cli("where", "smollm2").out.strip(), "model.safetensors")
    assert weights.read_bytes() == (folder / weights.name).read_bytes()

    cli("generate", SMOL, *QUICK)
    row = listed(cli)[SMOL]
    assert row["downloaded_bytes"] == sum(path.stat().st_size for path in folder.iterdir())
    assert [export["path"] for export in row["exports"]] == [
        cli("where", "smollm2", "--exports").out.strip()
    ]
    assert cli("list").out.splitlines()[1].count(" MB") == 2
    assert listed(cli)["owner/fork"]["downloaded_bytes"] == row["downloaded_bytes"]

    assert cli("remove", "smollm2", "--exports").status == 0
    assert (listed(cli)[SMOL]["exports"], weights.exists()) == ([], True)
    assert (cli("remove", "smollm2").status, weights.exists()) == (0, False)
    assert cli("where", "owner/fork").status == 0
    cli("remove", "smollm2").assert_refused("nibblelm list")


def test_remove_spares_the_other_files_of_a_repository(cli, hub, tiny_artifact):
    for name in ("a.pte", "b.pte"):
        publish(hub, f"owner/repo/{name}", tiny_artifact)
        cli("download", f"hf:owner/repo/{name}")
    for name in ("stories15M.pt", "stories42M.pt"):
        publish(hub, f"{STORIES_REPOSITORY}/{name}", tiny_artifact)
        with download.Repository(STORIES_REPOSITORY, ModelSource()) as files:
            files.require(name)
    assert cli("remove", "hf:owner/repo/a.pte").status == cli("remove", "stories15m").status == 0
    left = [name for name, row in listed(cli).items() if row["downloaded_bytes"]]
    assert left == ["stories42M", "hf:owner/repo/b.pte"]
    assert cli("inspect", cli("where", "hf:owner/repo/b.pte").out.strip()).status == 0
    assert Path(cli("where", "stories42M").out.strip(), "stories42M.pt").is_file()


def test_remove_never_deletes_what_is_the_users(cli, folder, exported, tiny_artifact):
    mine = Path(shutil.copy(tiny_artifact, folder))
    files = sorted(folder.iterdir())
    cli("generate", folder, *QUICK)
    assert str(folder) in listed(cli)
    assert cli("remove", folder).status == 0
    assert ".pte" not in cached_files()
    for name in (folder, mine, folder / "..", "smollm2"):
        cli("remove", name, "--model-directory", folder).assert_refused("nothing else")
    assert sorted(folder.iterdir()) == files


@pytest.mark.parametrize("status", [401, 403, 404, 429, 503])
@pytest.mark.parametrize("name", ["owner/tiny", "hf:owner/tiny/m.pte"])
def test_download_fails_though_a_copy_is_cached(cli, hub, folder, tiny_artifact, name, status):
    shutil.copy(tiny_artifact, folder / "m.pte")
    publish(hub, "owner/tiny", folder)
    assert cli("download", name).status == 0
    hub.status = lambda path: status
    cli("download", name).assert_refused("owner/tiny")
    assert cli("where", name).status == 0


def test_a_first_use_exports_no_part_of_a_model(cli, hub, folder, exported):
    publish(hub, "owner/tiny", folder)
    for path in folder.iterdir():
        fetch_as_another_tool("owner/tiny", path.name)
    hub.status = lambda path: 429
    cli("generate", "owner/tiny", *QUICK).assert_refused("429")
    assert exported == []


def test_remove_leaves_nothing_of_its_own(cli, hub, folder, tmp_path):
    publish(hub, "owner/tiny", folder)
    for hub.commit in ("a" * 40, "b" * 40):
        cli("download", "owner/tiny")
    assert scan_cache_dir(hub.downloads).warnings == []
    assert "Left" not in cli("remove", "owner/tiny").err
    assert not (tmp_path / "downloads/models--owner--tiny").exists()


@pytest.mark.parametrize("commit", ["a" * 40, "b" * 40], ids=["same", "other"])
@pytest.mark.parametrize("theirs_first", [False, True])
def test_remove_leaves_what_another_tool_fetched(cli, hub, folder, commit, theirs_first):
    (folder / "model.onnx").write_text("graph")
    publish(hub, "owner/tiny", folder)
    if not theirs_first:
        cli("download", "owner/tiny")
    hub.commit = commit
    shared = theirs_first or commit != "a" * 40  # otherwise its use of our link leaves no trace
    names = ["model.onnx", *(["model.safetensors"] if shared else [])]
    theirs = [fetch_as_another_tool("owner/tiny", name) for name in names]
    hub.commit = "a" * 40
    cli("download", "owner/tiny")
    status, _, err = cli("remove", "owner/tiny")
    assert status == 0
    for path in theirs:
        assert str(path) in err
        assert path.read_bytes() == (folder / path.name).read_bytes()
    (repo,) = scan_cache_dir(hub.downloads).repos
    assert repo.size_on_disk == sum(path.stat().st_size for path in theirs)


def test_remove_leaves_what_the_user_put_in_a_download(cli, hub, folder):
    publish(hub, "owner/tiny", folder)
    cli("download", "owner/tiny")
    snapshot = Path(cli("where", "owner/tiny").out.strip())
    (snapshot / "notes.txt").write_text("mine")
    (snapshot / "config.json").write_text("edited")
    (snapshot / "tokenizer.json").unlink()
    (snapshot / "tokenizer.json").symlink_to(folder / "tokenizer.json")
    (snapshot / "more").symlink_to(folder)
    (snapshot / "loop").symlink_to("loop")
    files = sorted(folder.iterdir())
    assert cli("list").status == cli("remove", "owner/tiny").status == 0
    assert sorted(folder.iterdir()) == files
    left = {"notes.txt", "config.json", "tokenizer.json", "more", "loop"}
    assert {path.name for path in snapshot.iterdir()} == left
    assert (snapshot / "config.json").read_text() == "edited"


@pytest.mark.parametrize(
    "moved", ["downloads/models--*", "downloads/*/blobs", "cache/exports", "cache/exports/*"]
)
def test_remove_follows_no_link_to_a_folder(cli, hub, folder, exported, tmp_path, moved):
    publish(hub, "owner/tiny", folder)
    cli("generate", "owner/tiny", *QUICK)
    (link,) = tmp_path.glob(moved)
    link.symlink_to(elsewhere := link.rename(tmp_path / "elsewhere"))
    files = sorted(elsewhere.rglob("*"))
    assert cli("remove", "owner/tiny").status == 0
    assert sorted(elsewhere.rglob("*")) == files


def test_remove_leaves_a_download_of_which_it_has_no_record(cli, hub, folder):
    publish(hub, "owner/tiny", folder)
    theirs = [fetch_as_another_tool("owner/tiny", path.name) for path in folder.iterdir()]
    cli("remove", "owner/tiny").assert_refused("hf cache rm model/owner/tiny")
    assert all(path.is_file() for path in theirs)


def test_the_users_file_among_the_exports_stays(cli, folder, exported):
    cli("generate", folder, *QUICK)
    export = Path(cli("where", folder, "--exports").out.strip())
    mine = Path(shutil.copy(export, export.with_stem(f"{export.stem} copy")))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    cli("generate", folder, *QUICK)
    assert str(mine) in cli("remove", folder).err
    assert list(mine.parent.iterdir()) == [mine]


@pytest.mark.parametrize("entry", ["", "snapshots", "refs/main", "refs/main/x", ".nibblelm"])
def test_an_odd_cache_holds_no_model(cli, tmp_path, entry):
    path = tmp_path / "downloads/models--owner--tiny" / entry
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xff\0")
    assert "owner/tiny" not in listed(cli)
    cli("where", "owner/tiny").assert_refused("not downloaded")
    cli("remove", "owner/tiny").assert_refused("nothing else")


def test_where_gives_a_script_the_bytes_of_a_path(tmp_path):
    path = tmp_path / "café"
    path.mkdir()
    argv = [sys.executable, "-m", "nibblelm", "where", path]
    output = subprocess.check_output(argv, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert output == os.fsencode(f"{path}\n")


def test_list_runs_without_torch_on_a_fresh_machine(cli_process):
    status, out, _ = cli_process("list", without=("torch",))
    assert (status, "smollm2-360m" in out, "MB" in out) == (0, True, False)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[2000] ^= 1
    path.write_bytes(content)


def test_a_cached_export_with_a_flipped_bit_is_made_again(cli, folder, exported):
    first = cli("generate", folder, *QUICK)
    flip_a_bit(Path(cli("where", folder, "--exports").out.strip()))
    again = cli("generate", folder, *QUICK)
    assert (again.status, again.out, len(exported)) == (0, first.out, 2)


def test_download_does_not_call_a_damaged_file_a_success(cli, hub, folder, tiny_artifact):
    flip_a_bit(Path(shutil.copy(tiny_artifact, folder / "m.pte")))
    publish(hub, "owner/tiny", folder)
    cli("download", "hf:owner/tiny/m.pte").assert_refused("checksum")
