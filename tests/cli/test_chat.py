import io
import json
import os
import re
import signal
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input

import nibblelm
from nibblelm.checkpoints.source import ModelSource
from nibblelm.cli.chat_input import typed_lines
from nibblelm.cli.chat_session import ChatSession
from tests.tiny import make_llama2c_checkpoint


@pytest.fixture
def chat(cli, tiny_artifact, monkeypatch):
    def run(lines, *flags):
        data = lines if isinstance(lines, bytes) else lines.encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), newline="\n"))
        return cli("chat", tiny_artifact, "--seed", 1, "--max-new-tokens", 6, *flags)

    return run


def replies(outcome):
    rows = map(json.loads, outcome.out.splitlines())
    return [(row["prompt_tokens"], row["token_ids"]) for row in rows]


def test_a_pipe_needs_neither_torch_nor_the_line_editor(cli_process, tiny_artifact):
    flags = ("--system", "Once", "--prompt", "/bye", "--seed", 1, "--max-new-tokens", 6)
    done = cli_process("chat", tiny_artifact, *flags, without=("torch", "prompt_toolkit"))
    prompt = [{"role": "system", "content": "Once"}, {"role": "user", "content": "/bye"}]
    expected = nibblelm.load(tiny_artifact).generate(prompt, seed=1, max_new_tokens=6)
    assert (done.status, done.out.split()) == (0, expected.text.split())


def test_a_bom_crlf_and_blank_lines_change_nothing(chat):
    plain = replies(chat("Hello\nwhy\n", "--json"))
    assert len(plain) == 2
    assert replies(chat("\ufeffHello\r\n\r\n  \r\nwhy", "--json")) == plain


def test_undo_reset_and_bye(chat):
    first, second, again, afresh = replies(
        chat("Hello\nwhy\n/undo\nwhy\n/RESET\n/undo\nHello\n/bye\nHello\n", "--json")
    )
    assert first == afresh != second == again


def test_amnesia_answers_each_message_alone(chat):
    done = chat("Hello\nHello\n", "--json", "--amnesia", "--system", "Once")
    first, second = replies(done)
    assert first == second
    assert "dropped" not in done.err


def test_a_saved_chat_goes_on_in_another_run(chat, tmp_path):
    path = tmp_path / "my chat.json"
    _, expected = replies(chat(f"Hello\n/save {path}\nwhy\n", "--json", "--system", "Once"))
    assert replies(chat(f'/load "{path}"\nwhy\n', "--json")) == [expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"/sav x", "not a command"),
        (b"/save", "Usage: /save FILE"),
        (b"/load missing.json", "missing.json: No such file"),
        (b"/save /dev/null/chat.json", "/dev/null/chat.json: Not a directory"),
        (b"/save a\0b", "NUL character"),
        (b"/load ~\0", "NUL character"),
        (b"caf\xe9", "not valid UTF-8"),
        (b"cat " * 3000, "too long"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_line_is_reported_and_the_chat_goes_on(chat, line, cause):
    done = chat(b"Hello\n" + line + b"\nwhy\n", "--json")
    assert (done.status, replies(done)) == (1, replies(chat("Hello\nwhy\n", "--json")))
    assert cause in done.err


def test_a_path_or_a_leading_space_is_a_message(chat):
    assert len(replies(chat("/usr/bin\n /bye\n", "--json"))) == 2


def test_a_full_context_is_announced(chat):
    done = chat("Hello\n" * 8 + "/stats\n", "--context", 128)
    assert done.status == 0
    assert "dropped the oldest" in done.err
    assert re.search(r"Turns +8, of which \d dropped\nContext +\d+ of 128 tokens", done.err)


def test_the_trace_shows_each_position_written(chat):
    done = chat("Hello\nwhy\n", "--json", "--trace-cache")
    first, second = map(json.loads, done.out.splitlines())
    size, reused = first["prompt_tokens"], second["cached_tokens"]
    assert f"reused none, wrote 0-{size - 1}]\n[cache: reused none, wrote {size}-" in done.err
    assert f"reused 0-{reused - 1}, wrote {reused}-{second['prompt_tokens'] - 1}]" in done.err


def test_a_template_and_its_arguments_can_be_given(chat, tiny_artifact, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ opening }} {{ messages[-1].content }}")
    done = chat("cat\n", "--json", "--chat-template", template, "--template-arg", "opening=Once")
    expected = nibblelm.load(tiny_artifact).generate("Once cat", seed=1, max_new_tokens=6)
    assert replies(done) == [(expected.prompt_tokens, expected.token_ids)]


@pytest.mark.real_model
def test_a_model_without_a_template_is_refused_before_the_first_turn(cli, export, tmp_path):
    artifact = export(ModelSource(None, checkpoint_path=make_llama2c_checkpoint(tmp_path)))
    cli("chat", artifact).assert_refused("no chat template", "--chat-template", "generate")


@pytest.fixture
def signalling(monkeypatch):
    """Sends this process the given signals, one at each piece of text."""

    def arrange(*signals):
        pending = list(signals)

        def send(self, part):
            if pending:
                os.kill(os.getpid(), pending.pop())

        monkeypatch.setattr(ChatSession, "_print_part", send)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner may ignore it
    yield arrange
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_ends_only_the_reply(chat, signalling):
    signalling(signal.SIGINT)
    done = chat("Hello\nwhy\n/stats\n", "--json")
    assert (done.status, len(replies(done))) == (0, 1)
    assert re.search(r"Turns +2\n", done.err)


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT] * 2])
def test_sigterm_or_a_second_ctrl_c_ends_a_piped_chat(chat, signalling, signals):
    signalling(*signals)
    done = chat("Hello\n" * 4, "--json")
    assert done.status and not done.out


def test_each_reply_has_its_own_profile(chat):
    done = chat("Hello\n/stats\nwhy\n", "--profile")
    assert (done.status, done.err.count("Profile"), done.err.count("sampling")) == (0, 2, 2)


def test_the_editor_keeps_a_paste_whole(capfd):
    paste, alt_enter, ctrl_c, ctrl_d = "\x1b[200~a\r\nb\x1b[201~", "\x1b\r", "\3", "\4"
    with create_pipe_input() as keys, create_app_session(input=keys):
        keys.send_text(f"{paste}\roops{ctrl_c}c{alt_enter}d\r{ctrl_d}")
        assert list(typed_lines([])) == ["a\nb", "c\nd"]
    assert capfd.readouterr().out == ""
