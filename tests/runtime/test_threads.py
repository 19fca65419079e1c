import subprocess
import sys

import pytest

from nibblelm import NibbleError
from nibblelm.runtime.threads import choose_threads, linux_cores

CPU = "sys/devices/system/cpu/cpu"
SMT = {f"{CPU}{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}
ARM = {f"{CPU}{n}/cpu_capacity": rating for n, rating in enumerate([400] * 4 + [870] * 3 + [1024])}
ATOM = {"sys/devices/cpu_atom/cpus": "2-6,7"}
V2 = {"proc/self/cgroup": "0::/pod/box", "sys/fs/cgroup/pod/box/cpu.max": "max 100000"}
V1 = {
    "proc/self/cgroup": "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize(
    ("files", "allowed", "expected"),
    [
        ({}, range(8), 8),
        ({}, [1, 5, 6], 3),
        (SMT, range(8), 4),
        (SMT, [0, 4, 5], 2),
        (ARM, range(8), 4),
        (ARM, range(3), 3),
        (ATOM, range(8), 2),
        (ATOM, range(4, 8), 4),
        (V2, range(8), 8),
        (V2 | {"sys/fs/cgroup/pod/cpu.max": "250000 100000"}, range(8), 2),
        (V2 | {"sys/fs/cgroup/cpu.max": "50000 100000"}, range(8), 1),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000"}, range(8), 3),
        (V1 | {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1"}, range(8), 8),
    ],
)
def test_the_default_is_one_for_each_usable_fast_core(tmp_path, files, allowed, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert linux_cores(set(allowed), tmp_path) == expected


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", True, 100_000])
def test_a_bad_count_is_refused(threads):
    with pytest.raises(NibbleError, match="threads"):
        choose_threads(threads)


FORKING = """
import os, signal, sys, time, nibblelm
model = nibblelm.load(sys.argv[1], threads=3)
expected = model.logits([5, 6, 7])
time.sleep(0.1)  # the workers fall asleep
if os.fork() == 0:
    signal.alarm(20)
    sys.exit(0 if (model.logits([5, 6, 7]) == expected).all() else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_forked_child_computes_alike_and_exits(tiny_artifact):
    assert subprocess.run([sys.executable, "-c", FORKING, tiny_artifact]).returncode == 0


def test_a_job_runners_share_of_the_cores_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (choose_threads(None), choose_threads(3)) == (1, 3)


def test_an_idle_model_uses_no_cpu(tiny_artifact):
    script = f"""
import time, nibblelm
model = nibblelm.load({str(tiny_artifact)!r}, threads=4)
model.generate([5, 6, 7], max_new_tokens=8, ignore_eos=True)
time.sleep(0.3)
before = time.process_time()
time.sleep(0.3)
print(time.process_time() - before)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.02
