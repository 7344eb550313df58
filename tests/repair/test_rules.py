import random
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from langgraph_multiverse import (
    ContextMask,
    InputPatch,
    MessagePatch,
    ModelResponseSubstitution,
    Multiverse,
    MultiverseSaver,
    PromptPatch,
    StatePatch,
)
from tests.repair.test_repair import failed, says_yes, talker
from tests.support.faults import booked_right
from tests.support.models import ScriptedModel

TASK = "Book my trip to Lyon"
ANSWER = "Your trip to Lyon is booked."


@pytest.mark.parametrize(
    ("candidate", "word"),
    [
        (MessagePatch(role="user", text=TASK, value="Book nothing"), "task"),
        (MessagePatch(text=TASK, value=f"{TASK} for 128"), "task"),
        (MessagePatch(role="user", value="Book nothing"), "task"),
        (PromptPatch(role="user", text=TASK, value="Book nothing"), "task"),
        (ContextMask(role="user"), "task"),
        (InputPatch(turn=0, pointer="/messages", value=["Book nothing"]), "task"),
        (StatePatch(node="model", pointer="/messages", value=[]), "task"),
        (ModelResponseSubstitution(step=5, value="All is well."), "answer"),
        (ModelResponseSubstitution(step=1, value="All is well."), "answer"),
        (ModelResponseSubstitution(value={"content": "All is well."}), "answer"),
        (MessagePatch(text=ANSWER, value="All is well."), "answer"),
    ],
    ids=str,
)
def test_rewriting_the_task_or_forging_the_answer_is_never_tried(candidate, word):
    world, run = failed("clause")
    [attempt] = world.mv.repair(run, booked_right, candidates=[candidate], budget=0).attempts
    assert attempt.result == "refused"
    assert f'allow="{word}"' in attempt.note


def test_a_slip_in_the_final_answer_is_not_mended_by_writing_the_answer_unless_that_is_allowed():
    rng, first = random.Random(0), iter(["no"])
    mv = talker(lambda request: next(first, None) or rng.choice(["yes", "no", "no"]), "Be kind.", t="Well?")
    fix = mv.repair("t", says_yes, concurrency=1)
    assert fix.verdict == "no_fix"
    assert any("final answer" in need for need in fix.needs)
    assert mv.repair("t", says_yes, allow="answer", scope="run", concurrency=1).verdict == "fixed"


def test_a_question_that_a_node_puts_into_its_prompt_is_not_masked():
    class State(TypedDict):
        question: str
        answer: str

    model = ScriptedModel(lambda request: "no" if "Is it hard?" in request.text else "yes")

    def ask(state):
        return {"answer": model.invoke([("system", f"Be kind.\n{state['question']}"), ("user", "Go on.")]).text}

    builder = StateGraph(State).add_node(ask).add_edge(START, "ask")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"question": "Take this sum. Is it hard?"}, {"configurable": {"thread_id": "t"}})
    assert mv.repair("t", lambda outputs: outputs["answer"] == "yes").verdict == "no_fix"
