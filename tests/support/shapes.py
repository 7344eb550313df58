"""Graphs of every shape that must replay, and the ways of running them.

Every model answer, tool result and document holds a fresh random tag, so nothing live can pass for a replay.
"""

import asyncio
import base64
import operator
import os
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any, TypedDict

from langchain.agents import AgentState, create_agent, middleware
from langchain.agents.structured_output import ToolStrategy
from langchain.tools import ToolRuntime
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import UsageMetadataCallbackHandler
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableParallel
from langchain_core.tools import (
    BaseTool,
    InjectedToolCallId,
    StructuredTool,
    Tool,
    ToolException,
    create_retriever_tool,
    tool,
)
from langgraph.cache.memory import InMemoryCache as NodeCache
from langgraph.channels import DeltaChannel
from langgraph.config import get_store, get_stream_writer
from langgraph.errors import InvalidUpdateError
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.graph.message import add_messages
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, interrupt
from pydantic import BaseModel

from langgraph_multiverse import Multiverse, MultiverseSaver, effect
from langgraph_multiverse.values.hashing import canonical
from tests.support.models import ScriptedModel, call
from tests.support.versions import TranscriptChannel

QUICK_RETRY = RetryPolicy(initial_interval=0, jitter=False, retry_on=TimeoutError)
HELLO = {"messages": [("user", "hello")]}
SHAPES = {}


def tag():
    return os.urandom(4).hex()


class Log(TypedDict, total=False):
    log: Annotated[list, operator.add]
    topic: str
    profile: dict


class Fare(BaseModel):
    """A quoted fare."""

    city: str
    price: str


class World:
    """The outside. `live` lists everything that really ran."""

    def __init__(self, saver=None):
        self.saver = saver or MultiverseSaver(":memory:")
        self.live = []

    def touch(self, what):
        self.live.append(what)
        return f"{what}:{tag()}"

    def model(self, *plan, script=None, **fields):
        """A model that gives the planned answers in turn, one for each round of tool calls, and then text."""

        def answer(request):
            text = self.touch("model")
            if script:
                return script(request) or text
            since = max((i for i, m in enumerate(request.messages) if m.type == "human"), default=0)
            rounds = sum(message.type == "ai" for message in request.messages[since:])
            if rounds >= len(plan):
                return text
            calls = plan[rounds] if isinstance(plan[rounds], list) else [plan[rounds]]
            return [call(each["name"], **each["args"]) for each in calls]

        return ScriptedModel(answer, **fields)

    def tool(self, name="get_fare"):
        def run(city: str) -> str:
            return self.touch(f"{name}({city})")

        return StructuredTool.from_function(run, name=name, description=f"The {name} tool.")

    def retriever(self):
        world = self

        class Retriever(BaseRetriever):
            def _get_relevant_documents(self, query, *, run_manager):
                return [Document(world.touch("retriever"), metadata={"rank": rank}) for rank in (1, 2)]

        return Retriever()

    def agent(self, model, tools, **options):
        return create_agent(model, tools, checkpointer=self.saver, **options)

    def chain(self, *nodes, state=Log, **options):
        return chain(*nodes, state=state, checkpointer=self.saver, **options)

    def record(self, graph, *turns, mode="invoke", thread="t", **options):
        mv = Multiverse(graph, **options)
        play(mv.graph, turns or [{"log": []}], mode, thread)
        return mv, mv.run(thread)


def chain(*nodes, state=Log, **options):
    builder = StateGraph(state).add_sequence(nodes)
    first = nodes[0][0] if isinstance(nodes[0], tuple) else nodes[0].__name__
    return builder.add_edge(START, first).compile(**options)


@dataclass
class Edit:
    """A turn that is an `update_state`."""

    values: Any
    as_node: str | None = None


@dataclass
class Turn:
    """An input, or a function from the current state to one, with its own `configurable` values."""

    input: Any
    configurable: dict = field(default_factory=dict)
    raises: Any = ()
    options: dict = field(default_factory=dict)


async def _drain(chunks):
    return [chunk async for chunk in chunks]


def _streamed(mode, **more):
    return lambda graph, *args, **options: list(graph.stream(*args, stream_mode=mode, **more, **options))


def _awaited(make):
    return lambda *args, **options: run_async(make(*args, **options))


@cache
def _loop():
    # One for all turns, since HTTP clients keep their connections. In a thread, since a test may have its own.
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(256))  # Sync nodes that wait for their tasks would fill a small one.
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run_async(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _loop()).result()


STREAM_MODES = ["values", "updates", "checkpoints", "tasks", "debug", "messages", "custom", "tools"]
RECORDINGS = {
    "invoke": lambda graph, *args, **options: graph.invoke(*args, **options),
    "ainvoke": _awaited(lambda graph, *args, **options: graph.ainvoke(*args, **options)),
    "astream messages": _awaited(
        lambda graph, *args, **options: _drain(graph.astream(*args, stream_mode="messages", **options))
    ),
    "astream_events": _awaited(lambda graph, *args, **options: _drain(graph.astream_events(*args, **options))),
    "stream_events v3": lambda graph, *args, **options: list(graph.stream_events(*args, version="v3", **options)),
    "durability sync": lambda graph, *args, **options: graph.invoke(*args, durability="sync", **options),
    "durability exit": lambda graph, *args, **options: graph.invoke(*args, durability="exit", **options),
    "stream subgraphs": _streamed(["messages", "updates"], subgraphs=True),
    **{f"stream {mode}": _streamed(mode) for mode in STREAM_MODES},
}


def play(graph, turns, mode="invoke", thread="t"):
    for turn in turns:
        turn = turn if isinstance(turn, Turn) else Turn(turn)
        config = {"configurable": {"thread_id": thread}}
        given = turn.input(graph.get_state(config)) if callable(turn.input) else turn.input
        config["configurable"].update(turn.configurable)
        if isinstance(given, Edit):
            graph.update_state(config, given.values, as_node=given.as_node)
            continue
        try:
            RECORDINGS[mode](graph, given, config, **turn.options)
        except turn.raises:
            continue
        assert not turn.raises, "the turn was meant to fail"


def shape(build):
    """A shape is a function of the world that returns a graph and its turns."""
    SHAPES[build.__name__] = build
    return build


def record_shape(name, mode="invoke", saver=None):
    world = World(saver)
    return world, *world.record(*SHAPES[name](world), mode=mode)


FARE = call("get_fare", city="Oslo")


@shape
def agent(world):
    return world.agent(world.model(FARE, call("get_fare", city="Rome")), [world.tool()], system_prompt="Hi"), HELLO


@shape
def parallel_and_identical_tool_calls(world):
    model = world.model([FARE, FARE, call("get_fare", city="Rome")], FARE)
    return world.agent(model, [world.tool()]), HELLO


@shape
def reused_tool_call_ids(world):
    model = world.model(script=lambda request: len(request.results) < 3 and {**FARE, "id": "call_0"})
    return world.agent(model, [world.tool()]), HELLO, HELLO


@shape
def agent_with_middleware(world):
    @middleware.dynamic_prompt
    def prompt(request):
        return f"There are {len(request.messages)} messages."

    stack = [
        prompt,
        middleware.PIIMiddleware("email"),
        middleware.TodoListMiddleware(),
        middleware.ModelCallLimitMiddleware(run_limit=9),
        middleware.ToolCallLimitMiddleware(run_limit=9),
    ]
    model = world.model(call("write_todos", todos=[{"content": "quote", "status": "pending"}]), FARE)
    return world.agent(model, [world.tool()], middleware=stack), {"messages": "I am a@example.com"}


@shape
def summarising_middleware(world):
    summarise = middleware.SummarizationMiddleware(world.model(), trigger=("messages", 4), keep=("messages", 1))
    return world.agent(world.model(), [], middleware=[summarise]), HELLO, HELLO, HELLO, HELLO


@shape
def structured_output(world):
    model = world.model(FARE, call("Fare", city="Oslo", price="120"))
    return world.agent(model, [world.tool()], response_format=ToolStrategy(Fare)), HELLO


@shape
def direct_calls_in_nodes_and_routers(world):
    model, fare, retriever = world.model(), world.tool(), world.retriever()
    quoting = world.model(call("Fare", city="Oslo", price="1")).with_structured_output(Fare)

    def research(state):
        documents = retriever.invoke("fares")
        return {"log": [documents, fare.invoke({"city": "Oslo"}), fare.invoke("Rome"), quoting.invoke("quote")]}

    def route(state):
        return "write" if model.invoke(f"Route {state['log'][1]}").text.startswith("model") else END

    def write(state):
        prompted = ChatPromptTemplate([("user", "Write {x}")]) | model | StrOutputParser()
        both = RunnableParallel(a=prompted, b=prompted | str.upper).invoke({"x": state["log"][1]})
        streamed = "".join(chunk.text for chunk in model.stream("stream"))
        batch = [answer.text for answer in model.batch(["one", "two"])]
        return {"log": [sorted(text.lower() for text in both.values()), streamed, batch]}

    builder = StateGraph(Log).add_node(research).add_node(write).add_edge(START, "research")
    return builder.add_conditional_edges("research", route).compile(world.saver), {"log": []}


@shape
def router_at_the_start(world):
    model = world.model()
    builder = StateGraph(Log).add_node("only", lambda state: {"log": [model.invoke("go").text]})
    builder.add_conditional_edges(START, lambda state: model.invoke("where") and "only")
    return builder.compile(world.saver), {"log": []}


@shape
def generate_with_several_prompts(world):
    model = world.model()

    def ask(state):
        result = model.generate([[HumanMessage("a")], [HumanMessage("b")]])
        return {"log": [each[0].text for each in result.generations]}

    return world.chain(ask), {"log": []}


@shape
def stream_left_half_read(world):
    model = world.model(script=lambda request: f"{tag()} {tag()} {tag()}")

    def peek(state):
        for chunk in model.stream("go"):
            return {"log": [chunk.text]}
        return None

    return world.chain(peek), {"log": []}


@shape
def model_with_a_cache(world):
    model = world.model(cache=InMemoryCache())
    return world.chain(("ask", lambda state: {"log": [model.invoke("same").text for _ in "ab"]})), {"log": []}


@shape
def cached_node(world):
    model = world.model()
    builder = StateGraph(Log).add_edge(START, "ask")
    builder.add_node(
        "ask",
        lambda state: {"log": [model.invoke("go").text]},
        cache_policy=CachePolicy(key_func=lambda _: "k"),
    )
    return builder.compile(world.saver, cache=NodeCache()), {"log": []}, {"log": []}


@shape
def store_in_nodes_and_tools(world):
    store = InMemoryStore()
    store.put(("user",), "diet", {"text": tag()})

    @tool
    def remember(text: str, runtime: ToolRuntime) -> str:
        """Keep a note."""
        runtime.store.put(("user",), "note", {"text": world.touch(text)})
        return "kept"

    def recall(state, *, store):
        before = store.get(("user",), "diet").value["text"]
        store.put(("user",), "diet", {"text": f"{before}!"})
        store.put(("user",), "gone", {"text": "soon"})
        store.delete(("user",), "gone")
        found = sorted(item.value["text"] for item in get_store().search(("user",)))
        return {"messages": [AIMessage(f"{before} {found} {store.list_namespaces()}")]}

    inner = create_agent(world.model(call("remember", text="aisle")), [remember])
    return world.chain(("agent", inner), recall, state=MessagesState, store=store), HELLO, HELLO


def tool_loop(world, model, tools, state=MessagesState, **options):
    bound = model.bind_tools(tools)
    builder = StateGraph(state).add_node("model", lambda state: {"messages": [bound.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    builder.add_edge(START, "model").add_edge("tools", "model").add_conditional_edges("model", tools_condition)
    return builder.compile(world.saver, **options)


@shape
def tool_node(world):
    return tool_loop(world, world.model([FARE, call("get_fare", city="Rome")]), [world.tool()]), HELLO


@shape
def tools_that_fail(world):
    @tool
    def broken(city: str) -> str:
        """Raises."""
        raise KeyError(world.touch("broken"))

    @tool
    def polite(city: str) -> str:
        """Handles its own error."""
        raise ToolException(world.touch("polite"))

    polite.handle_tool_error = True
    plan = call("broken", city="a"), call("polite", city="a"), call("get_fare", town=1), call("unknown")
    return tool_loop(world, world.model(*plan), [broken, polite, world.tool()]), HELLO


class Booking(AgentState):
    seat: str


@shape
def tools_with_commands_artifacts_and_injected_state(world):
    @tool
    def choose(tool_call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Pick a seat."""
        note = ToolMessage("chosen", tool_call_id=tool_call_id)
        return Command(update={"seat": world.touch("choose"), "messages": [note]})

    @tool(response_format="content_and_artifact")
    def ticket(seat: Annotated[str, InjectedState("seat")]):
        """Print the ticket."""
        return f"ticket for {seat}", {"pdf": world.touch("ticket").encode(), "pages": (1, 2)}

    @tool
    def describe(runtime: ToolRuntime) -> dict:
        """Describe the booking."""
        runtime.stream_writer("describing")
        return {"seat": runtime.state["seat"], "note": world.touch("describe")}

    @tool(return_direct=True)
    def finish() -> list:
        """End the turn."""
        return [{"type": "text", "text": world.touch("finish")}]

    model = world.model(call("choose"), call("ticket"), call("describe"), call("finish"))
    return world.agent(model, [choose, ticket, describe, finish], state_schema=Booking), HELLO


@shape
def handoff_to_the_parent(world):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over."""
        note = ToolMessage(world.touch("transfer"), tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], note]}
        return Command(graph=Command.PARENT, goto="second", update=update)

    builder = StateGraph(MessagesState).add_edge(START, "first")
    builder.add_node("first", create_agent(world.model(call("transfer")), [transfer]))
    builder.add_node("second", create_agent(world.model(), []))
    return builder.compile(world.saver), HELLO, HELLO


def delegating(world, inner, name="delegate"):
    @tool(name)
    def delegate(question: str) -> str:
        """Ask the specialist."""
        return " | ".join(message.text for message in inner.invoke({"messages": question})["messages"])

    return delegate


@shape
def sub_agent_in_a_tool(world):
    inner = create_agent(world.model(FARE), [world.tool()])
    ask = call("delegate", question="fare?")
    return world.agent(world.model([ask, call("delegate", question="other?")], ask), [delegating(world, inner)]), HELLO


@shape
def sub_agents_two_deep(world):
    inner = create_agent(world.model(FARE), [world.tool()])
    middle = create_agent(world.model(call("deeper", question="b")), [delegating(world, inner, "deeper")])
    return world.agent(world.model(call("delegate", question="a")), [delegating(world, middle)]), HELLO


@shape
def tool_that_calls_a_model_and_a_tool(world):
    model, fare = world.model(), world.tool()

    @tool
    def advise(city: str) -> str:
        """Give advice."""
        return world.touch("advise") + model.invoke(fare.invoke(city)).text

    return world.agent(world.model(call("advise", city="Oslo")), [advise]), HELLO


def _subgraph(world, checkpointer):
    model = world.model()

    def ask(state):
        return {"log": [model.invoke(str(state["log"])).text]}

    inner = chain(("first", ask), ("second", ask), checkpointer=checkpointer)
    return world.chain(("before", ask), ("inner", inner), ("after", ask)), {"log": []}, {"log": ["again"]}


for _name, _checkpointer in {"inherited": None, "own": True, "no": False}.items():
    SHAPES[f"subgraph_with_{_name}_checkpoints"] = lambda world, mode=_checkpointer: _subgraph(world, mode)


@shape
def subgraph_called_twice_in_a_node(world):
    model = world.model()
    inner = chain(("ask", lambda state: {"log": [model.invoke("same").text]}))
    return world.chain(("twice", lambda state: {"log": [inner.invoke({"log": []}) for _ in "ab"]})), {"log": []}


@shape
def fan_out_with_identical_requests(world):
    model, fare = world.model(), world.tool()
    inner = chain(("deep", lambda state: {"log": [model.invoke("same").text]}))
    builder = StateGraph(Log).add_node("plan", lambda state: {"topic": "fares"}).add_edge(START, "plan")
    builder.add_node("work", lambda state: {"log": [model.invoke("same").text, fare.invoke("Oslo")]})
    builder.add_node("inner", inner)
    builder.add_node("join", lambda state: {"log": [model.invoke(str(state["log"])).text]}, defer=True)
    sends = [Send(node, {"log": []}) for node in ["work"] * 3 + ["inner"] * 2]
    builder.add_conditional_edges("plan", lambda state: sends)
    return builder.add_edge("work", "join").add_edge("inner", "join").compile(world.saver), {"log": []}


@shape
def loop_by_command(world):
    model = world.model()

    def again(state):
        get_stream_writer()({"round": len(state["log"])})
        update = {"log": [model.invoke("same").text]}
        return Command(update=update, goto="again" if len(state["log"]) < 2 else "reset")

    builder = StateGraph(Log).add_node(again).add_node("reset", lambda s: {"log": Overwrite(s["log"][-2:])})
    return builder.add_edge(START, "again").compile(world.saver), {"log": []}


@shape
def functional_api(world):
    model, fare = world.model(), world.tool()

    @task
    def quote(city):
        return fare.invoke(city) + model.invoke("same").text

    @task
    def compare(city):
        return model.invoke(f"compare {city}").text

    @entrypoint(checkpointer=world.saver)
    def plan(city, *, previous=None):
        quotes = [future.result() for future in [quote(city), quote(city), compare(city)]]
        answer = interrupt({"quotes": quotes})
        summary = model.invoke(f"{previous} {answer}").text
        return entrypoint.final(value=[*quotes, summary], save=summary)

    return plan, "Oslo", Command(resume="yes"), "Rome", Command(resume="no")


def _failing_first(world, times=1, error=TimeoutError):
    failures = iter(range(times))

    def script(request):
        if next(failures, None) is not None:
            raise error(f"try again {tag()}")

    return world.model(script=script)


@shape
def node_retry(world):
    model, steady = _failing_first(world, 2), world.model()
    builder = StateGraph(Log).add_edge(START, "ask")
    builder.add_node(
        "ask", lambda s: {"log": [steady.invoke("a").text, model.invoke("b").text]}, retry_policy=QUICK_RETRY
    )
    return builder.compile(world.saver), {"log": []}


@shape
def runnable_retry_and_fallback(world):
    retried = _failing_first(world).with_retry(
        retry_if_exception_type=(TimeoutError,), exponential_jitter_params={"initial": 0, "jitter": 0}
    )
    backed = _failing_first(world, 9, ConnectionError).with_fallbacks(
        [world.model(model="spare")], exceptions_to_handle=(ConnectionError,)
    )
    return world.chain(("ask", lambda s: {"log": [retried.invoke("a").text, backed.invoke("b").text]})), {"log": []}


@shape
def retry_and_fallback_middleware(world):
    failures = iter([True])

    @tool
    def get_fare(city: str) -> str:
        """Fails once."""
        if next(failures, False):
            raise TimeoutError(world.touch("timeout"))
        return world.touch("get_fare")

    stack = [
        middleware.ModelFallbackMiddleware(world.model(FARE, model="spare")),
        middleware.ToolRetryMiddleware(initial_delay=0, jitter=False),
    ]
    return world.agent(_failing_first(world), [get_fare], middleware=stack), HELLO


@shape
def node_error_handler(world):
    model, spare = _failing_first(world), world.model()
    builder = StateGraph(Log).add_edge(START, "ask")
    builder.add_node(
        "ask",
        lambda state: {"log": [model.invoke("a").text]},
        error_handler=lambda state: {"log": [spare.invoke("sorry").text]},
    )
    return builder.compile(world.saver), {"log": []}


@shape
def static_interrupts_and_an_edit(world):
    graph = tool_loop(world, world.model(FARE), [world.tool()], interrupt_before=["tools"], interrupt_after=["tools"])

    def change_city(state):
        proposal = state.values["messages"][-1]
        calls = [{**proposal.tool_calls[0], "args": {"city": "Rome"}}]
        return Edit({"messages": [proposal.model_copy(update={"tool_calls": calls})]})

    return graph, HELLO, change_city, None, None


@shape
def static_interrupt_given_per_call(world):
    graph = tool_loop(world, world.model(FARE), [world.tool()])
    return graph, Turn(HELLO, options={"interrupt_before": ["tools"]}), None


@shape
def paused_by_a_per_call_interrupt(world):
    graph = tool_loop(world, world.model(FARE), [world.tool()])
    return graph, Turn(HELLO, options={"interrupt_before": ["tools"]})


@shape
def dynamic_interrupts(world):
    model = world.model()

    def approve(state):
        draft = model.invoke("draft").text
        return {"log": [draft, interrupt("first?"), interrupt({"second": 2}), model.invoke("done").text]}

    return (
        world.chain(approve),
        {"log": []},
        Command(resume="yes"),
        Command(resume={"n": 2}, update={"topic": "x"}),
    )


@shape
def waiting_at_an_interrupt(world):
    model = world.model()
    return world.chain(("approve", lambda state: {"log": [interrupt(model.invoke("ask").text)]})), {"log": []}


@shape
def parallel_interrupts_answered_by_id(world):
    model = world.model()
    builder = StateGraph(Log)
    for name in "ab":
        builder.add_node(name, lambda state, config, name=name: {"log": [model.invoke(interrupt(name)).text]})
        builder.add_edge(START, name)
    builder.add_node("c", lambda state: {"log": [model.invoke("c").text]}).add_edge(START, "c")

    def answer(question):
        return lambda state: Command(resume={i.id: f"{i.value}!" for i in state.interrupts if i.value == question})

    return builder.compile(world.saver), {"log": []}, answer("b"), answer("a")


@shape
def interrupt_in_a_tool_of_a_sub_agent(world):
    @tool
    def refund(amount: int) -> str:
        """Refund, once a person agrees."""
        return world.touch(f"refund {interrupt({'refund': amount})}")

    inner = create_agent(world.model(call("refund", amount=5)), [refund])
    model = world.model(call("refund", amount=1), call("delegate", question="refund"))
    return (
        world.agent(model, [refund, delegating(world, inner)]),
        HELLO,
        Command(resume="a"),
        Command(resume="b"),
    )


@shape
def human_in_the_loop_middleware(world):
    review = middleware.HumanInTheLoopMiddleware({"get_fare": True})
    graph = world.agent(world.model(FARE, FARE, FARE), [world.tool()], middleware=[review])
    edited = {"type": "edit", "edited_action": {"name": "get_fare", "args": {"city": "Rome"}}}
    decisions = {"type": "approve"}, edited, {"type": "reject", "message": "no"}
    return graph, HELLO, *(Command(resume={"decisions": [decision]}) for decision in decisions)


@shape
def many_turns_with_removals_and_settings(world):
    model = world.model()

    def chat(state, config):
        return {"messages": [model.invoke([("system", config["configurable"]["tone"]), *state["messages"]])]}

    def remove(index):
        return lambda state: [RemoveMessage(id=state.values["messages"][index].id)]

    return (
        world.chain(chat, state=MessagesState),
        Turn(HELLO, {"tone": "dry"}),
        Turn({"messages": "more"}, {"tone": "warm"}),
        lambda state: Edit({"messages": remove(0)(state)}),
        Turn(lambda state: {"messages": [*remove(1)(state), HumanMessage("last")]}, {"tone": "curt"}),
        lambda state: Edit({"messages": [AIMessage("corrected", id=state.values["messages"][-1].id)]}),
    )


@shape
def state_seeded_by_an_edit(world):
    model = world.model()
    graph = world.chain(("ask", lambda state: {"log": [model.invoke(state["topic"]).text]}))
    return graph, Edit({"topic": "fares"}, START), {"log": []}


def _extend(values, batches):
    return [*values, *(item for batch in batches for item in batch)]


class Deltas(TypedDict):
    log: Annotated[list, DeltaChannel(_extend, snapshot_frequency=3)]


class Transcript(TypedDict):
    messages: Annotated[list, TranscriptChannel]


@shape
def delta_channel(world):
    model = world.model()
    builder = StateGraph(Deltas)
    for name in "abc":
        builder.add_node(name, lambda state: {"log": [model.invoke(str(state["log"])).text]})
    builder.add_edge(START, "a").add_edge(START, "b").add_edge(["a", "b"], "c")
    return builder.compile(world.saver), {"log": ["one"]}, {"log": ["two"]}


@shape
def transcript_channel(world):
    return tool_loop(world, world.model(FARE), [world.tool()], state=Transcript), HELLO, HELLO


@shape
def images_and_other_blocks(world):
    image = {"type": "image", "base64": base64.b64encode(os.urandom(3000)).decode(), "mime_type": "image/png"}

    @tool
    def photograph() -> list:
        """Take a picture."""
        return [{"type": "text", "text": world.touch("photograph")}, image]

    def script(request):
        if not request.results:
            return call("photograph")
        return AIMessage([{"type": "reasoning", "reasoning": tag()}, {"type": "text", "text": tag()}, image])

    linked = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image['base64']}"}}
    question = HumanMessage([{"type": "text", "text": "What is this? \0 \N{SNOWMAN}"}, image, linked])
    return world.agent(world.model(script=script), [photograph]), {"messages": [question]}, HELLO


class Form(BaseModel):
    fare: Fare | None = None
    notes: list[str] = []


@shape
def pydantic_state(world):
    model = world.model()

    def quote(state):
        return {"fare": Fare(city="Oslo", price=model.invoke("quote").text)}

    def note(state):
        return Form(fare=state.fare, notes=[model.invoke(state.fare.price).text])

    return world.chain(quote, note, state=Form), Form(notes=["start"])


@shape
def edits_in_place(world):
    model = world.model()

    class State(MessagesState):
        profile: dict

    def scribble(state):
        state["messages"][0].content += "!"
        state["profile"]["visits"] += 1
        return {"messages": [model.invoke([*state["messages"], str(state["profile"])])]}

    nodes = [(name, scribble) for name in ("one", "two", "three")]
    return world.chain(*nodes, state=State), lambda _: {"messages": "hi", "profile": {"visits": 0}}, HELLO


@shape
def effects(world):
    @effect
    def charge(amount, *, currency="EUR"):
        return {"receipt": world.touch("charge"), "fare": Fare(city=currency, price=str(amount))}

    @effect
    def declined():
        raise PermissionError(world.touch("declined"))

    def pay(state):
        try:
            declined()
        except PermissionError as error:
            return {"log": [str(error), charge(5)["fare"].price, charge(5), charge(6, currency="NOK")]}

    return world.chain(pay), {"log": []}


@shape
def ended_by_a_node_error(world):
    model = world.model()

    def crash(state):
        raise ValueError(model.invoke("why").text)

    graph = world.chain(("ask", lambda state: {"log": [model.invoke("a").text]}), crash)
    return graph, Turn({"log": []}, raises=ValueError)


@shape
def ended_by_a_tool_error(world):
    @tool
    def get_fare(city: str) -> str:
        """Raises."""
        raise OSError(2, world.touch("get_fare"))

    return world.agent(world.model(FARE), [get_fare]), Turn(HELLO, raises=OSError)


@shape
def ended_by_the_recursion_limit(world):
    graph = tool_loop(world, world.model(script=lambda request: call("get_fare", city="Oslo")), [world.tool()])
    return graph.with_config(recursion_limit=4), Turn(HELLO, raises=RecursionError)


@shape
def ended_by_conflicting_writes(world):
    model, builder = world.model(), StateGraph(Log)
    for name in "ab":
        builder.add_node(name, lambda state: {"topic": model.invoke("q").text}).add_edge(START, name)
    return builder.compile(world.saver), Turn({"log": ["start"]}, raises=InvalidUpdateError)


@shape
def ended_by_a_router_error(world):
    model = world.model()
    builder = StateGraph(Log).add_node("ask", lambda state: {"topic": model.invoke("q").text}).add_edge(START, "ask")
    builder.add_conditional_edges("ask", lambda state: state["topic"], {"done": END})
    return builder.compile(world.saver), Turn({"log": []}, raises=KeyError)


@shape
def failed_and_then_continued(world):
    steady, model = world.model(), _failing_first(world)
    graph = world.chain(
        ("one", lambda state: {"log": [steady.invoke("a").text]}),
        ("two", lambda state: {"log": [steady.invoke("b").text, model.invoke("c").text]}),
    )
    return graph, Turn({"log": []}, raises=TimeoutError), None, {"log": ["next"]}


@shape
def calls_with_callbacks_of_their_own(world):
    model, fare = world.model(), world.tool()
    counted = {"callbacks": [UsageMetadataCallbackHandler()]}

    def ask(state):
        quiet = (model | StrOutputParser()).invoke("quiet", {"callbacks": []})
        return {"log": [model.with_config(counted).invoke("q").text, quiet, fare.invoke("Oslo", counted)]}

    return world.chain(ask), {"log": []}


@shape
def model_that_wraps_another(world):
    inner = world.model()
    outer = ScriptedModel(lambda request: inner.invoke(request.messages).text, model="router")
    return world.agent(outer, []), HELLO


@shape
def model_events_read_in_a_node(world):
    model = world.model(script=lambda request: f"{tag()} {tag()}")
    return world.chain(("ask", lambda s: {"log": ["".join(model.stream_events("q", version="v3").text)]})), {"log": []}


@shape
def tuples_in_inputs_and_results(world):
    model = world.model()

    @effect
    def query():
        return [(1, world.touch("query")), (2, {"pair": (3, 4)})]

    def ask(state):
        return {"messages": ("assistant", model.invoke([*state["messages"], str(query())]).text)}

    return world.chain(ask, state=MessagesState), {"messages": ("user", "hi")}, {"messages": ("user", "hi")}


@shape
def retriever_as_a_tool(world):
    search = create_retriever_tool(world.retriever(), "search", "Find it.", response_format="content_and_artifact")
    return world.agent(world.model(call("search", query="fares")), [search]), HELLO


@shape
def semantic_search_in_the_store(world):
    def embed(texts):
        world.touch("retriever")
        return [[random.random(), 1.0] for _ in texts]

    def recall(state, *, store):
        store.put(("notes",), str(len(state["log"])), {"text": "aisle"})
        return {"log": [[(item.key, item.score) for item in store.search(("notes",), query="seat")]]}

    return world.chain(recall, store=InMemoryStore(index={"embed": embed, "dims": 2})), {"log": []}, {"log": []}


@shape
def sub_agent_with_a_thread_of_its_own(world):
    inner = create_agent(world.model(FARE), [world.tool()], checkpointer=world.saver)

    def consult(state):
        answer = inner.invoke(HELLO, {"configurable": {"thread_id": "specialist"}})
        return {"log": [[message.text for message in answer["messages"]]]}

    return world.chain(consult), {"log": []}, {"log": []}


@shape
def parallel_interrupts_in_a_sub_agent(world):
    @tool
    def refund(amount: int) -> str:
        """Refund, once a person agrees."""
        return world.touch(f"refund {interrupt({'refund': amount})}")

    inner = create_agent(world.model([call("refund", amount=5), call("refund", amount=6)]), [refund])
    graph = world.agent(world.model(call("delegate", question="refund")), [delegating(world, inner)])
    return graph, HELLO, lambda state: Command(resume={each.id: str(each.value) for each in state.interrupts})


@shape
def interrupts_in_a_subgraph(world):
    model = world.model()

    def ask(state):
        return {"log": [model.invoke(str(state["log"])).text]}

    inner = chain(ask, ("approve", lambda state: {"log": [interrupt("ok?")]}), ("more", ask), interrupt_before=["more"])
    return world.chain(("inner", inner), ask), {"log": []}, Command(resume="yes"), None


@shape
def approval_after_a_subgraph(world):
    model = world.model()
    subgraph = chain(("draft", lambda state: {"log": [model.invoke("draft").text]}))
    graph = world.chain(("approve", lambda state: {"log": [subgraph.invoke({})["log"], interrupt("Send it?")]}))
    return graph, {"log": []}, Command(resume="yes")


@shape
def equal_questions_answered_one_at_a_time(world):
    fare = world.tool()
    subgraph = chain(("ask", lambda state: {"log": [f"{interrupt('Go on?')} {fare.invoke(state['topic'])}"]}))
    builder = StateGraph(Log).add_node("city", lambda sent: {"log": subgraph.invoke(sent)["log"]})
    builder.add_conditional_edges(START, lambda _: [Send("city", {"topic": city}) for city in ("Oslo", "Rome")])

    def answer(position):
        return lambda state: Command(resume={state.tasks[position].interrupts[0].id: f"yes {position}"})

    return builder.compile(world.saver), {"log": []}, answer(1), answer(0)


@shape
def task_that_starts_after_its_step_has_ended(world):
    fare = world.tool()

    @task
    def notify(city):
        time.sleep(0.03)
        return fare.invoke(city)

    @entrypoint(checkpointer=world.saver)
    def plan(city):
        notify(city)
        notify("Rome")
        return city

    # With one worker, the second task waits for the first.
    return plan.with_config(max_concurrency=1), "Oslo"


@shape
def time_travel(world):
    model = world.model()
    graph = world.chain(*[(name, lambda state: {"log": [model.invoke(str(state["log"])).text]}) for name in "abc"])

    def rewind(state):
        # With `durability="exit"` there is only the last checkpoint to go back to.
        before_b = next((past for past in graph.get_state_history(thread) if past.next == ("b",)), state)
        turn.configurable["checkpoint_id"] = before_b.config["configurable"]["checkpoint_id"]

    thread, turn = {"configurable": {"thread_id": "t"}}, Turn(rewind)
    return graph, {"log": []}, turn, {"log": ["next"]}


@shape
def one_of_two_parallel_nodes_fails(world):
    model, failing, done = world.model(), _failing_first(world), threading.Event()

    def steady(state):
        answer = model.invoke("a").text
        done.set()
        return {"log": [answer]}

    def shaky(state):
        done.wait(60)
        time.sleep(0.1)
        return {"log": [failing.invoke("b").text]}

    builder = StateGraph(Log).add_node(steady).add_node(shaky).add_edge(START, "steady").add_edge(START, "shaky")
    return builder.compile(world.saver), Turn({"log": []}, raises=TimeoutError), None


@shape
def messages_in_a_field_of_another_name(world):
    class State(TypedDict):
        history: Annotated[list, add_messages]

    model = world.model()
    graph = world.chain(("chat", lambda state: {"history": [("ai", model.invoke(state["history"]).text)]}), state=State)
    return graph, {"history": [("user", "hi")]}, {"history": "again"}


@shape
def state_that_is_one_list(world):
    model = world.model()
    graph = world.chain(("chat", lambda messages: model.invoke(messages)), state=Annotated[list, add_messages])
    return graph, [("user", "hi")], ("user", "again")


@shape
def tools_of_every_class(world):
    class Quote(BaseTool):
        name: str = "quote"
        description: str = "A subclass."

        def _run(self, city: str, run_manager=None):
            return {"fare": Fare(city=city, price=world.touch("quote"))}

    schema = {"type": "object", "properties": {"city": {"type": "string"}}}
    tools = [
        Quote(),
        Tool("bare", lambda text: world.touch("bare"), "Takes one string."),
        StructuredTool(name="json", description="JSON.", args_schema=schema, func=lambda **args: world.touch("json")),
    ]
    plan = [call("quote", city="Oslo"), call("bare", __arg1="Oslo"), call("json", city="Oslo")]
    return world.agent(world.model(plan), tools), HELLO


@shape
def message_with_a_random_id_that_a_later_turn_removes(world):
    model = world.model()

    def chat(state):
        return {"messages": [AIMessage(model.invoke(state["messages"]).text, id=str(uuid.uuid4()))]}

    def take_back(state):
        return {"messages": [RemoveMessage(id=state.values["messages"][1].id), ("user", "again")]}

    return world.chain(chat, state=MessagesState), HELLO, take_back


def outline(run):
    """How far a step got before it was cut off is chance, and so is whether it started."""
    ended = [step for step in run.steps if step.status != "stopped"]
    return [("/".join(step.path), step.status, step.action_hash, step.output_hash) for step in ended]


def assert_reproduces(replay, run):
    assert (replay.status, replay.error) == (run.status, run.error)
    assert canonical(replay.values) == canonical(run.values)
    assert outline(replay) == outline(run)
    assert replay.root_hash == run.root_hash
    assert replay.thread_id != run.thread_id
    assert replay.trust.faithful, replay.trust
    assert replay.cost.model_calls == 0
