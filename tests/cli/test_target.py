"""TARGET, and the commands that manage the caches, against a Hub on the loopback interface."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

import nibblelm.export
from nibblelm.models import download
from nibblelm.models.opening import open_checkpoint
from nibblelm.models.source import HUB_ALIASES, HUGGINGFACE_FILES, STORIES_REPOSITORY, ModelSource
from nibblelm.store import exports
from tests.tiny import make_hf_model, make_llama2c_checkpoint

GREEDY = ("--max-new-tokens", 8, "--temperature", 0)
QUICK = (*GREEDY, "--calibrate", "off")
SMOL = HUB_ALIASES["smollm2"]


class Hub(BaseHTTPRequestHandler):
    """Serves `server.root`/OWNER/REPO/FILE. All repositories share a commit, as forks do."""

    def do_HEAD(self):
        self.server.requests.append(self.path)
        owner, repo, _, _, filename = self.path[1:].split("/", 4)
        path = self.server.root / owner / repo / filename
        content = path.read_bytes() if path.is_file() else b""
        self.send_response(200 if path.is_file() else 404)
        if not path.is_file():
            known = (self.server.root / owner / repo).is_dir()
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.root, server.commit, server.requests = tmp_path / "hub", "a" * 40, []
    url = f"http://127.0.0.1:{server.server_port}"
    settings = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "downloads")}
    settings |= {"NIBBLELM_CACHE": str(tmp_path / "cache"), "no_proxy": "127.0.0.1"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    for name, value in {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": settings["HF_HUB_CACHE"],
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def exported(monkeypatch, tiny_artifact):
    """Stands in for the export itself, and lists the calibration that each was asked for."""
    calls = []

    def export_model(source, output, *, calibrate, **options):
        calls.append(calibrate)
        shutil.copy(tiny_artifact, output)

    monkeypatch.setattr(nibblelm.export, "export_model", export_model)
    return calls


@pytest.fixture
def folder(tmp_path, tiny_checkpoint):
    return shutil.copytree(tiny_checkpoint, tmp_path / "my model")


def publish(hub, name, path):
    (hub.root / name).parent.mkdir(parents=True, exist_ok=True)
    (shutil.copytree if path.is_dir() else shutil.copy)(path, hub.root / name)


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


def test_a_large_model_is_uncalibrated_and_says_so(cli, folder, exported, monkeypatch):
    monkeypatch.setattr(exports, "CALIBRATION_LIMIT", 1000)
    for _ in range(2):
        assert cli("generate", folder, *GREEDY).err.count("uncalibrated") == 1
    assert exported == ["off"]
    for flags in (("--quantize", "quality"), ("--quantize", "int8"), ("--calibrate", "auto"), ()):
        assert "uncalibrated" not in cli("generate", folder, *GREEDY, *flags).err
    assert exported == ["off", "auto", "auto", "auto"]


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
    assert cli("check", name, "--max-probes", 1).status == 0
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
        download.Repository(STORIES_REPOSITORY, ModelSource()).require(name)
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


def test_list_runs_without_torch_on_a_fresh_machine(cli_process):
    status, out, _ = cli_process("list", without=("torch",))
    assert (status, "smollm2-360m" in out, "MB" in out) == (0, True, False)
