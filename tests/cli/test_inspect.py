import json
import re
import subprocess
import sys

import msgspec
import pytest

from nibblelm.artifact.manifest import Manifest
from nibblelm.artifact.reader import Artifact


def test_the_table_counts_the_checkpoints_linears(cli, tiny_artifact):
    status, out, err = cli("inspect", tiny_artifact)
    assert (status, err) == (0, "")
    assert "15 in int4, groups of 32" in out  # 7 in each of 2 layers, and the tied head
    assert "shared with the head" in out


def test_json_is_the_whole_manifest(cli, tiny_artifact):
    printed = json.loads(cli("inspect", tiny_artifact, "--json").out)
    assert msgspec.convert(printed, Manifest) == Artifact.open(tiny_artifact).manifest


@pytest.mark.real_model
def test_every_linear_of_the_real_model_is_quantized(cli, smol_artifact):
    out = cli("inspect", smol_artifact).out
    assert "211 in int4, groups of 32" in out
    assert "4.50" in out


@pytest.mark.real_model
@pytest.mark.parametrize(("context", "kv_cache"), [(128, "int8"), (2048, "fp16")])
def test_the_memory_estimate_is_within_15_percent(cli, smol_artifact, context, kv_cache):
    flags = [smol_artifact, "--context", str(context), "--kv-cache", kv_cache]
    estimate = json.loads(cli("inspect", *flags, "--json").out)["memory"]["peak"]
    command = [sys.executable, "-m", "nibblelm", "generate", *flags, "--threads", "1"]
    prompt = " a" * (context - 2)
    run = subprocess.run(command, input=prompt, capture_output=True, text=True, check=True)
    measured = float(re.search(r"Peak memory +([\d.]+) MB", run.stderr)[1]) * 1e6
    assert estimate == pytest.approx(measured, rel=0.15)
    assert f"about {estimate / 1e6:.1f} MB" in cli("inspect", *flags).out


def test_a_context_past_the_models_has_no_estimate(cli, tiny_artifact):
    status, _, err = cli("inspect", tiny_artifact, "--context", 10**9)
    assert status == 1 and "more than this model's" in err
