import resource
from pathlib import Path

import pytest
import torch

from nibblelm.models.mixers.gated_mlp import GatedMLP
from nibblelm.models.spec import Block
from nibblelm.models.weights import BlockWeights, Linear
from nibblelm.quant.store import WeightStore


def test_a_write_that_fails_midway_gives_the_systems_reason(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            WeightStore(None, tmp_path).save("embedding", torch.ones(500, 500))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's list of mappings")
def test_gains_and_biases_do_not_keep_a_block_in_memory(tmp_path):
    store, block = WeightStore(None, tmp_path), Block(0, GatedMLP(8))
    linears = {"down": Linear(torch.ones(8, 8), torch.ones(8))}
    store.save(block, BlockWeights(linears, {"norm": torch.ones(8)}))
    own = store.block(block)
    kept = own.floats["norm"], own.linears["down"].bias
    assert str(tmp_path) in Path("/proc/self/maps").read_text()
    del own
    assert str(tmp_path) not in Path("/proc/self/maps").read_text() and all(kept[0] == kept[1])
