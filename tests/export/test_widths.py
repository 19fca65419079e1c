"""Files with codes of 3, 5 and 6 bits, and with ranges of rows."""

import numpy as np
import pytest
import torch

import nibblelm
from nibblelm.artifact.reader import Artifact
from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from nibblelm.progress import silent
from nibblelm.quant.activations import round_inputs
from nibblelm.quant.codecs import CODECS
from nibblelm.quant.packing import PANEL_SCALES
from nibblelm.quant.plan import Format
from nibblelm.quant.simulation import simulated_logits
from nibblelm.quant.store import WeightStore
from nibblelm.verify.stored_matrices import StoredMatrices
from tests.mixed_widths import MixedWeights, export_mixed
from tests.tiny import make_hf_model

pytestmark = pytest.mark.real_model
TOKENS = list(range(5, 384, 9))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_hf_model(tmp_path_factory.mktemp("tiny"), attention_bias=True)


@pytest.fixture(scope="module")
def mixed(model, tmp_path_factory):
    return export_mixed(model, tmp_path_factory.mktemp("mixed") / "model.pte", check=False)


@pytest.fixture(scope="module")
def weights(model, mixed):
    codecs = {codec.name: codec for codec in CODECS}
    plan = {
        it.name: Format(codecs[it.encoding], 32) for it in Artifact.open(mixed).manifest.matrices
    }
    return MixedWeights(open_checkpoint(ModelSource(str(model))), plan, PANEL_SCALES)


def test_a_mixed_file_computes_what_is_simulated(mixed, weights, tmp_path):
    (store := WeightStore(weights.spec, tmp_path)).save_all(weights, silent)
    expected = simulated_logits(store, torch.tensor([TOKENS]), round_inputs)[0].numpy()
    loaded = nibblelm.load(mixed, threads=2)
    assert {"operator:embedding_v2", "operator:linear_v4"} <= set(loaded.manifest.features)
    # The fp16 KV cache moves some activations to the next int8.
    assert np.linalg.norm(loaded.logits(TOKENS) - expected) < 0.05 * np.linalg.norm(expected)


def test_matrices_are_read_back_with_their_ranges(mixed, weights):
    stored, block = StoredMatrices(Artifact.open(mixed)), weights.spec.blocks[0]
    linears = {block.name_of(name): it.weight for name, it in weights.block(block).linears.items()}
    assert len(linears["layers.0.qkv"].ranges) > 1
    for name, matrix in (linears | {"embedding": weights.embedding()}).items():
        assert torch.equal(stored.read(name).dequantize(), matrix.dequantize())


@pytest.mark.slow
def test_a_mixed_package_has_the_ptes_logits(model, mixed, tmp_path):
    package = export_mixed(model, tmp_path / "model.pt2", check=False)
    expected = nibblelm.load(mixed, threads=1).logits(TOKENS)
    np.testing.assert_array_equal(nibblelm.load(package, threads=1).logits(TOKENS), expected)


def test_torchchats_bit_widths_are_stored(model, tmp_path):
    recipe = {"embedding:wx": {"bitwidth": 5}, "linear:a8wxdq": {"bitwidth": 3, "groupsize": 32}}
    manifest = export_model(
        model, tmp_path / "m.pte", quantize=recipe, calibrate="off", check=False
    )
    assert {it.encoding for it in manifest.matrices} == {"int3", "int5"}


@pytest.mark.parametrize("bits", [3, 5, 6])
def test_xnnpack_refuses_a_width_that_it_lacks(model, tmp_path, bits):
    recipe = {"linear:a8wxdq": {"bitwidth": bits}}
    with pytest.raises(NibbleError, match=f"in int{bits}, which this back end cannot store"):
        export_model(model, tmp_path / "model.pte", quantize=recipe, backend="xnnpack")
