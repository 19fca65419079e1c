"""`batch --ray` on a real cluster of two CPUs, which these tests start on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil
import pytest

pytestmark = pytest.mark.real_model

HEAD = """
import sys, ray
cluster = ray.init(
    "local", num_cpus=2, include_dashboard=False, object_store_memory=100 << 20,
    log_to_driver=False, _temp_dir=sys.argv[1],
)
print(cluster.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
BROKEN_JOB = """
import pathlib, sys
from nibblelm.batch import cluster, lines, rows
with cluster.connected(sys.argv[1]):
    from nibblelm.batch.ray_job import RayJob
    path = pathlib.Path(sys.argv[2])
    options = {"threads": 1, "kv_cache": None, "context": None, "cache_size": None}
    job = RayJob(path, options, print)
    path.write_text("no artifact")
    list(job.answer([lines.Line(0, 1, "{}")], rows.Settings(), 1))
"""
OPTIONS = ("--max-new-tokens", 24, "--temperature", 1, "--seed", 5, "--threads", 1)


@pytest.fixture(scope="module")
def environment():
    # Not under pytest's folder, whose path is too long for Ray's sockets.
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata services where it is, reports off or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        yield os.environ | {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
        }


@pytest.fixture(scope="module")
def cluster(environment):
    command = [sys.executable, "-c", HEAD, environment["HOME"]]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield Cluster(address, psutil.Process(head.pid))


@pytest.fixture(scope="module")
def batch(environment, tiny_artifact, tmp_path_factory):
    """Starts the command on 300 rows, good and bad: at --batch-size 1, more than one stretch."""
    rows = [json.dumps({"id": [n, str(n), None][n % 3], "prompt": f"Café {n}"}) for n in range(300)]
    rows = [row.encode() for row in rows]
    rows[3], rows[70], rows[299] = b'{"prompt": "cut', b'{"prompt": "\xff"}', b'{"Prompt": "x"}'
    rows[5] = b'\n{"messages": [{"role": "user", "content": "Hi"}], "regex": "yes|no"}'
    path = tmp_path_factory.mktemp("rows") / "in.jsonl"
    path.write_bytes(b"\n".join(rows))

    def batch(*argv, rows=path):
        command = [sys.executable, "-m", "nibblelm", "batch", tiny_artifact, rows, *OPTIONS, *argv]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
        return subprocess.Popen(list(map(str, command)), env=environment, **pipes)

    return batch


@pytest.fixture(scope="module")
def expected(batch):
    rows = said(finish(batch())[1])
    assert len({row.get("text") for row in rows}) > 250
    return rows


class Cluster(NamedTuple):
    address: str
    head: psutil.Process

    def workers(self):
        """Ray names each of its processes after what it runs."""
        found = []
        for process in self.head.children(recursive=True):
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).startswith("ray::MapWorker"):
                    found.append(process)
        return found


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    return process.returncode, out, err


def said(text):
    rows = map(json.loads, text.split("\n")[:-1])
    return [row | {"timings": None, "cached_tokens": None} for row in rows]


def test_the_output_equals_one_process_s_although_the_workers_are_killed(batch, cluster, expected):
    process = batch("--ray", cluster.address, "--batch-size", 1)
    while len(workers := cluster.workers()) < 2:
        assert process.poll() is None, finish(process)
        time.sleep(0.2)
    first = os.read(process.stdout.fileno(), 1).decode()  # unbuffered, to leave the rest
    for worker in workers:  # both, since one alone might have had no rows to lose
        worker.kill()
    status, rest, err = finish(process)
    assert said(first + rest) == expected
    *losses, progress, cut, failure = err.splitlines()
    assert losses, err
    assert all(line.startswith(("A worker was lost", "Retrying")) for line in losses), err
    assert "cut at their length limit" in cut
    assert "300/300" in progress
    assert (status, failure[:30]) == (1, "nibblelm: 3 of 300 rows failed")


@pytest.mark.slow
def test_a_worker_that_keeps_dying_ends_the_job(batch, cluster):
    process = batch("--ray", cluster.address, "--threads", 2)
    while process.poll() is None:
        for worker in cluster.workers():
            with suppress(psutil.Error):
                worker.kill()
        time.sleep(0.05)
    status, out, err = finish(process)
    assert (status, out, err.count("A worker was lost")) == (1, "", 3), err
    assert "died 4 times in a row at line 1" in err


@pytest.mark.slow
def test_a_run_begun_in_one_process_is_resumed_on_ray(batch, cluster, expected, tmp_path):
    output = tmp_path / "out.jsonl"
    finish(batch("--output", output, "--limit", 10))
    begun = output.read_text(encoding="utf-8")
    _, _, err = finish(
        batch("--output", output, "--limit", 80, "--resume", "--ray", cluster.address)
    )
    assert output.read_text(encoding="utf-8").startswith(begun)
    assert said(output.read_text(encoding="utf-8")) == expected[:80], err


@pytest.mark.slow
def test_a_table_is_labelled_as_in_one_process(batch, cluster, tmp_path):
    rows, here, there = (tmp_path / f"{name}.csv" for name in ("rows", "here", "there"))
    rows.write_text("n;text\n" + "".join(f'{n};"Café\n{n}"\n' for n in range(40)), "utf-8")
    flags = ("--template", "Review: {text}", "--choices", "good,bad", "--output")
    finish(batch(*flags, here, rows=rows))
    finish(batch(*flags, there, "--limit", 5, rows=rows))
    status, _, err = finish(batch(*flags, there, "--ray", cluster.address, rows=rows))
    assert status == 0 and "Resuming after 5" in err, err
    assert there.read_bytes() == here.read_bytes()


@pytest.mark.slow
def test_sigterm_ends_the_job_as_it_does_one_process(batch, cluster):
    process = batch("--ray", cluster.address, "--batch-size", 1)
    os.read(process.stdout.fileno(), 1)
    process.terminate()
    status, _, err = finish(process)
    assert (status, err) == (1, "nibblelm: interrupted\n")


@pytest.mark.slow
def test_a_worker_s_failure_is_named_and_not_retried(cluster, environment, tiny_artifact, tmp_path):
    (tmp_path / "broken.pte").write_bytes(tiny_artifact.read_bytes())
    command = [sys.executable, "-c", BROKEN_JOB, cluster.address, tmp_path / "broken.pte"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert re.search("NibbleError: The Ray job failed: .*broken.pte", done.stderr), done.stderr


@pytest.mark.slow
def test_a_worker_that_fits_nowhere_is_refused(batch, cluster):
    status, out, err = finish(batch("--ray", cluster.address, "--threads", 3))
    assert (status, out) == (1, "")
    assert "Use --threads 2 or fewer" in err


@pytest.mark.parametrize(
    "address",
    ["closed", pytest.param("silent", marks=pytest.mark.slow), "local", "ray://127.0.0.1:{port}"],
)
def test_a_wrong_address_is_one_line_and_spares_the_output(batch, tmp_path, address):
    output = tmp_path / "out.jsonl"
    output.write_text("earlier")
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if address == "silent":
            ours.listen()
        if address in ("closed", "silent"):
            address = "127.0.0.1:{port}"
        address = address.format(port=ours.getsockname()[1])
        status, out, err = finish(batch("--ray", address, "--output", output))
    assert (status, out, output.read_text()) == (1, "", "earlier")
    assert err.startswith(f"nibblelm: Cannot join a Ray cluster at {address}: ")
    assert err.count("\n") == 1
