import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nibblelm import NibbleError
from nibblelm.chat.transcript import load_transcript
from nibblelm.export.probes import read_probes
from nibblelm.files import read_json, read_text, replacing, work_folder
from nibblelm.quant.recipe import parse_recipe
from nibblelm.verify.cases import read_cases

MESSAGES = '"messages": [{"role": "user", "content": "café"DEEP}, ANSWER]'.replace(
    "ANSWER", '{"role": "assistant", "content": "thé"}'
)
READERS = {
    "recipe": (parse_recipe, '{\n"embedding": {"bitwidth": 4DEEP}\n}'),
    "config": (lambda path: read_json(path, dict), '{\n"name": "café"DEEP\n}'),
    "chat": (load_transcript, f'{{"format": "nibblelm-chat",\n"version": 1,\n{MESSAGES}}}'),
    "cases": (read_cases, f'{{"prompt": "a", "expected": 1}}\n{{"expected": 2, {MESSAGES}}}'),
    "probes": (read_probes, '{"text": "café"}\n{"text": "thé"DEEP}'),
}


@pytest.mark.parametrize(("read", "template"), READERS.values(), ids=READERS)
def test_every_reader_gives_the_clean_result_or_the_cause(tmp_path, read, template):
    path, text = tmp_path / "mes données.JSON", template.replace("DEEP", "")

    def saved(content, encoding="utf-8"):
        path.write_bytes(content.encode(encoding))
        return read(path)

    clean = saved(text)
    for ending in ("\r\n", "\r", " \n\n\t\n"):
        assert saved(f"\n{text}\n".replace("\n", ending), "utf-8-sig") == clean
    for encoding in ("utf-16", "utf-16-le", "utf-32"):
        with pytest.raises(NibbleError, match=r"données.*Save it as UTF-8"):
            saved(text, encoding)
    with pytest.raises(NibbleError, match=r"données.*line 2"):
        saved(text.replace("\n", "\n// a note\n", 1))
    with pytest.raises(NibbleError, match=r"données.*nested too deeply"):
        saved(template.replace("DEEP", ', "x": ' + "[" * 100_000))


def test_text_has_one_kind_of_line_ending_and_a_bad_byte_has_its_line(tmp_path):
    (path := tmp_path / "text").write_bytes(b"\xef\xbb\xbfa\r\nb\rc\n")
    assert read_text(path) == "a\nb\nc\n"
    path.write_bytes(b"\xef\xbb\xbfa\n\n\xe9\n\n")
    with pytest.raises(NibbleError, match="at line 3"):
        read_text(path)


def test_an_endless_file_is_refused():
    with pytest.raises(NibbleError, match="limit of 1 MiB"):
        read_probes(Path("/dev/zero"))


def test_the_longest_name_can_be_written_with_the_usual_permissions(tmp_path):
    with replacing(path := tmp_path / ("a" * 255)) as draft:
        draft.write_text("whole")
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "whole")]
    (plain := tmp_path / "plain").touch()
    assert path.stat().st_mode == plain.stat().st_mode


def test_a_full_disk_is_named_and_the_earlier_file_stays(tmp_path):
    (path := tmp_path / "file").write_text("earlier")
    with pytest.raises(OSError, match="No space") as failure, replacing(path) as draft:
        draft.write_text("half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert failure.value.filename == str(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


WRITER = """
import sys, pathlib
from nibblelm.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as draft:
    draft.write_text("half")
    print(draft, flush=True)
    input()
"""


def test_a_draft_stays_while_its_writer_lives_and_goes_after_a_kill(tmp_path):
    (foreign := tmp_path / ".nibblelm-mine.work").mkdir()
    argv, pipe = [sys.executable, "-c", WRITER, tmp_path / "killed"], subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, text=True) as writer:
        draft = Path(writer.stdout.readline().strip())
        with work_folder(beside=tmp_path / "other"):
            assert draft.read_text() == "half"
        writer.kill()
    with work_folder(beside=tmp_path / "other") as ours, replacing(tmp_path / "next"):
        assert ours.is_dir()
    assert set(tmp_path.iterdir()) == {foreign, tmp_path / "next"}


def test_a_rewritten_file_keeps_its_mode_and_its_links(tmp_path):
    (tmp_path / "synced").mkdir()
    (real := tmp_path / "synced/chat").write_text("earlier")
    real.chmod(0o600)
    (link := tmp_path / "chat").symlink_to("synced/chat")
    with replacing(link) as draft:
        draft.write_text("later")
    assert (link.is_symlink(), real.read_text(), real.stat().st_mode & 0o777) == (
        True,
        "later",
        0o600,
    )


def test_missing_folders_are_made_but_not_left_by_a_failure(tmp_path):
    with pytest.raises(KeyboardInterrupt), replacing(path := tmp_path / "a/b/file"):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []
    with replacing(path) as draft:
        draft.write_text("whole")
    assert path.read_text() == "whole"
