import pytest
from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore

from langgraph_multiverse import MultiverseSaver, ReplayPolicy
from tests.support.models import ScriptedModel, call
from tests.support.worlds import RULES, is_right, quoting_agent, recorded


@pytest.mark.parametrize("bad", [(5,), (3, 20)])
def test_bad_clauses_are_found_among_needed_ones(bad):
    mv, run, model = quoting_agent(bad=bad, needed=(2, 11))
    found = mv.attribute(run, is_right)
    assert found.verdict == "systematic"
    assert [(cause.kind, cause.text) for cause in found.causes] == [("clause", RULES[number]) for number in bad]
    assert found.effect.low > 0 and found.cost.model_calls == model.live_calls
    assert is_right(found.passing.values)
    assert is_right(mv.replay(mv.fork(run, *(cause.intervention for cause in found.causes))).values)


def test_the_search_of_inputs_can_be_left_out():
    mv, run, _ = quoting_agent()
    found = mv.attribute(run, is_right, search_inputs=False)
    assert (found.verdict, found.causes) == ("systematic", ()) and found.cost.model_calls < 60


def test_a_budget_that_ends_in_the_search_of_inputs_leaves_the_verdict_standing():
    mv, run, model = quoting_agent(sure=0)
    found = mv.attribute(run, is_right, budget=90)
    assert (found.verdict, found.causes) == ("systematic", ())
    assert "budget" in found.needs[0] and model.live_calls <= 90


def misled(request):
    return "A wrong fare." if "poison" in request.text or "fare?" not in request.text else "The right fare."


class Shelf(BaseRetriever):
    texts: list[str]

    def _get_relevant_documents(self, query, *, run_manager):
        return [Document(text) for text in self.texts]


@pytest.mark.parametrize("kind", ["chunk", "memory", "message"])
def test_a_poisoned_input_of_any_kind_is_found(kind):
    def texts(of):
        return [f"{of} one", f"{of} {'poison' if of == kind else 'two'}", f"{of} three"]

    model, shelf, memories = ScriptedModel(misled), Shelf(texts=texts("chunk")), InMemoryStore()
    for number, text in enumerate(texts("memory")):
        memories.put(("user",), str(number), {"text": text})

    def answer(state, *, store):
        known = [d.page_content for d in shelf.invoke("fares")] + [m.value["text"] for m in store.search(("user",))]
        return {"messages": model.invoke([*state["messages"][:-1], f"{known} {state['messages'][-1].text}"])}

    builder = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
    graph = builder.compile(checkpointer=MultiverseSaver(":memory:"), store=memories)
    mv, run = recorded(graph, {"messages": [*(("assistant", text) for text in texts("message")), "What is the fare?"]})
    (cause,) = mv.attribute(run, is_right).causes
    assert cause.kind == kind and "poison" in cause.text


def test_a_misleading_tool_is_found_but_not_the_needed_one():
    @tool
    def old_fares() -> str:
        """Last year's fares."""
        return "poison"

    @tool
    def fares() -> str:
        """The fares."""
        return "120 USD"

    def script(request):
        if len(request.results) < len(request.tool_names):
            return call(request.tool_names[len(request.results)])
        return misled(request) if "120 USD" in request.results else "A wrong fare."

    agent = create_agent(ScriptedModel(script), [fares, old_fares], checkpointer=MultiverseSaver(":memory:"))
    mv, run = recorded(agent, {"messages": "What is the fare?"})
    (cause,) = mv.attribute(run, is_right).causes
    assert (cause.kind, cause.text) in {("tool", "Last year's fares."), ("tool_result", "poison")}


def test_the_task_is_never_a_cause():
    model = ScriptedModel(lambda request: "A wrong fare." if "fare?" in request.text else "All right.")
    agent = create_agent(model, system_prompt="Be brief.", checkpointer=MultiverseSaver(":memory:"))
    mv, run = recorded(agent, {"messages": "What is the fare?"})
    found = mv.attribute(run, is_right)
    assert (found.verdict, found.causes) == ("systematic", ()) and "No mask" in found.summary


@pytest.mark.parametrize("seed", range(3))
def test_a_mask_that_only_stands_in_for_a_stub_is_no_cause(seed):
    @tool
    def refund(amount: int) -> str:
        """Refund the order."""
        return "done"

    def script(request):
        return "ok" if request.results else call("refund", amount=9 if "Be generous." in request.system else 5)

    def refunds_5(outputs):
        return outputs["messages"][1].tool_calls[0]["args"] == {"amount": 5}

    prompt, saver = "Help. Be generous.", MultiverseSaver(":memory:")
    agent = create_agent(ScriptedModel(script), [refund], system_prompt=prompt, checkpointer=saver)
    mv, run = recorded(agent, {"messages": "Refund me."})
    blocked = mv.attribute(run, refunds_5, seed=seed)
    assert blocked.causes == () and "'refund'" in blocked.summary
    found = mv.attribute(run, refunds_5, seed=seed, policy=ReplayPolicy(stubs={"refund": "done"}))
    assert [cause.text for cause in found.causes] == ["Be generous."]
