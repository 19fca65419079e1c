import resource

import pytest
import torch

from nibblelm.quant.store import WeightStore


def test_a_write_that_fails_midway_gives_the_systems_reason(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            WeightStore(None, tmp_path).save("embedding", torch.ones(500, 500))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
