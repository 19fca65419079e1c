"""Checkpoints and artifacts that many tests share. Each is made once, whatever worker asks."""

import hashlib
import os
import shutil
import signal
from pathlib import Path

import pytest
from filelock import FileLock

from ci.exports import SMOL

# A shell starts background jobs with Ctrl-C ignored, which our subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

# The workers fill the cores. A test that is about threads asks for them.
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(trylast=True)  # once -m has deselected its tests
def pytest_collection_modifyitems(items):
    """Workers take whole files. The long ones go first, so that the workers end together."""
    weights = dict.fromkeys((item.path for item in items), 0)
    for item in items:
        weights[item.path] += 100 * bool(item.get_closest_marker("slow"))
        weights[item.path] += bool(item.get_closest_marker("real_model"))
    items.sort(key=lambda item: -weights[item.path])


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps exports and records of verified files out of the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIBBLELM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Returns a folder that `fill` has filled, here or in another worker of this run."""
    base = tmp_path_factory.getbasetemp()
    shared = (base if worker_id == "master" else base.parent) / "shared"

    def made_once(name, fill):
        folder = shared / name
        with FileLock(shared / f"{name}.lock"):
            if not folder.exists():
                fill(draft := tmp_path_factory.mktemp("draft"))
                draft.rename(folder)
        return folder

    return made_once


@pytest.fixture(scope="session")
def export_afresh(tmp_path_factory):
    """Exports a model, uncalibrated and unchecked unless asked, and returns the file's path."""

    def export_afresh(model, folder=None, **options):
        from nibblelm.export import export_model

        path = (folder or tmp_path_factory.mktemp("artifact")) / file_name(options)
        export_model(model, path, **{"calibrate": "off", "check": False, **options})
        return path

    return export_afresh


@pytest.fixture(scope="session")
def export(export_afresh, made_once, tiny_checkpoint, tmp_path_factory):
    """As `export_afresh`, but the models that tests share are exported once for each recipe.

    Each caller gets a copy of its own. A test that patches the exporter needs `export_afresh`.
    """

    def export(model, **options):
        may_change = any(isinstance(value, Path) for value in options.values())
        if may_change or model not in (tiny_checkpoint, SMOL):
            return export_afresh(model, **options)
        key = hashlib.sha256(repr([model, sorted(options.items())]).encode()).hexdigest()
        original = made_once(key, lambda folder: export_afresh(model, folder, **options))
        copy = shutil.copytree(original, tmp_path_factory.mktemp("artifact"), dirs_exist_ok=True)
        return copy / file_name(options)

    return export


def file_name(options):
    return "model.pt2" if options.get("backend") == "aoti" else "model.pte"


@pytest.fixture(scope="session")
def tiny_checkpoint(made_once):
    """Copy it before changing it."""
    from tests.tiny import make_hf_model

    return made_once("tiny", make_hf_model)


@pytest.fixture(scope="session")
def folder_of(made_once):
    """A family's tiny checkpoint. Copy it before changing it."""
    from tests.families import make_family_model

    return lambda family: made_once(family, lambda folder: make_family_model(folder, family))


@pytest.fixture(scope="session")
def gguf_source_of(made_once, folder_of):
    """As `folder_of`, but with nothing that a GGUF file cannot say."""
    from tests.families import FOR_GGUF, make_family_model

    def gguf_source_of(family):
        if not (changes := FOR_GGUF.get(family)):
            return folder_of(family)
        return made_once(f"{family}-gguf", lambda it: make_family_model(it, family, **changes))

    return gguf_source_of


@pytest.fixture(scope="session")
def artifact_of(export_afresh, made_once, folder_of):
    """A family's uncalibrated `fused` file. Copy it before changing it."""

    def artifact_of(family):
        folder = made_once(f"{family}-pte", lambda it: export_afresh(folder_of(family), it))
        return folder / "model.pte"

    return artifact_of


@pytest.fixture(scope="session")
def tiny_artifact(export, tiny_checkpoint):
    return export(tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny_float_artifact(export, tiny_checkpoint):
    return export(tiny_checkpoint, quantize="none")


@pytest.fixture(scope="session")
def smol_artifact(export):
    return export(SMOL)
