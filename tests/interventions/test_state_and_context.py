"""The kinds that aim at state fields, retrieved chunks, memories and human decisions."""

import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import create_retriever_tool, tool
from langgraph.channels import DeltaChannel
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

import langgraph_multiverse as lm
from tests.support.models import ScriptedModel, call

CONFIG = {"configurable": {"thread_id": "t"}}


class Policies(BaseRetriever):
    def _get_relevant_documents(self, query, *, run_manager):
        return [Document("Refunds within 30 days.", metadata={"page": 1}), Document("Keep the receipt.")]


class Desk(TypedDict, total=False):
    question: str
    limit: int
    profile: dict
    notes: Annotated[list[str], operator.add]
    seen: dict
    approved: str


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def replay(request):
    async def replay(mv, *interventions, **options):
        base = mv.run("t")
        branch = mv.fork(base, *interventions, **options)
        other = await mv.areplay(branch) if request.param else mv.replay(branch)
        assert (mv.run("t"), mv.run("t").values) == (base, base.values)
        assert other.trust.unfired == ()
        return other

    return replay


@pytest.fixture
def desk():
    def gather(state, runtime):
        return {"limit": 100, "profile": {"name": "Kim", "visits": [3, 4], "vip": True}, "notes": ["gathered"]}

    def plan(state, runtime):
        diet = runtime.store.get(("users", "kim"), "diet")
        seen = {
            "state": {name: state[name] for name in ("question", "limit", "profile", "notes")},
            "chunks": [chunk.page_content for chunk in Policies().invoke(state["question"])],
            "diet": diet and diet.value,
            "memories": [item.key for item in runtime.store.search(("users",))],
        }
        return {"seen": seen, "notes": ["planned"]}

    def approve(state):
        return {"approved": interrupt("Go ahead?")}

    store = InMemoryStore()
    store.put(("users", "kim"), "diet", {"text": "vegan"})
    store.put(("users", "kim"), "seat", {"text": "aisle"})
    builder = StateGraph(Desk).add_sequence([gather, plan, approve]).add_edge(START, "gather")
    mv = lm.Multiverse(builder.compile(checkpointer=lm.MultiverseSaver(":memory:"), store=store))
    mv.graph.invoke({"question": "refund?"}, CONFIG)
    mv.graph.invoke(Command(resume="yes"), CONFIG)
    return mv


async def test_a_patched_field_is_seen_by_the_node_and_stays(desk, replay):
    other = await replay(desk, lm.StatePatch(node="plan", pointer="/limit", value=5))
    assert other.values["seen"]["state"]["limit"] == desk.run(other.thread_id).values["limit"] == 5
    assert other.steps[2].patch == {"limit": 5}


async def test_a_patch_sets_a_reduced_field_and_the_node_still_adds_to_it(desk, replay):
    other = await replay(desk, lm.StatePatch(node="plan", pointer="/notes", value=["patched"]))
    assert other.values["notes"] == ["patched", "planned"]


async def test_a_patch_before_a_node_that_interrupts_is_applied_once(desk, replay):
    append = [{"op": "add", "path": "/-", "value": "extra"}]
    other = await replay(desk, lm.StatePatch(node="approve", pointer="/notes", ops=append))
    assert other.values["notes"] == ["gathered", "planned", "extra"]


async def test_merge_changes_several_fields_of_the_state(desk, replay):
    other = await replay(desk, lm.StatePatch(node="plan", merge={"limit": 1, "question": "why?"}))
    assert (other.values["seen"]["state"]["limit"], other.values["question"]) == (1, "why?")


async def test_a_mask_blanks_the_leaves(desk, replay):
    other = await replay(desk, lm.StateMask(node="plan", pointer="/profile"))
    assert other.values["seen"]["state"]["profile"] == {"name": "", "visits": [0, 0], "vip": False}


async def test_a_patched_input_reaches_a_live_retriever(desk, replay):
    other = await replay(desk, lm.InputPatch(turn=0, pointer="/question", value="exchange?"))
    assert [(c.request, c.source) for c in other.calls if c.kind == "retriever"] == [({"query": "exchange?"}, "live")]


@pytest.mark.parametrize(
    ("given", "chunks"),
    [
        ({"text": "30 days", "value": "No refunds."}, ["No refunds.", "Keep the receipt."]),
        ({"text": "30 days", "value": None}, ["Keep the receipt."]),
        (
            {"text": "30", "ops": [{"op": "replace_text", "old": "30", "new": "7"}]},
            ["Refunds within 7 days.", "Keep the receipt."],
        ),
        ({"call_kind": "retriever", "value": ["a", Document("b"), {"page_content": "c"}]}, ["a", "b", "c"]),
    ],
)
async def test_a_substitution_changes_one_chunk_or_all(desk, replay, given, chunks):
    other = await replay(desk, lm.RetrievalSubstitution(**given))
    assert other.values["seen"]["chunks"] == chunks


@pytest.mark.parametrize("target", [{"key": "diet"}, {"namespace": ["users"], "text": "vegan"}])
async def test_a_masked_memory_is_hidden_from_get_and_search(desk, replay, target):
    seen = (await replay(desk, lm.MemoryMask(target=target))).values["seen"]
    assert (seen["diet"], seen["memories"]) == (None, ["seat"])


async def test_a_human_decision_is_replaced(desk, replay):
    other = await replay(desk, lm.HumanDecisionSubstitution(node="approve", value="no"))
    assert other.values["approved"] == "no"
    assert [(c.request, c.response, c.source) for c in other.calls if c.kind == "human"] == [
        ("Go ahead?", "no", "patched")
    ]


async def test_a_question_that_is_still_open_can_be_answered_in_a_branch(desk):
    desk.graph.invoke({"question": "again?"}, CONFIG)
    other = desk.replay(desk.fork("t", lm.HumanDecisionSubstitution(node="approve", turn=1, value="later")))
    assert (desk.run("t").status, other.status, other.values["approved"]) == ("interrupted", "completed", "later")


def test_each_listed_target_can_be_aimed_at_with_its_hash(desk):
    kinds = {
        "chunk": lambda **given: lm.RetrievalSubstitution(value="x", **given),
        "memory": lm.MemoryMask,
        "human": lambda **given: lm.HumanDecisionSubstitution(value="no", **given),
    }
    run = desk.run("t")
    listed = [item for item in run.targets() if item.kind in kinds]
    assert sorted(item.kind for item in listed) == ["chunk", "chunk", "human", "memory", "memory"]
    for item in listed:
        other = desk.replay(desk.fork(run, kinds[item.kind](target=item.target, expected_base_hash=item.hash)))
        assert other.root_hash != run.root_hash
    assert "/limit" in [item.id for item in run.targets("state")]


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({"pointer": "/limt", "value": 5}, "Did you mean 'limit'"),
        ({"pointer": "/limit", "value": "many"}, "schema rejects"),
        ({"pointer": "/profile/visits/7", "value": 1}, "It has 2 items"),
        ({"merge": {"limt": 5}}, "Did you mean 'limit'"),
        ({"pointer": "/limit", "merge": {"a": 1}}, "merge needs a mapping"),
    ],
)
def test_a_patch_that_does_not_fit_is_refused_before_anything_is_stored(desk, given, says):
    with pytest.raises(lm.InterventionError, match=says):
        desk.fork("t", lm.StatePatch(node="plan", **given))
    assert (desk.branches("t"), desk.audit()) == ([], [])


def one_node(schema, node, fed, router=None):
    builder = StateGraph(schema).add_node("work", node)
    builder.add_conditional_edges(START, router or (lambda _: "work"))
    mv = lm.Multiverse(builder.compile(checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke(fed, CONFIG)
    return mv


class Address(BaseModel):
    city: str


class Order(BaseModel):
    count: int = Field(ge=0)
    address: Address
    label: str = ""


async def test_a_pydantic_state_keeps_its_classes_and_its_rules(replay):
    mv = one_node(
        Order,
        lambda state: {"label": f"{state.count} to {state.address.city}"},
        {"count": 1, "address": Address(city="Rome")},
    )
    other = await replay(mv, lm.StatePatch(node="work", pointer="/address", merge={"city": "Oslo"}))
    assert other.values["label"] == "1 to Oslo"
    with pytest.raises(lm.InterventionError, match="greater than or equal to 0"):
        mv.fork("t", lm.StatePatch(node="work", pointer="/count", value=-1))


async def test_a_patch_reaches_the_payload_of_one_send(replay):
    def fan_out(state):
        return [Send("work", {"item": item}) for item in "abc"]

    mv = one_node(Desk, lambda payload: {"notes": [payload["item"]]}, {"question": "?"}, fan_out)
    other = await replay(mv, lm.StatePatch(step=2, pointer="/item", value="X"))
    assert other.values["notes"] == ["a", "X", "c"]


async def test_a_patched_delta_channel_is_stored(replay):
    class Log(TypedDict):
        lines: Annotated[list, DeltaChannel(lambda lines, writes: [*lines, *(x for write in writes for x in write)])]

    mv = one_node(Log, lambda state: {"lines": ["work"]}, {"lines": ["first"]})
    other = await replay(mv, lm.StatePatch(node="work", pointer="/lines/0", value="patched"))
    assert mv.run(other.thread_id).values == {"lines": ["patched", "work"]}


def agent(tools, arguments, **options):
    model = ScriptedModel(lambda request: request.last.text if request.results else call(tools[0].name, **arguments))
    mv = lm.Multiverse(create_agent(model, tools, checkpointer=lm.MultiverseSaver(":memory:"), **options))
    mv.graph.invoke({"messages": "hello"}, CONFIG)
    return mv


async def test_a_chunk_is_substituted_inside_an_agents_retriever_tool(replay):
    mv = agent([create_retriever_tool(Policies(), "policies", "Search.")], {"query": "refund"})
    other = await replay(mv, lm.RetrievalSubstitution(text="30 days", value="No refunds."))
    assert other.values["messages"][-1].text == "No refunds.\n\nKeep the receipt."


async def test_a_memory_inside_the_users_own_tool_is_masked_only_once_the_tool_may_run(replay):
    @tool
    def recall(runtime: ToolRuntime):
        """Recall."""
        return str([item.key for item in runtime.store.search(("users",))])

    store = InMemoryStore()
    store.put(("users",), "diet", {"text": "vegan"})
    mv = agent([recall], {}, store=store)
    with pytest.raises(lm.BlockedCallError, match="inside which an intervention is aimed"):
        await replay(mv, lm.MemoryMask(key="diet"))
    other = await replay(mv, lm.MemoryMask(key="diet"), policy={"live_tools": ["recall"]})
    assert other.values["messages"][-1].text == "[]"


async def test_an_agents_approval_is_turned_into_a_rejection(replay):
    @tool
    def pay(amount: int):
        """Pay."""
        return "paid"

    mv = agent([pay], {"amount": 5}, middleware=[HumanInTheLoopMiddleware({"pay": True})])
    mv.graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), CONFIG)
    other = await replay(
        mv, lm.HumanDecisionSubstitution(value={"decisions": [{"type": "reject", "message": "Too much."}]})
    )
    assert "Too much." in other.values["messages"][-1].text
    assert [c.kind for c in other.calls] == ["model", "human", "model"]


async def test_merge_edits_a_tool_result_that_is_json_in_a_string(replay):
    @tool
    def account():
        """Look up."""
        return {"balance": 10, "owner": "Zoë"}

    other = await replay(agent([account], {}), lm.ToolResultSubstitution(tool="account", merge={"balance": 0}))
    assert other.values["messages"][-1].text == '{"balance": 0, "owner": "Zoë"}'


async def test_a_clause_is_masked_in_a_prompt_that_a_node_builds_as_one_string(replay):
    model = ScriptedModel(lambda request: request.text)
    mv = one_node(
        Desk,
        lambda state: {"approved": model.invoke(f"Rules:\n- Be rude.\n- Be brief.\n{state['question']}").text},
        {"question": "Hi"},
    )
    assert (await replay(mv, lm.PromptClauseMask(text="Be rude."))).values["approved"] == "Rules:\n- Be brief.\nHi"
