"""The exports of a real model that the stages of `make test` share. Each is made once.

Whoever first asks for a file exports it, and the others wait. A file is kept for as long as the
package and its dependencies stay as they were. Run as a script, this holds each to its baseline
in ci/baselines, or with --update records that anew.
"""

import hashlib
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

import nibblelm

FOLDER = Path(__file__).resolve().parents[1] / "build/gibberish"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TORCHCHAT = '{"embedding": {"bitwidth": 4, "groupsize": 32}, "linear:a8w4dq": {"groupsize": 256}}'

EXPORTS = {  # the arguments of `nibblelm export`, with the longest to run first
    "default": [SMOL],
    "torchchat": [SMOL, "--calibrate", "off", "--dtype", "fp32", "--quantize", TORCHCHAT],
    "int8": [SMOL, "--calibrate", "off", "--quantize", "int8"],
    "xnnpack": [SMOL, "--calibrate", "off", "--backend", "xnnpack"],
}


class ExportError(Exception):
    pass


def exported(name: str, folder: Path = FOLDER) -> Path:
    """The path of NAME.pte, as today's source exports it. Copy the file before changing it."""
    path, receipt = folder / f"{name}.pte", folder / f"{name}.receipt"
    with FileLock(folder / f"{name}.lock"):
        inputs = [EXPORTS[name], source_digest()]

        def description() -> str:
            return json.dumps([*inputs, path.stat().st_size, path.stat().st_mtime_ns])

        if not (path.exists() and receipt.exists() and receipt.read_text() == description()):
            export(EXPORTS[name], path)
            receipt.write_text(description())
    return path


def export(arguments: list[str], path: Path) -> None:
    command = [sys.executable, "-m", "nibblelm", "export", *arguments, "--output-pte-path", path]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise ExportError(f"exporting {path.name} failed:\n{done.stderr}")


def source_digest() -> str:
    """Of the package's files, compiled ones included, and of every installed version."""
    digest = hashlib.sha256()
    for folder in sorted(map(Path, nibblelm.__path__)):  # an editable install has two
        for path in sorted(folder.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(bytes(path) + path.read_bytes())
    for installed in sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info")):
        digest.update(installed.name.encode())
    return digest.hexdigest()


def check(name: str, *flags: str) -> bool:
    baseline = Path(__file__).with_name("baselines") / f"{name}.json"
    command = ["check", exported(name), "--baseline", baseline, *flags]
    print(f"{name}:", flush=True)
    return subprocess.run([sys.executable, "-m", "nibblelm", *command]).returncode == 0


if __name__ == "__main__":
    try:
        failed = [name for name in EXPORTS if not check(name, *sys.argv[1:])]
    except ExportError as error:
        sys.exit(f"exports: {error}")
    sys.exit(f"exports: {', '.join(failed)} failed" if failed else 0)
