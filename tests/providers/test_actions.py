"""What a provider does inside a model call is not repeated by a replay."""

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.graph import START, MessagesState, StateGraph

import langgraph_multiverse as lm
from langgraph_multiverse.providers.actions import acting_tools
from tests.providers.test_analyses import chain
from tests.support.providers import Provider

RESAMPLE = lm.ReplayPolicy(models="resample")
# The loopback provider only notes these servers. Nothing connects to them.
MCP = {"type": "mcp", "server_label": "shop", "server_url": "http://127.0.0.1/mcp", "require_approval": "never"}
SERVERS = [{"type": "url", "url": "http://127.0.0.1/mcp", "name": "shop"}]
TOOLSET = {"type": "mcp_toolset", "mcp_server_name": "shop"}


class Wrapper(BaseChatModel):
    inner: object

    @property
    def _llm_type(self):
        return "wrapper"

    def _generate(self, messages, stop=None, run_manager=None, **options):
        return ChatResult(generations=[ChatGeneration(message=self.inner.invoke(messages))])


ACTING = {
    "openai": lambda provider: provider.openai(use_responses_api=True).bind_tools([MCP]),
    "model_kwargs": lambda provider: provider.openai(use_responses_api=True, model_kwargs={"tools": [MCP]}),
    "extra_body": lambda provider: provider.openai(use_responses_api=True, extra_body={"tools": [MCP]}),
    "anthropic": lambda provider: provider.anthropic(mcp_servers=SERVERS).bind_tools([TOOLSET]),
    "wrapped": lambda provider: Wrapper(inner=ACTING["openai"](provider)),
}


@pytest.fixture
def provider():
    with Provider() as server:
        yield server


def asking(model, **options):
    return chain(lambda state: {"messages": [model.invoke(state["messages"], **options)]})


@pytest.mark.parametrize("name", ACTING)
def test_a_tool_that_the_provider_runs_needs_live_tools(provider, name):
    mv = asking(ACTING[name](provider))
    assert mv.replay("trip").trust.faithful
    with pytest.raises(lm.BlockedCallError, match=r"provider run 'shop'.*live_tools=\[\"shop\"\]"):
        mv.replay("trip", policy=RESAMPLE)
    found = mv.attribute("trip", lambda outputs: False)
    assert found.verdict == "inconclusive" and "provider run 'shop'" in found.needs[0]
    assert provider.actions == ["shop"]
    mv.replay("trip", policy=lm.ReplayPolicy(models="resample", live_tools="shop"))
    assert provider.actions == ["shop", "shop"]
    assert "shop" in str(mv.saver.store.audit_trail())


async def test_a_streamed_async_call_is_refused_too(provider):
    model = ACTING["openai"](provider)

    async def node(state):
        return {"messages": [("ai", "".join([chunk.text async for chunk in model.astream(state["messages"])]))]}

    builder = StateGraph(MessagesState).add_node(node).add_edge(START, "node")
    mv = lm.Multiverse(builder.compile(checkpointer=lm.MultiverseSaver(":memory:")))
    await mv.graph.ainvoke({"messages": "Go"}, {"configurable": {"thread_id": "trip"}})
    with pytest.raises(lm.BlockedCallError, match="provider run 'shop'"):
        await mv.areplay("trip", policy=RESAMPLE)
    assert provider.actions == ["shop"]


@pytest.mark.parametrize(("name", "tool"), [("openai", "mcp"), ("anthropic", "mcp_toolset")])
def test_masking_the_providers_tool_lets_the_call_through(provider, name, tool):
    mv = asking(ACTING[name](provider))
    other = mv.replay(mv.fork("trip", lm.ToolMask(tool=tool)))
    assert (other.error, len(other.trust.live), provider.actions) == (None, 1, ["shop"])


def test_no_replay_adds_to_a_conversation_that_the_provider_keeps(provider):
    mv = asking(provider.openai(use_responses_api=True), conversation="conv_1")
    assert mv.replay("trip").trust.faithful
    with pytest.raises(lm.BlockedCallError, match="a conversation that its provider keeps"):
        mv.replay("trip", policy=lm.ReplayPolicy(models="resample", live_tools="conversation"))
    assert "provider keeps" in mv.attribute("trip", lambda outputs: False).needs[0]
    assert mv.replay(mv.fork("trip", lm.ModelConfigPatch(merge={"conversation": None}))).trust.live
    assert len(provider.stored["conv_1"]) == 2


@pytest.mark.parametrize(
    ("tool", "settings", "acting"),
    [
        ({"type": "teleport_20270101", "name": "teleport"}, {}, ["teleport"]),
        ({"teleport": {}}, {}, ["teleport"]),
        ({"mcp_servers": [{"name": "shop"}]}, {}, ["shop"]),
        ({"mcp_servers": []}, {}, []),
        ({"type": "code_interpreter", "container": "cntr_1"}, {}, ["code_interpreter"]),
        ({"type": "shell", "environment": {"network_policy": {"type": "allowlist"}}}, {}, ["shell"]),
        ({"type": "shell", "environment": {"type": "container_reference", "container_id": "c"}}, {}, ["shell"]),
        ({"type": "code_execution_20260521"}, {"reuse_last_container": True}, ["code_execution"]),
        ({"google_search": {}}, {"agent": "deep-research"}, ["deep-research"]),
        ({"type": "code_interpreter", "container": {"type": "auto"}}, {}, []),
        ({"type": "web_search_preview_2025_03_11"}, {}, []),
        ({"type": "bash_20250124", "name": "bash"}, {}, []),
        ({"googleSearch": {}}, {}, []),
        ({"name": "refund", "input_schema": {}}, {}, []),
        ({"toolSpec": {"name": "refund"}}, {}, []),
        pytest.param(lambda amount: amount, {}, [], id="a function"),
    ],
    ids=str,
)
def test_only_a_tool_that_is_known_to_change_nothing_counts_as_harmless(tool, settings, acting):
    assert acting_tools({"tools": [tool], **settings}) == acting
