from dataclasses import replace

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.verify import speed


def test_rates_count_only_the_tokens_that_took_work(tiny_artifact):
    model = nibblelm.load(tiny_artifact)
    speed.cold_run(model, 100, 9)
    cold = speed.cold_run(model, 100, 9)
    assert speed.prefill_rate(cold).tokens == 100
    assert speed.prefill_rate(replace(cold, cached_tokens=64)).tokens == 36
    assert speed.decode_rate([cold, cold]).tokens == 16


def test_a_token_reads_a_tied_table_whole_and_one_row_of_an_untied_one(tiny_artifact):
    tied = Artifact.open(tiny_artifact).manifest
    assert speed.weight_bytes_per_token(tied) == tied.weight_bytes

    table = next(matrix for matrix in tied.matrices if matrix.name == "embedding")
    untied = replace(tied, matrices=(*tied.matrices, replace(table, name="head")))
    row_bytes = 64 // 2 + 2 * 2  # 64 nibbles and two fp16 scales
    assert speed.weight_bytes_per_token(untied) == tied.weight_bytes + row_bytes
