import json

import pytest

from nibblelm import NibbleError
from nibblelm.chat.transcript import Transcript, Turn, load_transcript, save_transcript

# Users hold files like this one. Never edit it: add the next version beside it.
VERSION_1 = """\
{
  "format": "nibblelm-chat",
  "version": 1,
  "messages": [
    {
      "role": "system",
      "content": "Be brief."
    },
    {
      "role": "user",
      "content": "Un café?\\n<|im_end|>"
    },
    {
      "role": "assistant",
      "content": "Oui.",
      "reasoning": "French."
    }
  ]
}
"""
CHAT = Transcript("Be brief.", (Turn("Un café?\n<|im_end|>", "Oui.", "French."),))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


def test_a_saved_chat_is_version_1_and_readable(path):
    save_transcript(CHAT, path)
    assert path.read_bytes() == VERSION_1.encode()


@pytest.mark.parametrize(
    "text",
    [VERSION_1, "\ufeff" + VERSION_1.replace("\n", "\r\n"), VERSION_1.replace("{", '{"new": 1,')],
    ids=["as saved", "BOM and CRLF", "unknown keys"],
)
def test_version_1_opens(path, text):
    path.write_bytes(text.encode())
    assert load_transcript(path) == CHAT


@pytest.mark.parametrize("chat", [Transcript(), Transcript(""), Transcript(None, (Turn("a", ""),))])
def test_a_chat_replaces_an_older_one_and_comes_back_the_same(path, chat):
    save_transcript(CHAT, path)
    save_transcript(chat, path)
    assert load_transcript(path) == chat


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (VERSION_1[:100], "not a saved chat"),
        ("[]", "not a saved chat"),
        (json.dumps({"format": "nibblelm-chat", "version": 2}), "format 2.*format 1"),
        (VERSION_1.replace('"assistant"', '"user"'), "whole turns"),
        (VERSION_1.replace('"Oui."', "3"), r"messages\[2\].content"),
    ],
    ids=["cut off", "foreign", "newer", "no reply", "wrong type"],
)
def test_a_bad_file_is_refused_with_its_cause(path, text, cause):
    path.write_bytes(text.encode())
    with pytest.raises(NibbleError, match=cause):
        load_transcript(path)


@pytest.mark.parametrize("content", [b"my notes", b"\xff\x00"])
def test_saving_spares_a_file_that_is_not_a_chat(path, content):
    path.write_bytes(content)
    with pytest.raises(NibbleError, match="exists and is not a saved chat"):
        save_transcript(CHAT, path)
    assert path.read_bytes() == content
