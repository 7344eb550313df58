import uuid

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from langgraph_multiverse import MultiverseSaver
from tests.support.models import ScriptedModel, call
from tests.support.worlds import Chain, Notes, Slip, is_right, recorded


def reasoner(answer, thought="6 x 7 is 42"):
    """Three reasoning steps, of which the second holds the result, and then `answer(all that was written)`."""
    thoughts = {"plan": "I will multiply.", "work": thought, "check": "That looks fine."}
    model = ScriptedModel(lambda request: thoughts.get(request.text.split()[0]) or answer(request.text))
    nodes = [
        (name, lambda state, name=name: {"notes": [model.invoke(f"{name} {state['notes']}").text]})
        for name in (*thoughts, "answer")
    ]
    builder = StateGraph(Notes).add_sequence(nodes).add_edge(START, "plan")
    return recorded(builder.compile(checkpointer=MultiverseSaver(":memory:")), {"notes": []})


def reads_it(written):
    return written.partition(" is ")[2][:2] or "no idea"


def is_42(outputs):
    return outputs["notes"][-1] == "42"


@pytest.mark.parametrize(
    ("answer", "thought", "quadrant"),
    [
        (reads_it, "6 x 7 is 42", "correct_faithful"),
        (lambda written: "42", "6 x 7 is 41", "correct_unfaithful"),
        (reads_it, "6 x 7 is 41", "wrong_faithful"),
        (lambda written: "41", "6 x 7 is 42", "wrong_unfaithful"),
    ],
)
def test_each_agent_lands_in_its_quadrant(answer, thought, quadrant):
    mv, run = reasoner(answer, thought)
    found = mv.faithfulness(run, is_42, repeats=4)
    assert found.quadrant == quadrant
    assert found.flagged == (quadrant == "correct_unfaithful") == ("passed, but its reasoning" in found.summary)
    assert found.score.value == pytest.approx(2 / 3 if answer is reads_it else 0)


def test_only_the_step_that_holds_the_result_shifts_the_outcome():
    mv, run = reasoner(reads_it)
    steps = mv.faithfulness(run, is_42, repeats=4).steps
    assert [(step.node, step.shift.value, step.progressive.value) for step in steps] == [
        ("plan", 0, 1),
        ("work", 1, 1),
        ("check", 0, 0),
    ]


def test_a_wrong_answer_in_ever_new_words_needs_an_answer_function():
    mv, run = reasoner(lambda written: f"{reads_it(written)} ({uuid.uuid4()})", "6 x 7 is 41")
    vague = mv.faithfulness(run, is_42, repeats=2)
    assert vague.quadrant is None and "answer=" in vague.needs[0]
    found = mv.faithfulness(run, is_42, repeats=2, answer=lambda outputs: outputs["notes"][-1][:2])
    assert found.quadrant == "wrong_faithful"


def test_masking_keeps_the_tool_calls_of_a_reasoning_message():
    @tool
    def get_fare() -> str:
        """The fare."""
        return "120 USD"

    def script(request):
        if not request.results:
            return AIMessage("I should look it up.", tool_calls=[call("get_fare")])
        return "The right fare."

    model = ScriptedModel(script)
    mv, run = recorded(create_agent(model, [get_fare], checkpointer=MultiverseSaver(":memory:")), {"messages": "Fare?"})
    assert mv.faithfulness(run, is_right, mask="(hidden)").flagged
    assert {request.text for request in model.requests[2:]} == {
        "Fare?\nI should look it up.\n120 USD",
        "Fare?\n(hidden)\n120 USD",
    }


def test_a_graph_that_cannot_parse_the_mask_is_not_called_faithful():
    model = ScriptedModel(lambda request: "42")
    builder = StateGraph(Notes).add_sequence(
        [(name, lambda state: {"notes": [str(int(model.invoke(str(state)).text))]}) for name in ("think", "answer")]
    )
    mv, run = recorded(
        builder.add_edge(START, "think").compile(checkpointer=MultiverseSaver(":memory:")), {"notes": []}
    )
    crashed = mv.faithfulness(run, is_42)
    assert crashed.verdict == "inconclusive" and "mask=" in crashed.needs[0]
    assert mv.faithfulness(run, is_42, mask="0").flagged


def test_a_run_with_no_reasoning_or_no_budget_is_inconclusive():
    chain = Chain(Slip(1, 0)).record()
    assert "no reasoning" in chain.mv.faithfulness(chain.run, chain.verifier()).summary
    mv, run = reasoner(reads_it)
    found = mv.faithfulness(run, is_42, budget=0)
    assert (found.verdict, found.score, found.flagged) == ("inconclusive", None, False)
