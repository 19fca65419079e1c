"""The texts of the acceptance test: ours, which are model-written, and the user's."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from nibblelm.errors import NibbleError
from nibblelm.files import JSON_SUFFIXES, read_json_lines, read_text

MAX_PROBES = 32
MAX_PROBE_CHARACTERS = 2000
_MAX_FILE_BYTES = 1 << 20

TEXTS = {
    "prose": (
        "The ferry left the harbour a little after six, while the town was still asleep. Marta "
        "stood at the rail with her coat buttoned to the chin and watched the lights grow small. "
        "She had not been back to the island for twenty years, and she wondered whether anyone "
        "there would remember her name, or the house where she was born."
    ),
    "technical": (
        "A heat pump moves energy from a cold place to a warm one. The refrigerant evaporates at "
        "low pressure and absorbs heat from the outside air. A compressor then raises its "
        "pressure and temperature, so that it condenses indoors. At 7 °C, a typical unit delivers "
        "about 3.5 kW of heat for each kilowatt of electricity."
    ),
    "code": (
        "def count_words(path):\n"
        '    """Return how often each word occurs in a file."""\n'
        "    counts = {}\n"
        "    with open(path) as file:\n"
        "        for line in file:\n"
        "            for word in line.lower().split():\n"
        "                counts[word] = counts.get(word, 0) + 1\n"
        "    return counts\n"
    ),
}
FURTHER_TEXTS = {
    "story": (
        "Once upon a time, there was a little girl who lived in a small house with her mother and "
        "father. One day, she went to the park to play with her friends."
    ),
    "accents": "L'été dernier, nous sommes allés à Orléans. Über die Brücke führt eine Straße. 🙂",
    "russian": "Вчера мы долго гуляли по городу, потом пили чай и говорили.",
    "chinese": "今天天气很好。我们一起去公园散步吧。",
    "japanese and korean": "明日は雨が降るそうです。오늘 아침에 친구를 만났습니다.",
    "arabic": "ذهب الولد إلى المدرسة في الصباح مع أخته الصغيرة.",
    "hindi": "आज मौसम बहुत अच्छा है और हम बाज़ार जा रहे हैं।",
}
REPEATED = (
    "Seven herons waited by the cold mill, while a tired baker counted copper spoons in Trieste."
)
QUESTION = "Why does bread rise?"
ANSWER = (
    "Bread rises because yeast feeds on the sugars in the dough and gives off carbon dioxide. "
    "The gluten in the flour traps the gas in small bubbles, which expand in the heat of the oven."
)


@dataclass(frozen=True)
class _Row:
    text: str


def log_entries() -> Iterator[str]:
    """A harbour's log without end, which fills the long probe. It is always the same."""
    pick = random.Random(0).choice
    boats = ("Heron", "Marigold", "North Star", "Osprey", "Juniper", "Saint Anne", "Petrel")
    loads = ("timber", "wool", "salted fish", "mail", "coal", "apples", "roof slates", "sheep")
    skies = ("in thick fog", "under a clear sky", "in light rain", "against a west wind")
    for day in count(1):
        yield (
            f"Day {day}. The {pick(boats)} {pick(('came in', 'sailed'))} at {pick(range(1, 13))} "
            f"o'clock {pick(skies)}, with {pick(loads)} and {pick(range(2, 60))} passengers.\n"
        )


def read_probes(path: Path | None) -> list[str]:
    """The user's probes: one a line, as plain text or, in a .jsonl file, as {"text": ...}."""
    if path is None:
        return []
    if path.suffix.lower() in JSON_SUFFIXES:
        lines = [row.text for row in read_json_lines(path, _Row, _MAX_FILE_BYTES)]
    else:
        lines = read_text(path, _MAX_FILE_BYTES).split("\n")
    probes = [line for line in lines if line.strip()]
    if not 1 <= len(probes) <= MAX_PROBES:
        raise NibbleError(f"{path} holds {len(probes)} probes. Give 1 to {MAX_PROBES}, one a line.")
    for number, probe in enumerate(probes, start=1):
        if len(probe) > MAX_PROBE_CHARACTERS:
            raise NibbleError(
                f"Probe {number} of {path} has {len(probe):,} characters. "
                f"The limit is {MAX_PROBE_CHARACTERS:,}."
            )
    return probes
