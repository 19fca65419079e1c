from concurrent.futures import ThreadPoolExecutor

import pytest

import nibblelm
from ci import exports


@pytest.fixture
def made(monkeypatch):
    """The arguments of each export that was run."""
    made = []

    def export(arguments, path):
        made.append(arguments)
        path.write_text("exported")

    monkeypatch.setattr(exports, "export", export)
    return made


def test_stages_that_ask_together_share_one_export(made, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(exports.exported, ["int8"] * 4, [tmp_path] * 4))
    assert (paths, made) == ({tmp_path / "int8.pte"}, [exports.EXPORTS["int8"]])


@pytest.mark.parametrize("changed", ["package/rounding.py", "package/_native.so", "int8.pte"])
def test_an_export_does_not_outlive_a_change(made, tmp_path, monkeypatch, changed):
    (package := tmp_path / "package").mkdir()
    (package / "rounding.py").write_text("before")
    monkeypatch.setattr(nibblelm, "__path__", [str(package)])
    exports.exported("int8", tmp_path)
    (tmp_path / changed).write_text("after!")
    assert exports.exported("int8", tmp_path).read_text() == "exported"
    assert len(made) == 2


def test_a_failed_export_says_why(tmp_path, monkeypatch):
    monkeypatch.setitem(exports.EXPORTS, "int8", ["--no-such-flag"])
    with pytest.raises(exports.ExportError, match="no-such-flag"):
        exports.exported("int8", tmp_path)
