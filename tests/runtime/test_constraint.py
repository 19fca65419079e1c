import json
import re
import threading

import jsonschema
import numpy as np
import pytest

import nibblelm
from nibblelm.errors import OptionError
from nibblelm.runtime.artifact import Artifact
from nibblelm.runtime.constraint import ConstraintCompiler
from nibblelm.runtime.options import Options
from nibblelm.runtime.tokenizer import open_tokenizer
from tests.tiny import make_llama2c_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["dog", "café"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module", params=["huggingface", "sentencepiece"])
def model(request, tiny_artifact, export, tmp_path_factory):
    if request.param == "huggingface":
        return nibblelm.load(tiny_artifact)
    return nibblelm.load(export(make_llama2c_checkpoint(tmp_path_factory.mktemp("llama2c"))))


def test_a_random_model_is_held_to_a_schema(model):
    replies = [model.generate("the", json_schema=SCHEMA, seed=seed) for seed in range(10)]
    for done in replies:
        assert done.finish_reason == "stop"
        jsonschema.validate(json.loads(done.text), SCHEMA)
    assert len({done.text for done in replies}) > 5


@pytest.mark.parametrize("pattern", [r" [0-9]{3}-[a-f]{2,4}", "(oui|não|是)!", "<think>a</think>b"])
def test_a_random_model_is_held_to_a_pattern(model, pattern):
    for seed in range(5):
        assert re.fullmatch(pattern, model.generate("the", regex=pattern, seed=seed).text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex cannot be used"),
        ({"regex": "a" * 100_001}, "limit of 100,000"),
        ({"json_schema": {"type": "text"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "#"}}, "no text can satisfy it"),
        ({"grammar": "start: start"}, "no text can satisfy it"),
        ({"json_schema": "{}"}, "must be a JSON object"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_constraint_that_cannot_hold_is_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        model.stream("the", **options)


@pytest.mark.parametrize(("links", "key"), [(2900, None), (2000, "allOf")])
def test_the_longest_chain_of_references_is_followed(model, links, key):
    references = ({"$ref": f"#/$defs/{to}"} for to in range(1, links + 1))
    chain = [{key: [each]} if key else each for each in references] + [{"const": 7}]
    schema = {"$ref": "#/$defs/0", "$defs": {str(at): link for at, link in enumerate(chain)}}
    assert model.generate("the", json_schema=schema).text == "7"
    assert threading.stack_size() == 0


def test_an_open_thought_is_free_and_a_position_may_be_masked_twice(tiny_artifact):
    tokenizer = open_tokenizer("huggingface", Artifact.open(tiny_artifact).read("tokenizer"))
    constraint = ConstraintCompiler(tokenizer, 384, (2,)).compile(Options(regex="7"), 1, True)

    def allowed(text):
        logits = np.zeros(384, np.float32)
        constraint.mask(logits, [5, *tokenizer.encode(text)])
        return np.flatnonzero(logits == 0).tolist()

    assert len(allowed("why</think")) == 384
    assert allowed("why</think>") == allowed("why</think>") == tokenizer.encode("7")
    assert allowed("why</think>7") == allowed("why</think>7") == [2]
