"""Whether ExecuTorch's tokenizer, given an app's files, reads and writes text as the model does."""

import json
import subprocess
import sys
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from tempfile import NamedTemporaryFile
from typing import Any, Literal

from nibblelm.errors import NibbleError
from nibblelm.export.probes import FURTHER_TEXTS, QUESTION, TEXTS
from nibblelm.export.xnnpack import stock_tokenizer
from nibblelm.export.xnnpack.app_tokenizer import AppTokenizer, spelling
from nibblelm.text.prompts import PromptEncoder
from nibblelm.text.tokenizer import Tokenizer
from nibblelm.text.turns import Turns

# Model-written, as the probes are.
_TEXTS = {
    **TEXTS,
    **FURTHER_TEXTS,
    "decomposed accents": unicodedata.normalize("NFD", "Un café à Orléans, 좋은 아침, ごはん"),
    "vietnamese": "Hôm nay trời đẹp, chúng tôi đi dạo ở bờ hồ.",
    "korean": "좋은 아침입니다. 닭볶음탕을 먹었어요.",
    "japanese voicing marks": "ごはんとパンをどうぞ。ﾊﾟﾝが好きです。",
    "greek and hebrew": "Καλημέρα, τι κάνεις; בֹּקֶר טוֹב לכולם",
    "thai": "วันนี้อากาศดีมาก เราไปเดินเล่นที่ตลาดน้ำกัน",
    "emoji": "Well done 👍🏽! 👩\u200d👩\u200d👧 🇧🇷 ❤\ufe0f",
    "digits": "In 1987, 1,234,567.89 m² cost ½ of ٣٤٥ (up 20%), or 0x1F and 1000000000.",
    "punctuation": "I'M sure they'll say “don't”... it's a—b, <b>c</b> & d_e@f.org?!",
    "spaces": " a  b   c" + " " * 21 + "d\te\t\tf\u00a0g\u3000\u3000h  ",
    "newlines": "\na\n\nb\r\nc \n \n\n\n  d.\n",
}
_SYSTEM = "Answer in a few words."
# A reply ends in a letter, so that no token can span it and the marker that closes it.
_CHAT = (
    (QUESTION, "Yeast gives off gas"),
    ("Et à Orléans ? 좋은 아침입니다.", "It does the same there"),
    ("Thanks!\n\nList 2 more.", ""),
)


@dataclass(frozen=True)
class Sample:
    """What an app passes to the runner, and the ids that the model must get."""

    name: str
    text: str
    num_bos: int
    ids: list[int]


@dataclass(frozen=True)
class Difference:
    name: str
    text: str
    step: Literal["loading", "encoding", "decoding"]


def text_samples(encoder: PromptEncoder, app: AppTokenizer, num_bos: int) -> Iterator[Sample]:
    for name, text in _TEXTS.items():
        yield Sample(name, _as_sent(text, app), num_bos, encoder.encode_text(text))


def chat_samples(
    name: str,
    turns: Turns,
    encoder: PromptEncoder,
    tokenizer: Tokenizer,
    app: AppTokenizer,
    num_bos: int,
) -> Iterator[Sample]:
    """An app sends only each new turn. The model expects that part of the whole transcript."""
    if turns.system:
        before = turns.system.before + _SYSTEM + turns.system.after
        messages = [_message("system", _SYSTEM), _message("user", QUESTION)]
        text = before + QUESTION + turns.first_user.after
        yield Sample(f"{name} with a system prompt", text, num_bos, encoder.encode(messages))

    messages, markers = [], turns.first_user
    for number, (question, reply) in enumerate(_CHAT, start=1):
        try:
            ids = encoder.encode([*messages, _message("user", question)])
        except NibbleError:  # the template takes no chat this long
            return
        if messages:
            ids, num_bos = _after(messages[-1]["content"], ids, tokenizer), 0
        text = markers.before + _as_sent(question, app) + markers.after
        yield Sample(f"turn {number} of {name}", text, num_bos, ids)
        if turns.next_user is None:
            return
        messages += [_message("user", question), _message("assistant", reply)]
        markers = turns.next_user


def differences(
    app: AppTokenizer, tokenizer: Tokenizer, samples: Sequence[Sample], stop_ids: Sequence[int]
) -> list[Difference]:
    """Encodes each sample, and decodes its ids one at a time, as the runner does a reply's."""
    tokens = sorted({*stop_ids, *(token for sample in samples for token in sample.ids)})
    answer = _ask_stock(app, [(sample.text, sample.num_bos) for sample in samples], tokens)
    if answer is None:
        return [Difference("the tokenizer file", "", "loading")]
    stock_ids, pieces = answer
    decoded = dict(zip(tokens, map(bytes.fromhex, pieces), strict=True))
    # Of the control tokens, which have no bytes, a reply holds only the one that stops it.
    wrong = {it for it in tokens if tokenizer.token_bytes(it) not in (b"", decoded[it])}

    found = []
    for sample, ids in zip(samples, stock_ids, strict=True):
        if ids != sample.ids:
            found.append(Difference(sample.name, sample.text, "encoding"))
        if wrong.intersection(sample.ids):
            found.append(Difference(sample.name, sample.text, "decoding"))
    for token in stop_ids:
        if decoded[token].decode(errors="replace") != (text := spelling(token, tokenizer)):
            found.append(Difference(f"stop token {token}", text, "decoding"))
    return found


def _ask_stock(app: AppTokenizer, prompts: list[tuple[str, int]], tokens: list[int]) -> Any:
    with NamedTemporaryFile(suffix=app.suffix) as file:
        file.write(app.data)
        file.flush()
        request = json.dumps([file.name, prompts, tokens]).encode()
        command = [sys.executable, "-P", stock_tokenizer.__file__]
        done = subprocess.run(command, input=request, capture_output=True)
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else None


def _as_sent(text: str, app: AppTokenizer) -> str:
    return unicodedata.normalize(app.unicode_form, text) if app.unicode_form else text


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _after(reply: str, ids: list[int], tokenizer: Tokenizer) -> list[int]:
    """The ids that follow a reply's text. They are all of them if the template changed it."""
    texts = accumulate(map(tokenizer.token_bytes, ids))
    end = next((at for at, text in enumerate(texts, start=1) if reply.encode() in text), 0)
    return ids[end:]
