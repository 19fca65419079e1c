"""How many threads to compute with. Each waits for the slowest, so one too many costs dearly."""

import os
import sys
from pathlib import Path

from nibblelm.errors import NibbleError
from nibblelm.options import check_integer
from nibblelm.runtime.machine import cpu_quotas, read_setting

MAX_THREADS = 256


def choose_threads(asked: int | None) -> int:
    """Check the count that was asked for. None gives one for each fast core that we may use."""
    if asked is None:
        if sys.platform == "darwin":
            cores = _macos_cores()
        else:
            cores = linux_cores(os.sched_getaffinity(0), Path("/"))
        # Job runners such as Ray and Slurm give each process its share of the cores this way.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return min(cores, (share.isdecimal() and int(share)) or MAX_THREADS)
    check_integer("threads", asked, least=1)
    if asked > MAX_THREADS:
        raise NibbleError(f"threads must be at most {MAX_THREADS}, not {asked}.")
    return int(asked)


def linux_cores(allowed: set[int], root: Path) -> int:
    """The physical performance cores among the `allowed` CPUs, within any cgroup quota."""
    devices = root / "sys/devices"
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in allowed}
    # Intel lists its efficiency cores. ARM rates each core, and its small ones are far behind.
    fast = allowed - _parse_cpu_list(read_setting(devices / "cpu_atom/cpus")) or allowed
    capacity = {cpu: int(read_setting(folders[cpu] / "cpu_capacity") or 0) for cpu in fast}
    highest = max(capacity.values())
    cores = {
        read_setting(folders[cpu] / "topology/thread_siblings_list") or cpu
        for cpu in fast
        if 2 * capacity[cpu] >= highest
    }
    return max(min([len(cores), *cpu_quotas(root)]), 1)


def _macos_cores() -> int:
    import ctypes

    sysctl = ctypes.CDLL(None).sysctlbyname
    count = ctypes.c_int()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):
        if sysctl(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0)) == 0:
            return count.value
    return os.cpu_count() or 1


def _parse_cpu_list(text: str) -> set[int]:
    """The CPUs in a list such as "0-3,8"."""
    spans = [span.split("-") for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
