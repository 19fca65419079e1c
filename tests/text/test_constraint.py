import json
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

import nibblelm
from nibblelm.errors import NibbleError, OptionError
from nibblelm.options import Options
from nibblelm.runtime.engine.prefix_cache import CacheScope
from nibblelm.runtime.model import responder_of
from nibblelm.text.constraints import grammar_trial, matchers
from nibblelm.text.constraints.masks import ConstraintCompiler
from nibblelm.text.reasoning import Phase
from tests.tiny import make_llama2c_checkpoint

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 3, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["dog", "café"]}, "uniqueItems": True},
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
        ({"json_schema": {"type": "array", "maxContains": 1}}, "maxContains"),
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


PIECES = [
    *("", " ", "\n", "\n\n", "yes", " yes", "  yes", "no", " no", "y", "es", "7", " 7", "\u0667"),
    *("é", "\\", "d", "/", "why", "</think", ">", ">\n", ">no", '"', ' "', "<tool_call>"),
]
END = {""}  # the stop token


@pytest.fixture(scope="module")
def compiler():
    """For a tokenizer that adds a first space, and has a control token for one tag."""
    tokenizer = SimpleNamespace(
        token_bytes=lambda token: PIECES[token].replace("<tool_call>", "").encode(),
        control_ids={"<tool_call>": PIECES.index("<tool_call>")},
        adds_first_space=True,
    )
    return ConstraintCompiler(tokenizer, len(PIECES), (0,))


def follower(compiler, phase=Phase.START, starts_text=True, **options):
    """A function from the pieces of a reply so far to those that may come next."""
    mask = compiler.compile(Options(**options), phase, starts_text).masker(1)

    def allowed(*pieces):
        logits = np.zeros(len(PIECES), np.float32)
        mask(logits, [0, *map(PIECES.index, pieces)])
        return {PIECES[token] for token in np.flatnonzero(logits == 0)}

    return allowed


@pytest.mark.parametrize("options", [{"regex": "yes|no"}, {"grammar": 'start: "yes" | "no"'}])
@pytest.mark.parametrize("starts_text", [True, False])
def test_the_first_word_may_carry_a_space(compiler, options, starts_text):
    allowed = follower(compiler, starts_text=starts_text, **options)
    assert allowed() == {" ", "yes", " yes", "no", " no", "y"}
    assert allowed(" ") == {"yes", "no", "y"}
    assert allowed(" ", "y") == {"es"}
    assert follower(compiler, starts_text=starts_text, **options)(" yes") == END


def test_a_space_that_must_be_shown_is_not_the_one_that_is_dropped(compiler):
    assert follower(compiler, regex=" yes")() == {" ", "  yes"}
    assert follower(compiler, starts_text=False, regex=" yes")() == {" ", " yes"}


def test_what_a_grammar_ignores_may_not_come_first(compiler):
    allowed = follower(compiler, grammar='start: "y" "es"\n%ignore "/"')
    assert allowed() == {" ", "y", "yes", " yes"}
    assert allowed("y") == {"/", "es"}


def test_a_schema_and_a_grammar_allow_what_the_free_reply_would_write(compiler):
    assert follower(compiler, json_schema={"enum": ["yes"]})() == {" ", '"', ' "'}
    assert "<tool_call>" in follower(compiler, grammar='start: "<tool_call>" "7"')()


@pytest.mark.parametrize("prompt", ["the", [{"role": "user", "content": "the"}]])
def test_a_pattern_that_the_free_reply_matches_leaves_it_alone(tiny_artifact, prompt):
    model = nibblelm.load(tiny_artifact, threads=1)
    bias = dict.fromkeys(responder_of(model).tokenizer.encode(" the"), 100)
    options = {"logit_bias": bias, "max_new_tokens": 3, "temperature": 0}
    free = model.generate(prompt, **options)
    held = model.generate(prompt, regex=f"{free.text}|no", **options)
    assert (held.text, held.token_ids) == (free.text, free.token_ids)


def test_the_space_after_a_raw_prompt_is_left_out_of_the_text(model):
    pieces = map(responder_of(model).tokenizer.token_bytes, range(model.manifest.vocab_size))
    token, word = next(it for it in enumerate(pieces) if re.fullmatch(b" [a-z]+", it[1]))
    done = model.generate("a", regex=f"{word.decode().strip()}|7", logit_bias={token: 100})
    assert (f" {done.text}", done.token_ids) == (word.decode(), [token])


def test_a_thought_is_free_and_whitespace_may_follow_it(compiler):
    allowed = follower(compiler, Phase.THOUGHT, regex="7")
    thought = ("why", "</think", ">\n")
    assert allowed("why") == set(PIECES)
    assert allowed("why", "</think") == set(PIECES) - {">no"}
    assert allowed(*thought) == allowed(*thought) == {" ", "\n", "\n\n", "7", " 7"}
    assert allowed(*thought, *"\n\n\n\n") == {"7", " 7"}
    assert allowed(*thought, *"\n\n\n\n", " 7") == allowed(*thought, *"\n\n\n\n", " 7") == END
    with pytest.raises(OptionError, match=r"regex .* whitespace"):
        follower(compiler, Phase.THOUGHT, regex=" 7")


@pytest.mark.parametrize(
    ("options", "written", "expected"),
    [
        ({"regex": r"y\d"}, ["y"], {"7"}),
        ({"regex": r"y[\d/]"}, ["y"], {"7", "/"}),
        ({"regex": r"y[^\D]"}, ["y"], {"7"}),
        ({"regex": r"y\w"}, ["y"], {"7", "d", "y"}),
        ({"regex": r"y\p{Nd}"}, ["y"], {"7", "\u0667"}),
        ({"regex": r"\\d"}, ["\\"], {"d"}),
        ({"grammar": '# a "/\nstart: "/" /\\/?\\d/ // \\d/'}, ["/"], {"7", "/"}),
        ({"grammar": r'start: "/\\d/"'}, ["/", "\\"], {"d"}),
        ({"json_schema": {"type": "string", "pattern": r"^\d$"}}, ['"'], {"7"}),
    ],
)
def test_digits_and_word_characters_are_ascii(compiler, options, written, expected):
    assert follower(compiler, **options)(*written) == expected


SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "schema",
    [
        {"name": "n", "strict": True, "schema": SEVEN},
        {"type": "json_schema", "json_schema": {"name": "n", "schema": SEVEN}},
        {"type": "json_schema", "name": "n", "schema": SEVEN},
        {"type": "function", "function": {"name": "n", "description": "d", "parameters": SEVEN}},
        {"name": "n", "input_schema": SEVEN},
        SEVEN | {"name": "n", "schema": {"type": "string"}, "note": 1, "x-enum": 1, "example": 7},
    ],
)
def test_the_schema_inside_a_wrapper_is_obeyed(compiler, schema):
    assert follower(compiler, json_schema=schema)() == {" ", "7", " 7"}
    assert follower(compiler, grammar=f"start: %json {json.dumps(schema)}")() == {" ", "7", " 7"}


def test_a_property_may_have_any_name_and_a_part_may_be_free(model):
    properties = {"schema": SEVEN, "name": SEVEN, "enums": SEVEN}
    schema = {"properties": properties, "required": [*properties], "additionalProperties": False}
    done = model.generate("the", json_schema=schema | {"type": "object"})
    assert json.loads(done.text) == dict.fromkeys(properties, 7)
    for free in [{}, {"type": "array", "items": {"title": "Anything"}}]:
        assert model.generate("the", json_schema=free, max_new_tokens=1).token_ids


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "string", "age": "integer"}, "'name' has no keyword"),
        ({"description": "A person"}, "'description' has no keyword"),
        ({"name": "n", "schema": '{"const": 7}'}, "'name' has no keyword"),
        ({"properties": {"home": {"street": {"type": "string"}}}}, "'street' has no keyword"),
        ({"type": "object", "age": {"type": "integer"}}, "'age' belongs in 'properties'"),
        ({"tpye": "string"}, "'tpye' .* 'type'"),
        ({"type": "object", "propertys": {}}, "'propertys' .* 'properties'"),
        ({"items": {"type": "string", "max_length": 3}}, "'max_length' .* 'maxLength'"),
    ],
)
def test_a_schema_that_would_go_unheeded_is_refused(compiler, schema, message):
    with pytest.raises(OptionError, match=f"^json_schema .*{message}"):
        follower(compiler, json_schema=schema)


DOUBLING = "".join(f"\nT{at}: T{at + 1} T{at + 1}" for at in range(60)) + '\nT60: "a"'


@pytest.mark.parametrize(
    ("options", "bound"),
    [
        ({"regex": "a?" * 20_000}, "2 seconds or 64 MiB"),
        ({"grammar": "start: <[20]> T0" + DOUBLING}, "2 seconds or 64 MiB"),
        ({"json_schema": {"allOf": [{"anyOf": [{"required": [k]} for k in "ab"]}] * 30}}, "50,000"),
    ],
)
def test_a_costly_constraint_is_refused_with_its_bound(compiler, options, bound):
    with pytest.raises(OptionError, match=f"^{next(iter(options))} .*limit of {bound}"):
        follower(compiler, **options)


def test_a_large_schema_compiles(compiler):
    fields = {f"field_{at}": {"type": "string", "maxLength": 20 + at} for at in range(500)}
    choices = {"enum": [f"choice {at}" for at in range(3000)]}
    record = {"type": "object", "properties": fields, "required": [*fields]}
    assert follower(compiler, json_schema={"anyOf": [record, choices]})() == {" ", '"', ' "'}


def test_a_constraint_is_compiled_once_for_each_scope(model, monkeypatch):
    trials = []
    monkeypatch.setattr(grammar_trial, "fits_limits", lambda *args: not trials.append(args))
    for scope in map(CacheScope, [b"a", b"a", b"b"]):
        responder_of(model).make_replies("the", {"regex": "once"}, 3, scope)
    assert len(trials) == 2


@pytest.mark.real_model
def test_replies_are_the_same_when_no_lexer_can_be_kept(model, monkeypatch):
    def texts():
        options = {"regex": "[a-c]{300}7", "seed": 1}
        return [done.text for done in model.generate_many(["the", "a"], **options)]

    expected = texts()
    monkeypatch.setattr(matchers, "MAX_KEPT_SECONDS", -1)
    assert texts() == expected
    assert not any(it()._lexer for it in responder_of(model).constraints()._vocabulary.grammars)


def test_a_reply_that_exhausts_the_lexer_spoils_no_other(compiler):
    costly, cheap = (follower(compiler, regex="7{9}|yesyes" + "d?" * 3000) for _ in range(2))
    assert cheap("7") == {"7"}
    with pytest.raises(OptionError, match=r"^regex .*limit of 200,000 steps"):
        costly("yes", "yes")
    assert cheap("7", "7") == {"7"}


def test_a_slow_mask_ends_its_reply(model, monkeypatch):
    monkeypatch.setattr(matchers, "MAX_MASK_SECONDS", -1)
    with pytest.raises(OptionError, match=r"^regex .* second to match one token"):
        model.generate("the", regex="[a-c]{30}")


def test_a_trial_that_cannot_start_is_not_blamed_on_the_constraint(compiler, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(NibbleError, match="cannot be started") as caught:
        follower(compiler, regex="untried")
    assert not isinstance(caught.value, OptionError)


HOST = """
import itertools, signal, sys, threading, time
import nibblelm

model = nibblelm.load(sys.argv[1], threads=1)
schema = {"type": "array", "items": {"enum": ["Ada", "Bob"]}, "minItems": 500}
expected = model.generate("the", json_schema=schema, seed=0, max_new_tokens=9).text

def expire(*_):
    raise ValueError("the host's")

signal.signal(signal.SIGALRM, expire)
for moment in range(1, 30):
    try:
        signal.setitimer(signal.ITIMER_REAL, moment * 0.0003)
        model.generate("the", json_schema=schema | {"title": str(moment // 10)}, seed=0)
        time.sleep(5)
        sys.exit("The exception was lost.")
    except ValueError as error:
        assert str(error) == "the host's"
assert model.generate("the", json_schema=schema, seed=0, max_new_tokens=9).text == expected

def work():
    for number in itertools.count():
        model.generate("the", regex="a?" * 300 + f"{number}[a-c]{{30}}")

for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.3)
"""


def test_the_host_keeps_its_exceptions_and_exits_cleanly(tiny_artifact):
    command = [sys.executable, "-c", HOST, tiny_artifact]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_lack_of_threads_is_named(compiler, monkeypatch):
    monkeypatch.setattr("nibblelm.text.constraints.masks.STACK_BYTES", 1 << 60)
    with pytest.raises(NibbleError, match="run out of memory, threads"):
        follower(compiler, regex="7")
    assert threading.stack_size() == 0
