"""A refund agent in two builds, `create_agent` and hand-written, that notes what its model and tools received."""

from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy
from tests.support.models import ScriptedModel, call

PROMPT = "You handle refunds. Always round up. Be brief."


def script(request):
    asked = next((m.text for m in reversed(request.messages) if m.type == "human"), "")
    if not request.results and "get_fare" in request.tool_names and "fare" not in request.last.text:
        return AIMessage("Looking up the fare.", tool_calls=[call("get_fare", city=asked.split()[-1])])
    if len(request.results) == 1 and request.last.status != "error":
        return call("refund", amount=int("".join(filter(str.isdigit, request.last.text)) or 0))
    return f"Done: {request.last.text}"


class Travel:
    def __init__(self, build="agent", *, blocks=False, is_async=False, model=None, location=":memory:"):
        self.is_async = is_async
        self.content = (lambda text: [{"type": "text", "text": text}]) if blocks else str
        self.model = model or ScriptedModel(script)
        self.ran = []

        @tool
        def get_fare(city: str):
            """Look up the fare to a city."""
            self.ran.append(("get_fare", city))
            return self.content(f"{len(city) * 96} USD")

        @tool
        def refund(amount: int):
            """Pay money back."""
            self.ran.append(("refund", amount))
            return self.content(f"refunded {amount}")

        self.tools = [get_fare, refund]
        self.saver = MultiverseSaver(location)
        self.graph = self._agent() if build == "agent" else self._hand_written()
        self.stubbed = []
        stubs = {"get_fare": self._stub("get_fare", "100 USD"), "refund": self._stub("refund", "refunded")}
        self.mv = Multiverse(self.graph, policy=ReplayPolicy(stubs=stubs, max_steps=30))

    def _stub(self, name, result):
        return lambda **args: self.stubbed.append((name, *args.values())) or result

    def _agent(self):
        prompt = SystemMessage(self.content(PROMPT))
        return create_agent(self.model, self.tools, system_prompt=prompt, checkpointer=self.saver)

    def _hand_written(self):
        bound, by_name = self.model.bind_tools(self.tools), {each.name: each for each in self.tools}

        def model(state):
            return {"messages": [bound.invoke([SystemMessage(self.content(PROMPT)), *state["messages"]])]}

        def tools(state):
            return {"messages": [by_name[each["name"]].invoke(each) for each in state["messages"][-1].tool_calls]}

        builder = StateGraph(MessagesState).add_node(model).add_node(tools)
        builder.add_edge(START, "model").add_edge("tools", "model")
        builder.add_conditional_edges("model", lambda state: "tools" if state["messages"][-1].tool_calls else "__end__")
        return builder.compile(checkpointer=self.saver)

    def say(self, text, thread_id="trip"):
        self.mv.graph.invoke(
            {"messages": [HumanMessage(self.content(text))]}, {"configurable": {"thread_id": thread_id}}
        )
        return self.mv.run(thread_id)

    async def branch(self, run, *interventions, **options):
        """Fork and replay, and check that the base run and the world were left alone."""
        before, ran = self.mv.run(run.thread_id), list(self.ran)
        self.model.requests.clear()
        branch = self.mv.fork(run, *interventions, **options)
        other = await self.mv.areplay(branch) if self.is_async else self.mv.replay(branch)
        after = self.mv.run(run.thread_id)
        assert (after, after.values, self.ran) == (before, before.values, ran)
        assert self.mv.run(other.thread_id).root_hash == other.root_hash
        return other
