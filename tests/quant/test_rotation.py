import pytest
import torch

from nibblelm.checkpoints.loader import open_checkpoint
from nibblelm.checkpoints.source import ModelSource
from nibblelm.models.decoder import decoder_logits
from nibblelm.quant.rotation import RotatedWeights
from tests.tiny import make_hf_model


@pytest.mark.parametrize("tied", [True, False])
def test_rotation_changes_the_weights_but_not_the_logits(tmp_path, tied):
    folder = make_hf_model(tmp_path, tie_word_embeddings=tied, attention_bias=True, mlp_bias=True)
    checkpoint = open_checkpoint(ModelSource(str(folder)))
    rotated = RotatedWeights(checkpoint)
    tokens = torch.randint(384, (2, 40), generator=torch.Generator().manual_seed(0))

    expected = decoder_logits(checkpoint, tokens)
    error = (decoder_logits(rotated, tokens) - expected).norm() / expected.norm()
    assert error < (5e-3 if tied else 1e-4)  # a tied table's basis is stored in fp16
    mlps = (weights.block(checkpoint.spec.blocks[1]) for weights in (rotated, checkpoint))
    assert not torch.allclose(*(mlp.linears["down"].weight for mlp in mlps))


def test_a_tied_table_is_smallest_where_its_tokens_are_common(tiny_checkpoint):
    checkpoint = open_checkpoint(ModelSource(str(tiny_checkpoint)))

    def share(weights):  # a row's rounding error grows with its length
        energy = weights.embedding().square().sum(1)
        return energy[:8].mean() / energy.mean()

    fitted = RotatedWeights(checkpoint, torch.arange(8))
    assert share(fitted) < 0.3 * share(RotatedWeights(checkpoint))
    again = RotatedWeights(checkpoint, basis=fitted.table_basis())
    assert again.embedding().dist(fitted.embedding()) < 2e-3 * fitted.embedding().norm()
