"""Builds of our native code under GCC's sanitizers, which are kept in build/ for the next run."""

import os
import subprocess
import sys
from pathlib import Path

TOOLS = Path(sys.executable).parent


def build(source, sanitizers, *targets):
    import nanobind

    folder = Path(__file__).parents[1] / "build" / sanitizers.replace(",", "-")
    settings = {
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_MAKE_PROGRAM": TOOLS / "ninja",
        "CMAKE_BUILD_TYPE": "Debug",  # nanobind strips the names from any other
        "CMAKE_CXX_FLAGS_DEBUG": "",
        "NIBBLELM_SANITIZE": sanitizers,
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run([TOOLS / "cmake", "-S", source, "-B", folder, "-GNinja", *options], check=True)
    subprocess.run([TOOLS / "cmake", "--build", folder, "--target", *targets], check=True)
    return folder


def address_environment():
    """For a Python that loads instrumented extensions, though it is not instrumented itself."""
    libraries = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    options = [
        "detect_leaks=0",  # Python frees little at exit
        "handle_abort=1",
        "handle_sigill=1",
        "allocator_may_return_null=1",
        "max_allocation_size_mb=512",
        "quarantine_size_mb=8",  # a small parent forks quickly
        "malloc_context_size=2",
    ]
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": ":".join(options)}
