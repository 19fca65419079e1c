"""Builds of our native code. They are kept in build/, so a later run compiles only what changed."""

import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

from filelock import FileLock

ROOT = Path(__file__).parents[1]
TOOLS = Path(sys.executable).parent


def build(source, name, settings, *targets):
    folder, cmake = ROOT / "build" / name, TOOLS / "cmake"
    settings = {"CMAKE_MAKE_PROGRAM": TOOLS / "ninja", **settings}
    options = [f"-D{setting}={value}" for setting, value in settings.items()]
    with FileLock(folder / "build.lock"):
        subprocess.run([cmake, "-S", source, "-B", folder, "-GNinja", *options], check=True)
        subprocess.run([cmake, "--build", folder, "--target", *targets], check=True)
    return folder


def build_example():
    settings = {
        "EXECUTORCH_ROOT": distribution("executorch").locate_file("executorch"),
        "CMAKE_DISABLE_FIND_PACKAGE_Python": "ON",
    }
    return build(ROOT / "native/example", "example", settings, "all")
