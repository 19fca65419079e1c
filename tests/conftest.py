"""Checkpoints and artifacts that many tests share. Each is made once."""

import signal

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A shell starts background jobs with Ctrl-C ignored, which our subprocesses would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """Keeps exports and records of verified files out of the developer's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NIBBLELM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def export(tmp_path_factory):
    """Exports a model, uncalibrated and unchecked unless asked, and returns the file's path."""

    def export(model, **options):
        from nibblelm.export import export_model

        name = "model.pt2" if options.get("backend") == "aoti" else "model.pte"
        path = tmp_path_factory.mktemp("artifact") / name
        export_model(model, path, **{"calibrate": "off", "check": False, **options})
        return path

    return export


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    from tests.tiny import make_hf_model

    return make_hf_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_artifact(export, tiny_checkpoint):
    return export(tiny_checkpoint)


@pytest.fixture(scope="session")
def tiny_float_artifact(export, tiny_checkpoint):
    return export(tiny_checkpoint, quantize="none")


@pytest.fixture(scope="session")
def smol_artifact(export):
    return export(SMOL)
