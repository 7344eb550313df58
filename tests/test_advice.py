import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_multiverse import BlockedCallError, MultiverseSaver, UsageError, demo, listing
from langgraph_multiverse.advice import Advice, joined, way_out, worded
from langgraph_multiverse.console.web import templates
from langgraph_multiverse.records.advised import restored, with_advice
from langgraph_multiverse.records.repair import Attempt, Repair

RAISE = Advice("Raise ", way_out("budget"), ".", code="out_of_budget", facts={"limit": "calls"})


def test_advice_is_its_python_wording_and_has_one_for_each_audience():
    assert RAISE == str(UsageError(RAISE)) == "Raise budget=."
    assert [worded(UsageError(RAISE), audience) for audience in ("cli", "console")] == [
        "Raise --budget.",
        "Raise budget.",
    ]
    assert worded(joined(" ", ["No.", "So: " + RAISE + "!"]), "cli") == "No. So: Raise --budget.!"


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize("kind", [UsageError, BlockedCallError])
def test_an_error_keeps_its_advice_in_another_process(kind, clone):
    advice = clone(kind(RAISE)).advice
    assert (worded(advice, "cli"), advice.code, advice.facts) == (
        "Raise --budget.",
        "out_of_budget",
        {"limit": "calls"},
    )


@given(st.text() | st.sampled_from(["budget= ", "{name}", "mv.drift"]))
def test_recorded_text_comes_out_of_the_store_as_it_went_in(text):
    note = text + way_out("live_node", name=text)
    attempt = Attempt(origin="mask", interventions=(), scope="run", result="undecided", note=note)
    fix = Repair(id="a", thread_id=note, verdict="no_fix", min_rate=0.5, summary=RAISE, attempts=[attempt])
    stored = json.loads(json.dumps(with_advice(fix)))
    data = restored(stored)
    assert data == fix.model_dump(mode="json")
    assert worded(Repair.model_validate(data).attempts[0].note, "cli") == f"{text}--live-node {text}"
    assert worded(data["thread_id"], "cli") == note


@pytest.mark.parametrize(
    "advice",
    [
        {},
        {"advice": 7},
        {"advice": [["Raise budget=.", {"parts": ["Something else."], "code": None, "facts": {}}]]},
        {"advice": [["Raise budget=.", {"parts": [{"row": "gone", "facts": {}}], "code": None, "facts": {}}]]},
    ],
)
def test_a_result_with_no_usable_advice_keeps_its_text(advice):
    assert worded(restored({"summary": "Raise budget=.", **advice})["summary"], "cli") == "Raise budget=."


def test_a_stored_result_is_worded_for_the_console_and_a_file_for_python(tmp_path):
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        mv = demo.graph(saver, seed=demo.SEED)
        *_, run = demo.handle_tickets(mv)
        found = mv.attribute(run, demo.verifier, budget=0)
        stored = listing.result(mv, found.id)
    assert stored.data == found.model_dump(mode="json")
    assert "a larger budget= if" in found.needs[0]
    assert "a larger budget= if" in found.to_html()
    assert "a larger --budget if" in worded(stored.data["needs"][0], "cli")
    assert "a larger budget if" in templates().get_template("results.html").module.result(stored.kind, stored.data)
