from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, demo
from tests.support.models import ScriptedModel, call

TASKS = {"fine": 8, "crash": 3, "loop": 2, "missing": 2, "skip": 6, "rude": 2, "vague": 1}


@tool
def check(order: str) -> str:
    """Check an order."""
    return f"Error: no order {order}" if order.startswith("missing") else "Delivered"


def answer(request):
    task = request.messages[0].text
    if task.startswith("crash"):
        raise KeyError(task)
    if not task.startswith("skip") and len(request.results) < (3 if task.startswith("loop") else 1):
        return call("check", order=task)
    return "Refunded." if task.startswith("fine") else f"No. ({task})"


def refunded(outputs):
    return outputs["messages"][-1].text == "Refunded."


def reading(request):
    if "VERDICT" in request.system:
        return f"VERDICT: {'PASS' if 'Refunded.' in request.last.text else 'FAIL'}"
    return f"Hm.\nKIND: {'Rude refusal' if 'rude' in request.last.text else 'Vague answer'}"


def shop(**options):
    mv = Multiverse(create_agent(ScriptedModel(answer), [check], checkpointer=MultiverseSaver(":memory:")), **options)
    for name in (f"{kind}{number}" for kind, count in TASKS.items() for number in range(count)):
        with suppress(KeyError):
            mv.graph.invoke({"messages": name}, {"configurable": {"thread_id": name}})
    return mv


def groups_of(found):
    return [(group.kind, sorted({id[:-1] for id in group.thread_ids}), len(group.thread_ids)) for group in found.groups]


def test_failures_are_grouped_by_what_is_free_to_see():
    found = shop().triage(verifier=refunded)
    assert groups_of(found) == [
        ("calls", ["skip"], 6),
        ("exception", ["crash"], 3),
        ("other", ["rude", "vague"], 3),
        ("loop", ["loop"], 2),
        ("tool_error", ["missing"], 2),
    ]
    assert "never calls check" in found.groups[0].summary and "model raises KeyError" in found.groups[1].summary
    assert (len(found.passing), found.cost.model_calls) == (8, 0) and "a lead, not a cause" in found.summary


async def test_without_a_verifier_it_goes_by_symptoms_and_labels():
    mv = shop()
    mv.label("rude0", False)
    mv.label("loop0", True)
    found = await mv.atriage()
    failed = {id for group in found.groups for id in group.thread_ids}
    assert failed == {"crash0", "crash1", "crash2", "loop1", "missing0", "missing1", "rude0"}
    assert found.passing == ("loop0",) and "verifier" in found.needs[0]


def test_the_assistant_reads_only_the_rest_and_a_judges_scores_are_kept():
    assistant = ScriptedModel(reading)
    mv = shop(assistant=assistant)
    found = mv.triage(verifier="It should have refunded.")
    assert [group[1:] for group in groups_of(found) if group[0] == "assistant"] == [(["rude"], 2), (["vague"], 1)]
    assert found.cost.model_calls == assistant.live_calls == 21 + 3
    assert mv.triage(verifier="It should have refunded.").cost.model_calls == 3


@pytest.mark.parametrize(
    ("verifier", "options", "need"),
    [("It should have refunded.", {"budget": 2}, "budget ran out"), (lambda outputs: 1 / 0, {}, "ZeroDivisionError")],
)
def test_a_run_that_could_not_be_judged_is_no_failure(verifier, options, need):
    found = shop(assistant=ScriptedModel(reading)).triage([f"fine{n}" for n in range(5)], verifier, **options)
    assert found.groups == () and len(found.unjudged) >= 3 and need in found.needs[0]


def test_a_group_goes_straight_into_repair_with_its_guards():
    mv = demo.graph(seed=demo.SEED)
    *passing, failed = demo.handle_tickets(mv)
    [group] = mv.triage(verifier=demo.verifier).groups
    assert (group.example, set(group.guards)) == (failed.thread_id, {run.thread_id for run in passing})
    fix = mv.repair(group, demo.verifier)
    assert "higher amount" in fix.diff and "guard" in fix.summary


def test_a_run_that_a_search_found_is_one_run_to_repair():
    mv = demo.graph(seed=demo.SEED)
    *_, failed = demo.handle_tickets(mv)
    assert mv.repair(mv.runs(limit=1)[0], demo.verifier).thread_id == failed.thread_id
