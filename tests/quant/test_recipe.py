import json

import pytest

from nibblelm.errors import NibbleError
from nibblelm.quant.recipe import Recipe, Scheme, parse_recipe

TORCHCHAT = {"embedding": {"bitwidth": 4, "groupsize": 32}, "linear:a8w4dq": {"groupsize": 256}}


def test_inline_file_and_dict_agree(tmp_path):
    path = tmp_path / "mobile.json"
    path.write_text(json.dumps(TORCHCHAT, indent=1), encoding="utf-8-sig", newline="\r\n")
    for form in (TORCHCHAT, json.dumps(TORCHCHAT), path, str(path)):
        assert parse_recipe(form) == Recipe(Scheme(4, 32), Scheme(4, 256), Scheme(4, 256))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (None, Recipe(*[Scheme(4, 32)] * 3)),
        ("INT8", Recipe(*[Scheme(8, 32)] * 3)),
        ("none", Recipe()),
        ({"embedding": {"packed": True}}, Recipe(Scheme(8, None))),
        *[({"embedding": {"groupsize": n}}, Recipe(Scheme(8, None))) for n in (0, -1, "none")],
        ({"embedding:wx": {"bitwidth": 8, "groupsize": 64}}, Recipe(Scheme(8, 64))),
        ({"linear:int8": {"node_type": "!output"}}, Recipe(layers=Scheme(8, None))),
        (
            {"linear:int8": {"node_type": "output"}, "linear:int4": {}},
            Recipe(layers=Scheme(4, 256), head=Scheme(8, None)),
        ),
        (
            {"executor": {"accelerator": "fast"}, "precision": {"dtype": "half"}},
            Recipe(dtype="fp16"),
        ),
    ],
)
def test_schemes(given, expected):
    assert parse_recipe(given) == expected


def test_dtype_flag_wins():
    assert parse_recipe({"precision": {"dtype": "bf16"}}, "float32").as_json()["dtype"] == "fp32"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("int5", "int4, quality, int8, none"),
        ("{'embedding': {}}", "not a JSON object"),
        ({"linear:gptq": {}}, "linear:gptq"),
        ({"embedding": 4}, "embedding"),
        ({"embedding": {"group_size": 32}}, "group_size"),
        ({"embedding": {"groupsize": -5}}, "groupsize"),
        ({"linear:a8wxdq": {"bitwidth": 7}}, "bitwidth 7"),
        ({"linear:a8wxdq": {"has_weight_zeros": True}}, "has_weight_zeros"),
        ({"linear:int4": {}, "linear:int8": {}}, "would do nothing"),
        ({"precision": {"dtype": "fp8"}}, "fp8"),
        ({"executor": {"accelerator": "cuda"}}, "cuda"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(NibbleError, match=message):
        parse_recipe(given)
