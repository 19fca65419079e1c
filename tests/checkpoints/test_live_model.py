"""A model in memory is read as it computes, and is left as it was."""

import copy

import peft
import pytest
import torch
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from torchao.quantization.qat import Int8DynActInt4WeightQATQuantizer, QATConfig
from transformers import AutoTokenizer

import nibblelm
from nibblelm.checkpoints.loader import open_checkpoint, open_live_model
from nibblelm.checkpoints.source import ModelSource
from nibblelm.errors import NibbleError
from nibblelm.export import export_model
from nibblelm.models.decoder import decoder_logits
from tests.trained import A8W4, TOKENS, distance, load_model, logits_of, weight_only

W4 = weight_only(torch.int4, 32)  # with no rounding of activations, which a checkpoint lacks


@pytest.fixture(scope="module")
def tokenizer(tiny_checkpoint):
    return AutoTokenizer.from_pretrained(tiny_checkpoint)


@pytest.fixture
def model(tiny_checkpoint):
    return load_model(tiny_checkpoint)


@pytest.fixture
def opened(tokenizer, tmp_path):
    return lambda model: open_live_model(model, tokenizer, tmp_path / "files", ModelSource())


def tuned(model, config=None, **options):
    torch.manual_seed(0)
    options = {"target_modules": ["q_proj", "down_proj"]} | options
    model = peft.get_peft_model(model, config or peft.LoraConfig(**options))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data + 0.1 * torch.randn_like(parameter)
    return model


def quantized(model, config, kinds=torch.nn.Linear):
    quantize_(model, config, lambda module, _: isinstance(module, kinds))
    return model


def prepared(model, scheme=W4, **options):
    return quantized(model, QATConfig(scheme, step="prepare"), **options)


def merged(model):
    model.merge_adapter()
    return model


def disabled(model):
    model.base_model.disable_adapter_layers()
    return model


def state_of(model):
    tensors = model.state_dict().items()
    return (
        {name: getattr(it, "qdata", it).tolist() for name, it in tensors},
        [
            (
                type(it),
                it.training,
                id(vars(it).get("scale")),
                list(vars(it).get("merged_adapters", ())),
            )
            for it in model.modules()
        ],
        copy.deepcopy(model.config.to_dict()),
    )


KINDS = {
    "plain": lambda model: model,
    "training": lambda model: model.train(),
    "lora": tuned,
    "dora": lambda model: tuned(model, use_dora=True),
    "merged": lambda model: merged(tuned(model)),
    "disabled": lambda model: disabled(tuned(model, modules_to_save=["norm"])),
    "lora of a tied table": lambda model: tuned(model, target_modules=["embed_tokens"]),
    "modules to save": lambda model: tuned(model, modules_to_save=["lm_head", "norm"]),
    "trainable tokens": lambda model: tuned(model, trainable_token_indices=[7, 65]),
    "ia3": lambda model: tuned(model, peft.IA3Config()),
    "torchao": lambda model: quantized(model, W4),
    "prepared": prepared,
    "prepared table": lambda model: prepared(model, kinds=(torch.nn.Linear, torch.nn.Embedding)),
    "lora of prepared": lambda model: tuned(prepared(model)),
    "lora of torchao": lambda model: tuned(quantized(model, Int8WeightOnlyConfig())),
}


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, on tied tables
@pytest.mark.parametrize("kind", KINDS)
def test_it_is_read_as_it_computes_and_left_unchanged(model, opened, kind):
    model = KINDS[kind](model)
    expected, before = logits_of(model), state_of(model)
    assert distance(decoder_logits(opened(model), torch.tensor([TOKENS]))[0], expected) < 1e-4
    assert state_of(model) == before
    assert torch.equal(logits_of(model), expected)


def test_a_compiled_bf16_model_is_read_as_its_folder_is(tiny_checkpoint, opened):
    model = load_model(tiny_checkpoint, dtype=torch.bfloat16)
    model.model.layers[0] = torch.compile(model.model.layers[0], backend="eager")
    live, saved = (
        opened(torch.compile(model, backend="eager")),
        open_checkpoint(ModelSource(tiny_checkpoint)),
    )
    assert (live.name, live.spec, live.text.stop_ids) == (
        saved.name,
        saved.spec,
        saved.text.stop_ids,
    )
    assert live.text.chat_template == saved.text.chat_template
    assert torch.equal(live.matrix("layers.0.qkv"), saved.matrix("layers.0.qkv").bfloat16())


@pytest.mark.parametrize("converted", [False, True])
def test_the_quantizer_class_gives_its_codes(model, opened, converted):
    quantizer = Int8DynActInt4WeightQATQuantizer(groupsize=32)
    model = quantizer.prepare(model)
    final = quantizer.convert(copy.deepcopy(model))
    matrix = opened(final if converted else model).grid_matrix("layers.1.down")
    assert torch.equal(matrix.codes, final.model.layers[1].mlp.down_proj.weight)
    assert torch.equal(matrix.scales, final.model.layers[1].mlp.down_proj.scales)


@pytest.mark.real_model
def test_export_keeps_what_training_fitted(model, tokenizer, tmp_path):
    model, path = prepared(model, A8W4).train(), tmp_path / "model.pte"
    model.generation_config.eos_token_id = [2, 5]
    manifest = export_model(model, path, tokenizer=tokenizer, check=False, warn=lambda _: None)
    assert [it.name for it in manifest.matrices if not it.kept] == ["embedding"]
    assert manifest.text.stop_ids == (2, 5)
    assert distance(nibblelm.load(path, threads=1).logits(TOKENS), logits_of(model)) < 0.05
    assert list(tmp_path.iterdir()) == [path]


def test_refusals(model, tokenizer, tiny_checkpoint, tmp_path):
    prompted = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    for given, its_tokenizer, message in [
        (model, None, "needs its transformers tokenizer"),
        (tiny_checkpoint, tokenizer, "only with a model in memory"),
        (torch.nn.Linear(2, 2), tokenizer, "Linear is not a transformers model"),
        (copy.deepcopy(model).to("meta"), tokenizer, "offloaded"),
        (peft.get_peft_model(model, prompted), tokenizer, "virtual tokens"),
    ]:
        with pytest.raises(NibbleError, match=message):
            export_model(given, tmp_path / "model.pte", tokenizer=its_tokenizer)
    assert not list(tmp_path.iterdir())
