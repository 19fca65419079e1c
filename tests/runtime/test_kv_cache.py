import numpy as np
import pytest

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.cli import main
from nibblelm.runtime.programs.loading import load_program

TOKENS = [7 * index % 200 + 5 for index in range(100)]


def test_int8_is_smaller_and_close(tiny_float_artifact):
    fp16, int8 = (nibblelm.load(tiny_float_artifact, kv_cache=kind) for kind in (None, "int8"))
    assert (fp16.kv_cache, int8.kv_cache) == ("fp16", "int8")
    expected = fp16.logits(TOKENS)
    assert 0 < np.linalg.norm(int8.logits(TOKENS) - expected) < 0.05 * np.linalg.norm(expected)

    artifact = Artifact.open(tiny_float_artifact)
    assert (
        load_program(artifact, 1, "int8").page_bytes < 0.65 * load_program(artifact, 1).page_bytes
    )


def test_a_prefix_that_ends_inside_an_int8_page_is_reused_exactly(tiny_artifact):
    model = nibblelm.load(tiny_artifact, kv_cache="int8")
    cold = model.logits(TOKENS)[-1:]
    model.clear_cache()
    model.logits([*TOKENS[:45], 3, 3, 3])
    assert np.array_equal(model.logits(TOKENS, start=99), cold)


def test_what_cannot_be_honoured_is_refused(tiny_artifact, tiny_checkpoint, capsys):
    with pytest.raises(nibblelm.NibbleError, match="'fp16' or 'int8', not 'int4'"):
        nibblelm.load(tiny_artifact, kv_cache="int4")
    with pytest.raises(SystemExit):
        main(["generate", str(tiny_checkpoint), "--eager", "--kv-cache", "int8"])
    assert "either it or --kv-cache" in capsys.readouterr().err
