import json
from itertools import count, islice

import nibblelm
from nibblelm.batch.lines import Line
from nibblelm.batch.rows import Settings, answer_lines

SETTINGS = Settings(options={"max_new_tokens": 4, "temperature": 1})


def line(row):
    return Line(row, row + 1, json.dumps({"prompt": f"{row} birds"}))


def test_blocks_answered_apart_say_what_the_whole_does(tiny_artifact):
    def answer(rows):
        results = answer_lines(nibblelm.load(tiny_artifact), map(line, rows), SETTINGS)
        return [(result["index"], result["text"]) for result in results]

    assert answer(range(3)) + answer(range(3, 8)) == answer(range(8))


def test_lines_are_read_only_as_they_are_needed(tiny_artifact):
    rows = count()
    results = answer_lines(nibblelm.load(tiny_artifact), map(line, rows), SETTINGS, batch_size=4)
    assert len(list(islice(results, 40))) == 40
    assert next(rows) < 60
