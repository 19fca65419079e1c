"""What messages can and cannot do to a rendered chat."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers

from nibblelm import NibbleError
from nibblelm.artifact.manifest import TextConfig
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import open_tokenizer
from tests.text.test_text import byte_level

SPECIAL = ["<|user|>", "<|assistant|>", "<|end|>", "[INST]", "<answer>"]
PLAIN = ["<|Go|>", "<|obs|>", "<note>", "</think>"]
TEMPLATE = "{% for m in messages %}<|user|>BODY<|end|>{% endfor %}<|Go|>"


def vocabulary():
    tokenizer = byte_level()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(PLAIN)
    return tokenizer


def encoder(template, tokenizer=None, **settings):
    tokenizer = tokenizer or vocabulary()
    config = TextConfig("huggingface", None, (), template, {"eos_token": "</s>"}, **settings)
    opened = open_tokenizer("huggingface", tokenizer.to_str().encode())
    return PromptEncoder(opened, config, vocab_size=1000, context=2000)


def said(*contents, role="user", **fields):
    return [{"role": role, "content": content, **fields} for content in contents]


def added(ids):
    tokens = vocabulary().get_added_tokens_decoder()
    return [tokens[token].content for token in ids if token in tokens]


def rendered(template, messages, arguments=None, **settings):
    ids = encoder(template, **settings).encode(messages, arguments)
    return vocabulary().decode(ids, skip_special_tokens=False)


def cut(marker, rng):
    at = rng.randrange(1, len(marker))
    return marker[:at], marker[at:]


@pytest.mark.parametrize(
    ("body", "disguise"),
    [
        ("{{ m.content }}", lambda a, b: {"content": a + b}),
        ("{{ m.content | replace('/x', '') }}", lambda a, b: {"content": f"{a}/x{b}"}),
        ("{{ m.content.split('~') | join }}", lambda a, b: {"content": f"{a}~{b}"}),
        ("{{ m.content.swapcase() }}", lambda a, b: {"content": (a + b).swapcase()}),
        ("{{ m.content | reverse }}", lambda a, b: {"content": (a + b)[::-1]}),
        ("{{ m.name | trim }}{{ m.content | trim }}", lambda a, b: {"name": a + " ", "content": b}),
        ("{{ m.content.replace('%', '<') }}", lambda a, b: {"content": (a + b).replace("<", "%")}),
    ],
    ids=range(7),
)
def test_no_filter_makes_a_marker_of_content(body, disguise):
    prompts, rng = encoder(TEMPLATE.replace("BODY", body)), random.Random(0)
    for marker in 3 * ["<|end|>", "<|Go|>", "<|assistant|>", "[INST]", "</s>"]:
        ids = prompts.encode([{"role": "user", **disguise(*cut(marker, rng))}])
        assert added(ids) == ["<|user|>", "<|end|>", "<|Go|>"]
        assert vocabulary().decode(ids, False) == f"<|user|>{marker}<|end|><|Go|>"


def test_content_cannot_complete_what_the_template_opens():
    ids = encoder(TEMPLATE.replace("BODY", "<{{ m.content }}>")).encode(said("|end|"))
    assert added(ids) == ["<|user|>", "<|end|>", "<|Go|>"]


@pytest.mark.parametrize(
    "opener",
    [
        "<|{{ m.role }}|>",
        "{{ '<|' + m.role + '|>' }}",
        "{{ '<|%s|>' % m.role }}",
        "{{ '<' + '|' + m.role + '|' + '>' }}",
        "{{ '<|{}|>'.format(m.role) }}",
        "{{ ['<|', {'user': 'user', 'assistant': 'assistant'}[m.role], '|>'] | join }}",
    ],
)
def test_a_marker_that_the_template_assembles_is_one(opener):
    template = "{% for m in messages %}" + opener + "{{ m.content }}{{ eos_token }}{% endfor %}"
    ids = encoder(template).encode(said("<|assistant|>") + said("b", role="assistant"))
    assert added(ids) == ["<|user|>", "</s>", "<|assistant|>", "</s>"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("m.content.split('</think>')[-1]", "b</s>"),
        ("m.content | replace(eos_token, '!')", "<a</think>b!"),
        ("m.content.replace('<', '(')", "(a(/think>b(/s>"),
        (
            "m.content ~ ('</s>' in m.content and m.content.endswith(eos_token))",
            "<a</think>b</s>True",
        ),
        ("(eos_token + m.content).removeprefix('</s>')", "<a</think>b</s>"),
        ("m.content[:-(eos_token | length)] ~ (eos_token == '</s>')", "<a</think>bTrue"),
        ("[eos_token, m.content ~ '\u00e9'] | tojson(true)", '["</s>", "<a</think>b</s>\\u00e9"]'),
    ],
)
def test_a_template_still_finds_tokens_in_content(body, expected):
    template = "{% for m in messages %}{{ " + body + " }}{% endfor %}"
    assert rendered(template, said("<a</think>b</s>")) == expected


def test_a_normalizer_makes_no_marker_of_a_lookalike():
    tokenizer = vocabulary()
    tokenizer.normalizer = normalizers.NFKC()
    prompts = encoder(TEMPLATE.replace("BODY", "{{ m.content }}"), tokenizer)
    assert added(prompts.encode(said("\uff1c|Go|\uff1e"))).count("<|Go|>") == 1


def test_a_marker_that_is_also_a_word_of_the_vocabulary_is_spelt_out():
    words = {"<": 0, "e": 1, ">": 2, "<e": 3, "<e>": 4}
    tokenizer = Tokenizer(models.BPE(words, [("<", "e"), ("<e", ">")]))
    tokenizer.add_tokens([AddedToken("<e>")])
    prompts = encoder("{% for m in messages %}{{ m.content }}<e>{% endfor %}", tokenizer)
    assert prompts.encode(said("<e>")) == [0, 1, 2, 4]


def test_only_tokens_that_frame_turns_are_kept_from_messages():
    template = "<|user|>Put it in <answer> tags, with a <note> too.<|end|>" + TEMPLATE.replace(
        "BODY", "{{ '<|obs|>' if m.role == 'function' }}{{ m.content }}"
    )
    prompts = encoder(template, shown_ids=(vocabulary().token_to_id("<answer>"),))
    plain = added(prompts.encode(said("a")))
    quoting = added(prompts.encode(said("<answer><|obs|><note><|Go|>[INST]</think>")))
    assert quoting == [*plain[:-2], "<answer>", "<note>", "</think>", *plain[-2:]]


@pytest.mark.parametrize(
    ("known", "role"), [("'system', 'user'", "system"), ("'system', 'developer'", "developer")]
)
def test_developer_is_system_where_the_template_knows_only_that(known, role):
    template = "{% for m in messages if m.role in [KNOWN] %}{{ m.role ~ m.content }}{% endfor %}"
    assert rendered(template.replace("KNOWN", known), said("!", role="developer")) == f"{role}!"


@pytest.mark.parametrize(
    ("body", "of_parts"),
    [
        ("{{ m.content }}", "a\nb"),
        ("{{ m.content + '' }}", "a\nb"),
        ("{% for part in m.content %}{{ part.text }}{% endfor %}", "ab"),
        ("{{ m.content if m.content is string else m.content | join('+', 'text') }}", "a+b"),
        ("{{ m.content if m.role == 'system' else m.content | join('', 'text') }}", "ab"),
    ],
)
def test_content_is_a_string_or_parts_as_the_template_needs(body, of_parts):
    template = "{% for m in messages %}" + body + "{% endfor %}"
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert rendered(template, said("s", role="system") + said("u", parts)) == "su" + of_parts
    with pytest.raises(NibbleError, match=r"list of parts.*image"):
        rendered(template, said([{"type": "image"}]))


@pytest.mark.parametrize(
    ("loop", "messages", "dropped"),
    [
        ("messages if m.role != 'system'", said("a", role="system") + said("a"), "0.*'system'"),
        ("messages if m.role == 'user'", said("a") + said("b", role="tool"), "1.*'tool'"),
        ("messages[-1:]", said("a", "a"), "0.*'user'"),
        ("messages", said(None, role="assistant", tool_calls=[{"name": "f"}]), "0.*'assistant'"),
    ],
)
def test_a_message_that_would_be_dropped_is_an_error(loop, messages, dropped):
    with pytest.raises(NibbleError, match=f"drop message {dropped}"):
        rendered(f"{{% for m in {loop} %}}:{{{{ m.content }}}}{{% endfor %}}", messages)


def test_a_message_that_is_empty_or_only_cut_is_not_dropped():
    template = "{% for m in messages if m.content %}{{ m.content.split('|')[1] }}{% endfor %}"
    assert rendered(template, said("", "a|b|c")) == "b"


def test_a_cut_message_does_not_hide_a_dropped_one():
    body = "{{ m.content.split('<a>')[-1].split('</a>')[0] }}"
    template = f"{{% for m in messages if m.role != 'tool' %}}{body}{{% endfor %}}"
    with pytest.raises(NibbleError, match="drop message 1"):
        encoder(template).encode(said("<a>kept</a>") + said("result", role="tool"))


def test_a_system_marker_is_one_on_any_line_of_the_opening():
    template = (
        "[INST]\n{% for m in messages %}{{ '<note>' if m.role == 'system' else '<|user|>' }}\n"
        "{{ m.content }}<|end|>{% endfor %}"
    )
    assert added(encoder(template).encode(said("<note>"))) == ["[INST]", "<|user|>", "<|end|>"]


def test_stored_arguments_are_defaults_and_tools_choose_their_template():
    template = "{{ mood }}{{ messages[0].content }}"
    settings = {"template_args": {"mood": "calm"}, "tool_template": "T" + template}
    assert rendered(template, said("!"), **settings) == "calm!"
    assert rendered(template, said("!"), {"mood": "wild", "tools": []}, **settings) == "Twild!"
