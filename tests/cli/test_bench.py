import json
from statistics import median


def test_json_has_a_row_for_prefill_and_for_each_depth(cli, tiny_artifact):
    sizes = ("--prefill", 16, "--decode", 4, "--depth", 0, 40, "--repeats", 3)
    report = json.loads(cli("bench", tiny_artifact, *sizes, "--threads", 1, "--json").out)
    rows = [(row["phase"], row["tokens"], row["depth"]) for row in report["results"]]
    assert rows == [("prefill", 16, 0), ("decode", 4, 0), ("decode", 4, 40)]
    assert report["threads"] == 1
    for row in report["results"]:
        assert len(row["runs"]) == 3
        assert row["tokens_per_second"] == median(row["runs"])


def test_the_table_names_what_was_measured(cli, tiny_artifact):
    status, out, err = cli("bench", tiny_artifact, "--repeats", 1)
    assert (status, err) == (0, "")
    assert "Prefill 256" in out
    assert "Decode 128 at depth 0" in out


def test_a_depth_past_the_context_is_refused(cli, tiny_artifact):
    cli("bench", tiny_artifact, "--depth", 5000).assert_refused("context", "2,048")
