"""Count how often `choices` and a pattern pick the right label, given the same prompts.

    python -m benchmarks.labels smol.pte

A language model wrote and labelled the rows of labelled.tsv. Each task has as many rows for each of
its labels. Every row is asked as raw text, as a chat, and as raw text after one example a label.
"""

import csv
import re
import sys
from pathlib import Path

import nibblelm

QUESTIONS = {
    "review": "Is this review positive or negative?",
    "news": "Is this headline about sport, business, science or politics?",
    "ticket": "Is this message about billing, delivery, a damaged item or account access?",
}
EXAMPLES = {
    "review": {
        "The zip broke on the second day.": "negative",
        "Quick to arrive and lovely to use.": "positive",
    },
    "news": {
        "Steel mill to cut 300 jobs": "business",
        "Golfer wins the open by two strokes": "sport",
        "Governor vetoes the housing law": "politics",
        "Bees can count, an experiment shows": "science",
    },
    "ticket": {
        "Where is my package?": "delivery",
        "My card was declined but the money has gone.": "billing",
        "I cannot log in.": "account access",
        "The mirror came with a split frame.": "damaged item",
    },
}


def prompts(task: str, text: str) -> dict[str, str | list[dict[str, str]]]:
    question = f"{text}\n\n{QUESTIONS[task]}"
    examples = "".join(f"Text: {it}\nLabel: {label}\n\n" for it, label in EXAMPLES[task].items())
    return {
        "raw": f"{question}\nAnswer:",
        "chat": [{"role": "user", "content": f"{question} Answer with the label alone."}],
        "examples": f"{QUESTIONS[task]}\n\n{examples}Text: {text}\nLabel:",
    }


def main() -> None:
    model = nibblelm.load(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
    with Path(__file__).with_name("labelled.tsv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file, dialect="excel-tab"))
    print(f"{'Task':<8}{'Prompt':<10}{'Rows':>6}{'Pattern':>9}{'Choices':>9}")
    totals = [0, 0, 0]
    for task in QUESTIONS:
        own = [row for row in rows if row["task"] == task]
        labels = sorted({row["label"] for row in own})
        for form in prompts(task, ""):
            asked, counts = [prompts(task, row["text"])[form] for row in own], [len(own)]
            for option in ({"regex": "|".join(map(re.escape, labels))}, {"choices": labels}):
                replies = zip(model.generate_many(asked, temperature=0, **option), own, strict=True)
                counts.append(sum(done.text == row["label"] for done, row in replies))
            print("{:<8}{:<10}{:>6}{:>9}{:>9}".format(task, form, *counts))
            totals = [sum(pair) for pair in zip(totals, counts, strict=True)]
    print("{:<18}{:>6}{:>9}{:>9}".format("All", *totals))


if __name__ == "__main__":
    main()
