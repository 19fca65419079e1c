"""Any order of roles can be made to suit a strict template, with every word kept in its place."""

from hypothesis import given, settings
from hypothesis import strategies as st

from nibblelm.text.roles import plainer_chats

CALL = {"function": {"name": "f", "arguments": {}}}
TURNS = st.sampled_from([["system"], ["developer"], ["user"], ["assistant"], ["call", "tool"]])


def chat_of(turns):
    roles = [role for turn in turns for role in turn]
    return [
        {"role": "assistant" if role == "call" else role, "content": f"<{number}>"}
        | ({"tool_calls": [CALL]} if role == "call" else {})
        for number, role in enumerate(roles)
    ]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(TURNS, min_size=1, max_size=6).map(chat_of))
def test_the_plainest_chat_alternates_and_loses_nothing(chat):
    plainest = [chat, *plainer_chats(chat)][-1]
    spoken = [it["role"] for it in plainest if it["role"] != "tool" and "tool_calls" not in it]
    assert spoken == [("user", "assistant")[at % 2] for at in range(len(spoken))]
    words = [word for it in plainest for word in it["content"].split() if word != "\u2026"]
    assert words == [it["content"] for it in chat]
    assert sum("tool_calls" in it for it in plainest) == sum("tool_calls" in it for it in chat)


def test_the_system_role_is_given_up_last():
    chat = chat_of([["system", "system", "user", "system"]])
    strict, plainest = plainer_chats(chat)
    assert [it["content"].split() for it in strict] == [["<0>", "<1>"], ["<2>", "<3>"]]
    assert [it["role"] for it in strict + plainest] == ["system", "user", "user"]


def test_a_reply_keeps_its_thoughts_and_stays_apart_from_a_call():
    chat = chat_of([["user", "assistant", "assistant", "call", "tool"]])
    chat[1:3] = [it | {"reasoning_content": it["content"]} for it in chat[1:3]]
    ((_, reply, _, call, _),) = plainer_chats(chat)
    assert (reply["reasoning_content"], call) == ("<1>\n\n<2>", chat[3])
