import shlex

import pytest

JUDGE = "--verifier", "langgraph_multiverse.demo:verifier"


def ids(done):
    return [run["thread_id"] for run in done.json]


def test_runs_are_found_by_words_labels_and_time(multiverse, tickets):
    assert multiverse("label", "ticket-3", "Failed", "--note", "It paid too much.").code == 0
    assert ids(multiverse("runs", "--label", "failed", "--json")) == ["ticket-3"]
    assert "labelled failed" in multiverse("runs").out
    assert len(ids(multiverse("runs", "--search", "REFUND", "--tool", "get_order", "--since", "7d", "--json"))) == 3
    assert ids(multiverse("runs", "--since", "2999-01-01", "--json")) == ids(
        multiverse("runs", "--error", "", "--json")
    )


@pytest.mark.parametrize("flags", [("--since", "last week"), ("--metadata", "acme"), ("--status", "red")])
def test_a_filter_that_makes_no_sense_is_refused(multiverse, tickets, flags):
    done = multiverse("runs", *flags)
    assert (done.code, flags[1] in done.err) == (2, True)


def test_triage_names_the_groups_and_the_command_that_repairs_the_largest(multiverse, tickets):
    done = multiverse("triage", *JUDGE)
    assert "1 of 3 runs failed" in done.out and "repair ticket-3 --guard" in done.out + done.err
    assert multiverse("triage", "ticket-1", *JUDGE, "--json").json["passing"] == ["ticket-1"]


def test_every_command_of_the_skill_file_runs_and_gives_json(multiverse, tickets):
    lines = [line for line in multiverse("skill").out.splitlines() if line.startswith("multiverse ")]
    for line in lines:
        words = [word for word in shlex.split(line)[1:] if word not in ("--baseline", "HEAD")]
        done = multiverse(*words, *JUDGE * (words[0] not in ("runs", "show")))
        assert (done.code, bool(done.json)) == (0, True), line
    assert len(lines) == 7
