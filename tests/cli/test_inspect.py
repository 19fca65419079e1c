import json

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
