"""What torchchat's users type: the lines of docs/torchchat.md, and the flags that we lack."""

import io
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import nibblelm
from nibblelm.checkpoints import download
from nibblelm.cli import build_parser, torchchat
from nibblelm.errors import NibbleError
from nibblelm.quant.recipe import parse_recipe
from tests.hub import publish, serving_hub
from tests.tiny import make_llama2c_checkpoint

PAGE = (Path(__file__).parents[2] / "docs" / "torchchat.md").read_text(encoding="utf-8")
GUIDE = PAGE.partition("## Coming from ExecuTorch")[0]
LINES = [shlex.split(line) for line in re.findall(r"^nibblelm (.*)", GUIDE, re.MULTILINE)]
EXPORT_ALIAS, GENERATE_PTE, EXPORT_FILE, EXPORT_PT2, GENERATE_PT2, CHAT, EVAL = LINES
MOBILE = {"embedding": {"bitwidth": 4, "groupsize": 32}, "linear:a8w4dq": {"groupsize": 256}}

# Every flag of torchchat's parser that is not also one of ours in the same command.
REFUSED = """
    --gui --chat --dso-path --output-dso-path --snapshot-path --output-snapshot-path
    --quantized-state-path --dcp-dir --params-table --draft-checkpoint-path --draft-quantize
    --speculate-k --distributed --pp --tp --chpt-from --image-prompts --modality
    --attention-backend --accumulate-tokens
"""
NEEDLESS = """
    --compile --compile-prefill --max-autotune --dynamic-shapes --sequential-prefill
    --is-chat-model -v
"""


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    with serving_hub(tmp_path_factory.mktemp("hub"), monkeypatch) as server:
        yield server


@pytest.fixture
def files(hub, tmp_path, monkeypatch):
    """Work in a folder with one model in all of torchchat's layouts. The Hub has it too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "download_stories_tokenizer", lambda _: Path("tokenizer.model"))
    monkeypatch.setattr("nibblelm.export.quantize.default_tokens", lambda spec: 1024)
    shutil.move(make_llama2c_checkpoint(tmp_path), "stories15M.pt")
    publish(hub, "karpathy/tinyllamas/stories15M.pt", Path("stories15M.pt"))
    Path("mobile.json").write_text(json.dumps(MOBILE))
    params = {"dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "multiple_of": 32}
    Path("params.json").write_text(json.dumps(params | {"norm_eps": 1e-5, "vocab_size": -1}))
    state = torch.load("stories15M.pt", weights_only=True)["model"]
    torch.save(state, "consolidated.00.pth")
    for prefix in ("layers.0.attention", "layers.1.attention"):
        parts = [state.pop(f"{prefix}.w{part}.weight") for part in "qkv"]
        state[f"{prefix}.wqkv.weight"] = torch.cat(parts)
    torch.save(state, "model.pth")


def succeed(cli, *argv):
    outcome = cli(*argv)
    assert outcome.status == 0, outcome.err
    return outcome


@pytest.mark.real_model
def test_exporting_an_alias_and_generating(cli, files, hub):
    assert "since 256 does not fit width 64" in succeed(cli, *EXPORT_ALIAS).err
    Path("stories15M.pt").unlink()
    for folder in (hub.root, hub.downloads):
        shutil.rmtree(folder)
    assert "First token" in succeed(cli, *GENERATE_PTE).err
    others = "--seed 0 --num-samples 2 --device fast --hf-token none --model-directory . --json"
    samples = succeed(cli, *GENERATE_PTE, *others.split()).out.splitlines()
    model = nibblelm.load("stories15M.pte", threads=1)
    defaults = {"max_new_tokens": 200, "temperature": 0.8, "top_k": 200}
    assert [json.loads(sample)["text"] for sample in samples] == [
        model.generate("Hello my name is", seed=seed, **defaults).text for seed in (0, 1)
    ]


@pytest.mark.real_model
def test_exporting_a_file_and_evaluating(cli, files, monkeypatch):
    from nibblelm.verify import tasks

    def score_tasks(model, names, limit, progress):
        assert (model.manifest.model, model.manifest.recipe) == ("stories15M", recipe)
        return [tasks.TaskScore(name, f"of {limit}", "none", 1, None) for name in names]

    recipe = parse_recipe(MOBILE).as_json()
    monkeypatch.setattr(tasks, "score_tasks", score_tasks)  # WikiText is a download
    succeed(cli, *EXPORT_FILE)
    assert succeed(cli, *EVAL).out.startswith("wikitext of 5")


@pytest.mark.real_model
def test_exporting_a_package_and_generating(cli, files):
    succeed(cli, *EXPORT_PT2)
    expected = nibblelm.load("m.pt2", threads=1).generate("Hello, my name is", temperature=0)
    assert succeed(cli, *GENERATE_PT2).out == f"{expected.text}\n"


@pytest.mark.real_model
def test_chatting_with_metas_files(cli, files, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n/bye\nUnread\n"))
    (reply,) = succeed(cli, *CHAT, "--json", "--max-new-tokens", 8).out.splitlines()
    assert json.loads(reply)["token_ids"]


@pytest.mark.parametrize("flag", REFUSED.split())
def test_a_flag_that_we_lack_is_refused_with_advice(cli, flag):
    cli("generate", "stories15M", flag, "2").assert_refused(f"{flag} is not supported: ", status=2)
    assert f"{flag}`" in GUIDE


@pytest.mark.parametrize(
    ("argv", "advice"),
    [
        ("browser llama3", "nibblelm server"),
        ("export stories15M --output-dso-path=m.so", "use --output-aoti-package-path"),
        ("export stories15M --output-pte-path m.pte --seed 1", "leave it out"),
        ("generate stories15M --max-seq-length 64", "--context"),
        ("generate stories15M --profile trace", "takes no file"),
        ("generate stories15M --profile --colour", "unrecognized arguments: --colour"),
        ("eval stories15M", "--tasks"),
    ],
)
def test_other_habits_are_refused_with_advice(cli, argv, advice):
    cli(*argv.split()).assert_refused(advice, status=2)


def test_needless_flags_are_reported_and_change_nothing(cli, tiny_artifact):
    greedy = (tiny_artifact, "--temperature", 0, "--max-new-tokens", 8, "--threads", 1)
    _, out, err = succeed(cli, "generate", *NEEDLESS.split(), *greedy)
    assert out == succeed(cli, "generate", *greedy).out
    assert all(f"{flag} has no effect" in err and f"`{flag}`" in GUIDE for flag in NEEDLESS.split())


def test_our_own_flags_win_and_help_shows_no_others(cli):
    argv = ["batch", "m.pte", "rows.txt", "--chat", "--seed", "3"]
    args = build_parser(argv).parse_args(argv)
    assert (args.chat, args.seed) == (True, 3)
    shown = set(re.findall(r"-[\w-]+", cli("generate", *NEEDLESS.split(), "--help").out))
    hidden = set(" ".join([*torchchat.REFUSED, *torchchat.NEEDLESS]).split())
    assert shown & hidden == {"--seed", "--profile"}


def test_the_device_flag_wins_over_a_recipes_executor():
    recipe = MOBILE | {"executor": {"accelerator": "cuda"}}
    assert parse_recipe(recipe, device="cpu") == parse_recipe(MOBILE)
    with pytest.raises(NibbleError, match="--device"):
        parse_recipe(recipe)
