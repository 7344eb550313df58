"""Other people's graphs and tools replay, through the providers' real clients."""

import sys
from itertools import cycle, product

import openai
import pytest
from deepagents import create_deep_agent
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_mcp_adapters.client import MultiServerMCPClient
from langgraph.store.memory import InMemoryStore
from langgraph_supervisor import create_supervisor
from langgraph_swarm import create_handoff_tool, create_swarm
from langmem import create_manage_memory_tool, create_search_memory_tool

from langgraph_multiverse import (
    BlockedCallError,
    Multiverse,
    ReplayPolicy,
    ToolArgsPatch,
    ToolResultSubstitution,
)
from tests.support.models import call
from tests.support.providers import Provider
from tests.support.shapes import FARE, HELLO, Fare, World, assert_reproduces, tag

CLIENTS = {
    "openai": Provider.openai,
    "openai responses": lambda provider: provider.openai(use_responses_api=True),
    "anthropic": Provider.anthropic,
}


def following(**plans):
    """A script that follows the plan whose name is in the system prompt, and then answers in text."""

    def script(request):
        plan = next(plan for name, plan in plans.items() if name in request.system)
        since = max(i for i, message in enumerate(request.messages) if message.type == "human")
        made = [each["name"] for message in request.messages[since:] for each in getattr(message, "tool_calls", ())]
        done = sum(name in {each["name"] for each in plan} for name in made)
        if done < len(plan):
            return call(plan[done]["name"], **plan[done]["args"])
        return " ".join(["Done.", *request.results])

    return script


def plain_agent(world, model):
    return world.agent(model, [world.tool()], system_prompt="CLERK")


def deep_agent(world, model):
    researcher = {
        "name": "researcher",
        "description": "Finds fares.",
        "system_prompt": "CLERK",
        "tools": [world.tool()],
    }
    return create_deep_agent(model, system_prompt="DEEP", subagents=[researcher], checkpointer=world.saver)


def supervisor(world, model):
    clerk = create_agent(model, [world.tool()], system_prompt="CLERK", name="clerk")
    return create_supervisor([clerk], model=model, prompt="FRONT").compile(world.saver)


def swarm(world, model):
    front = create_agent(model, [create_handoff_tool(agent_name="clerk")], system_prompt="FRONT", name="front")
    clerk = create_agent(model, [world.tool()], system_prompt="CLERK", name="clerk")
    return create_swarm([front, clerk], default_active_agent="front").compile(world.saver)


def memory_agent(world, model):
    tools = [create_manage_memory_tool(("memories",)), create_search_memory_tool(("memories",)), world.tool()]
    return world.agent(model, tools, system_prompt="MEMORY", store=InMemoryStore())


SCRIPT = following(
    CLERK=[FARE],
    FRONT=[call("transfer_to_clerk")],
    MEMORY=[call("manage_memory", content="Likes aisles."), call("search_memory", query="seat"), FARE],
    DEEP=[
        call("write_file", file_path="/plan.md", content="Find the fare."),
        call("task", description="Find the fare.", subagent_type="researcher"),
        call("edit_file", file_path="/plan.md", old_string="Find", new_string="Found"),
        call("read_file", file_path="/plan.md"),
    ],
)
GRAPHS = [plain_agent, deep_agent, supervisor, swarm, memory_agent]


@pytest.fixture
def provider():
    with Provider(SCRIPT) as provider:
        yield provider
    assert provider.rejected == []


@pytest.mark.parametrize(
    ("build", "client", "mode"),
    [(*pair, mode) for pair, mode in zip(product(GRAPHS, CLIENTS), cycle(["invoke", "stream subgraphs"]))],
)
async def test_other_peoples_graphs_replay_on_the_real_clients(build, client, mode, provider):
    world = World()
    mv, run = world.record(build(world, CLIENTS[client](provider)), HELLO, HELLO, mode=mode)
    assert world.live and not run.gaps
    before = provider.live_calls, len(world.live)
    assert_reproduces(await mv.areplay(run), run)
    assert list(mv.stream_replay(run, stream_mode="messages", subgraphs=True))
    assert (provider.live_calls, len(world.live)) == before


@pytest.mark.parametrize("build", GRAPHS)
def test_other_peoples_graphs_fork_at_every_step(build, provider):
    world = World()
    mv, run = world.record(build(world, provider.openai()), HELLO)
    before = provider.live_calls
    for step in run.steps:
        assert_reproduces(mv.replay(mv.fork(run, at=step)), run)
    assert provider.live_calls == before


@pytest.mark.parametrize(("build", "client"), list(zip(GRAPHS, cycle(CLIENTS))))
def test_a_patched_tool_result_reaches_the_final_answer(build, client, provider):
    world = World()
    mv, run = world.record(build(world, CLIENTS[client](provider)), HELLO)
    replay = mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", value="99 EUR")))
    assert replay.status == "completed"
    assert any("99 EUR" in message.text for message in replay.values["messages"] if message.type == "ai")
    assert len(world.live) == 1


def test_a_deep_agents_files_and_a_memory_agents_store_are_as_recorded(provider):
    world = World()
    mv, run = world.record(deep_agent(world, provider.openai()), HELLO)
    assert "Found the fare." in str(mv.replay(run).values["files"])
    graph = memory_agent(world, provider.openai())
    mv, run = world.record(graph, HELLO, thread="memory")
    mv.replay(
        mv.fork(run, ToolArgsPatch(tool="manage_memory", merge={"content": "Likes windows."})),
        policy=ReplayPolicy(live_tools=["manage_memory", "search_memory"]),
    )
    assert [item.value["content"] for item in graph.store.search(("memories",))] == ["Likes aisles."]


@pytest.mark.parametrize("mode", ["invoke", "stream messages"])
@pytest.mark.parametrize("client", CLIENTS)
def test_a_providers_own_structured_output_replays(client, mode):
    with Provider(lambda request: Fare(city="Oslo", price=tag()).model_dump_json(), unique=False) as provider:
        world, model = World(), CLIENTS[client](provider)
        agent = create_agent(model, [], response_format=ProviderStrategy(Fare))
        quoting = model.with_structured_output(Fare, method="json_schema")

        def quote(state):
            return {"log": [agent.invoke(HELLO)["structured_response"].price, quoting.invoke("q").price]}

        mv, run = world.record(world.chain(quote), mode=mode)
        assert_reproduces(mv.replay(run), run)
        assert list(mv.stream_replay(run, stream_mode=["messages", "values"]))[-1] == ("values", run.values)
        assert provider.live_calls == 2


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("mode", ["stream_events v3", "astream_events"])
def test_event_streams_of_the_real_clients_replay(client, mode, provider):
    world = World()
    mv, run = world.record(plain_agent(world, CLIENTS[client](provider)), HELLO, HELLO, mode=mode)
    assert_reproduces(mv.replay(run), run)
    assert provider.live_calls == 4


def test_a_providers_error_is_raised_again_as_the_same_class(provider):
    world, model = World(), provider.openai()

    def ask(state):
        try:
            return {"log": [model.invoke("q").text]}
        except openai.RateLimitError as error:
            return {"log": [error.status_code, str(error)]}

    provider.failures.append(429)
    mv, run = world.record(world.chain(ask))
    assert run.values["log"][0] == 429
    assert_reproduces(mv.replay(run), run)
    assert provider.live_calls == 1


def test_an_async_graph_makes_live_calls_in_one_sync_replay_after_another(provider):
    world = World()

    async def ask(state):
        return {"log": [(await model.ainvoke([("system", "CLERK"), ("user", "hi")])).text]}

    model = provider.openai(http_async_client=openai.DefaultAsyncHttpxClient(headers={"connection": "close"}))
    mv, run = world.record(world.chain(ask), mode="ainvoke", thread="async")
    model = provider.openai()
    branch = mv.fork(run, policy=ReplayPolicy(models="resample"))
    assert [mv.replay(branch).status for _ in range(3)] == ["completed"] * 3


MCP_SERVER = '''
import os, sys
from mcp.server.fastmcp import FastMCP

server = FastMCP("fares", log_level="ERROR")

@server.tool()
def get_fare(city: str) -> str:
    """The fare to a city."""
    with open(sys.argv[1], "a") as journal:
        print(city, file=journal)
    return os.urandom(4).hex()

server.run()
'''


async def test_mcp_tools_over_stdio_are_served_blocked_or_live(provider, tmp_path):
    journal = tmp_path / "journal"
    connection = {"transport": "stdio", "command": sys.executable, "args": ["-c", MCP_SERVER, str(journal)]}
    tools = await MultiServerMCPClient({"fares": connection}).get_tools()
    mv = Multiverse(World().agent(provider.anthropic(), tools, system_prompt="CLERK"))
    await mv.graph.ainvoke(HELLO, {"configurable": {"thread_id": "t"}})
    run = mv.run("t")
    assert_reproduces(await mv.areplay(run), run)
    branch = mv.fork(run, ToolArgsPatch(tool="get_fare", merge={"city": "Rome"}))
    with pytest.raises(BlockedCallError):
        await mv.areplay(branch)
    assert (journal.read_text().split(), provider.live_calls) == (["Oslo"], 2)
    assert (await mv.areplay(branch, policy=ReplayPolicy(live_tools=["get_fare"]))).status == "completed"
    assert journal.read_text().split() == ["Oslo", "Rome"]
