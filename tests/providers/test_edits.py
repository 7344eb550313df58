"""Every kind of edit, through the real clients, against servers that keep their providers' rules."""

import json
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_multiverse.adapters.middleware import FixMiddleware

import langgraph_multiverse as lm
from tests.support.providers import Provider
from tests.support.travel import PROMPT, Travel, script

RESPONSES = {"use_responses_api": True, "reasoning": {"effort": "low", "summary": "auto"}}
THINKING = {"thinking": {"type": "adaptive"}}
MODELS = {
    "chat": Provider.openai,
    "responses": partial(Provider.openai, **RESPONSES),
    "responses-streamed": partial(Provider.openai, **RESPONSES, streaming=True),
    "responses-v1": partial(Provider.openai, **RESPONSES, output_version="v1"),
    "responses-v0": partial(Provider.openai, **RESPONSES, output_version="v0"),
    "responses-stored": partial(Provider.openai, **RESPONSES, use_previous_response_id=True),
    "anthropic": partial(Provider.anthropic, **THINKING),
    "anthropic-streamed-v1": partial(Provider.anthropic, **THINKING, streaming=True, output_version="v1"),
    "gemini": partial(Provider.gemini, include_thoughts=True),
}
ASKED = "Refund my trip to Paris"
MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
CONFIG = {"configurable": {"thread_id": "trip"}}


def calls(request):
    return [each["args"] for message in request.messages for each in getattr(message, "tool_calls", ())]


def thoughts(request):
    return ["thinking" in message.additional_kwargs for message in request.messages if message.type == "ai"]


# Steps 1, 3 and 5 ask the model. Each edit comes with what the provider must then be shown.
EDITS = [
    (lm.ContextMask(role="user"), lambda seen: ASKED not in seen.text),
    (lm.ContextMask(role="user", step=5), lambda seen: ASKED not in seen.text),
    (lm.ContextMask(tool="get_fare", step=5), lambda seen: {"city": "Paris"} not in calls(seen)),
    (lm.MessagePatch(role="user", value="Refund my trip to Oslo"), lambda seen: "Paris" not in seen.text),
    (lm.MessagePatch(role="user", value=""), lambda seen: ASKED not in seen.text),
    (lm.MessagePatch(text="Looking up", value="One moment."), lambda seen: "One moment." in seen.text),
    (lm.MessagePatch(text="Looking up", merge={"tool_calls": []}), None),
    (lm.PromptPatch(step=5, value="Be exact."), lambda seen: seen.system == "Be exact."),
    (lm.PromptPatch(step=3, value="Be exact."), lambda seen: seen.system == "Be exact."),
    (lm.PromptClauseMask(step=5, text="Be brief."), lambda seen: "brief" not in seen.system),
    (lm.StatePatch(step=5, pointer="/messages/0/content", value="Hello"), lambda seen: ASKED not in seen.text),
    (
        lm.StatePatch(step=5, pointer="/messages/1/tool_calls/0/args/city", value="Oslo"),
        lambda seen: calls(seen)[:1] == [{"city": "Oslo"}],
    ),
    (lm.StateMask(step=5, pointer="/messages/1"), lambda seen: "Looking up" not in seen.text),
    (lm.InputPatch(turn=0, value={"messages": "To Oslo"}), lambda seen: calls(seen)[:1] == [{"city": "Oslo"}]),
    (lm.ToolArgsPatch(tool="get_fare", merge={"city": "Oslo"}), lambda seen: calls(seen)[:1] == [{"city": "Oslo"}]),
    (lm.ToolMask(tool="get_fare", step=5), lambda seen: seen.tool_names == ["refund"]),
    (lm.ToolSchemaPatch(tool="refund", step=5, value="Pays."), lambda seen: "Pays." in str(seen.tools)),
    (lm.ToolResultSubstitution(tool="get_fare", value="7 USD"), lambda seen: calls(seen)[1:] == [{"amount": 7}]),
    (lm.ModelConfigPatch(step=5, merge={"top_p": 0.25}), lambda seen: "0.25" in str(seen.params)),
    (
        lm.ModelResponseSubstitution(step=3, value={"tool_calls": [{"name": "refund", "args": {"amount": 1}}]}),
        lambda seen: calls(seen)[1:] == [{"amount": 1}],
    ),
    (
        lm.ModelResponseSubstitution(step=1, ops={"op": "replace_text", "old": "Looking up", "new": "Seeking"}),
        lambda seen: "Seeking" in seen.text,
    ),
    (lm.PolicyOverride(step=5, merge={"models": "resample"}), lambda seen: len(calls(seen)) == 2),
    (lm.LatencyOrErrorInjection(tool="refund", value={"delay": 0}), None),
]


@pytest.fixture
def provider():
    def watching(request):
        server.seen.append(request)
        return script(request) if request.last.type != "system" and request.last.text else "Nothing to do."

    with Provider(watching, unique=False) as server:
        server.seen = []
        yield server


@pytest.mark.parametrize("name", MODELS)
def test_a_provider_accepts_every_edit_and_is_shown_it(provider, name):
    travel = Travel(model=MODELS[name](provider))
    run = travel.say(ASKED)
    assert travel.mv.replay(run).trust.faithful
    for edit, is_shown in EDITS:
        provider.seen.clear()
        other = travel.mv.replay(travel.mv.fork(run, edit))
        assert (provider.rejected, other.error, other.trust.fired) == ([], None, (0,)), edit
        assert is_shown is None or any(map(is_shown, provider.seen)), edit


@pytest.mark.parametrize("name", ["responses", "anthropic", "anthropic-streamed-v1", "gemini"])
def test_thinking_that_is_still_good_is_sent_back(provider, name):
    travel = Travel(model=MODELS[name](provider))
    run = travel.say(ASKED)
    for edit in (lm.ToolResultSubstitution(tool="get_fare", value="7 USD"), lm.PromptPatch(value="Be exact.")):
        travel.mv.replay(travel.mv.fork(run, edit))
        assert thoughts(provider.seen[-1]) == [True, True], edit


def test_only_the_thinking_from_before_an_edit_is_left_out_in_branches_of_branches_and_later_turns(provider):
    travel = Travel(model=MODELS["anthropic"](provider))
    branch = travel.mv.replay(travel.mv.fork(travel.say(ASKED), lm.PromptPatch(value="Be exact."), at=3))
    assert thoughts(provider.seen[-1]) == [False, True]
    travel.mv.replay(travel.mv.fork(branch, lm.ToolResultSubstitution(tool="refund", value="no")))
    assert (provider.seen[-1].last.text, thoughts(provider.seen[-1])) == ("no", [False, True])
    travel.say("Thanks for the fare", branch.thread_id)
    assert (provider.rejected, thoughts(provider.seen[-1])) == ([], [False, True, True])


def test_a_new_prompt_in_the_code_does_not_send_old_thinking(provider):
    travel = Travel(model=MODELS["anthropic"](provider))
    run = travel.say(ASKED)
    today = lm.Multiverse(create_agent(travel.model, travel.tools, system_prompt="New.", checkpointer=travel.saver))
    assert today.replay(today.fork(run, at=5)).error is None
    assert (provider.seen[-1].system, thoughts(provider.seen[-1])) == ("New.", [False, False])


def test_an_edit_of_the_thinking_alone_is_shown_as_text(provider):
    travel = Travel(model=MODELS["anthropic"](provider))
    edit = lm.ModelResponseSubstitution(step=1, ops={"op": "replace_text", "old": "think", "new": "guess"})
    travel.mv.replay(travel.mv.fork(travel.say(ASKED), edit))
    assert "Let me guess." in provider.seen[-1].text


def test_an_unchanged_conversation_still_goes_on_from_its_stored_response(provider):
    travel = Travel(model=MODELS["responses-stored"](provider))
    travel.mv.replay(travel.mv.fork(travel.say(ASKED), lm.ToolResultSubstitution(tool="get_fare", value="7 USD")))
    assert [len(body["input"]) for body in provider.requests[3:]] == [1, 1]


def test_a_node_that_names_an_edited_answer_as_the_previous_response_is_refused(provider):
    model = MODELS["responses"](provider)

    def first(state):
        return {"messages": [model.invoke(state["messages"])]}

    def second(state):
        return {"messages": [model.invoke("Go on", previous_response_id=state["messages"][-1].response_metadata["id"])]}

    builder = StateGraph(MessagesState).add_sequence([first, second]).add_edge(START, "first")
    mv = lm.Multiverse(builder.compile(checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "Hello"}, CONFIG)
    with pytest.raises(lm.BlockedCallError, match="would never see the edit"):
        mv.replay(mv.fork("trip", lm.MessagePatch(node="first", role="assistant", value="Other")))


@pytest.mark.parametrize("name", ["responses", "anthropic", "gemini"])
@pytest.mark.parametrize("other", ["chat", "responses", "anthropic", "gemini"])
def test_any_provider_takes_over_from_another_in_mid_run(provider, name, other):
    travel = Travel(model=MODELS[name](provider))
    swap = lm.ModelConfigPatch(value=MODELS[other](provider, model="gemini-3-other"))
    branch = travel.mv.replay(travel.mv.fork(travel.say(ASKED), swap, at=3))
    assert (provider.rejected, branch.values["messages"][-1].text) == ([], "Done: refunded 480")
    assert "thinking" not in json.dumps(provider.requests[-1].get("messages")) or other == "anthropic"


def bound_to(model, tools, prompt=PROMPT):
    def ask(state):
        return {"messages": [model.bind_tools(tools).invoke([SystemMessage(prompt), *state["messages"]])]}

    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask")
    mv = lm.Multiverse(graph.compile(checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke(
        {"messages": [HumanMessage("A fare?"), HumanMessage([{"type": "text", "text": "The fare!", **MARK}])]}, CONFIG
    )
    return mv


@pytest.mark.parametrize(
    ("name", "options", "built_in", "called"),
    [
        ("gemini", {}, {"google_search": {}}, "google_search"),
        ("responses", {}, {"type": "web_search"}, "web_search"),
        ("anthropic", {}, {"type": "web_search_20250305", "name": "web_search"}, "web_search"),
        (
            "anthropic",
            {"mcp_servers": [{"type": "url", "url": "http://127.0.0.1/mcp", "name": "shop"}]},
            {"type": "mcp_toolset", "mcp_server_name": "shop"},
            "mcp_toolset",
        ),
    ],
)
def test_tools_are_edited_beside_a_providers_own(provider, name, options, built_in, called):
    mv = bound_to(MODELS[name](provider, **options), [*Travel().tools, built_in])

    def sent(edit):
        assert mv.replay(mv.fork("trip", edit), policy=lm.ReplayPolicy(live_tools="shop")).error is None
        return provider.requests[-1]["tools"]

    own = next(
        tool for tool in provider.requests[0]["tools"] if "get_fare" not in str(tool) and "refund" not in str(tool)
    )
    assert own in sent(lm.ToolMask(tool="refund")) and provider.seen[-1].tool_names == ["get_fare"]
    assert own in sent(lm.ToolSchemaPatch(value="Any.")) and str(provider.seen[-1].tools).count("Any.") == 2
    assert own not in sent(lm.ToolMask(tool=called))
    assert own not in sent(lm.ModelConfigPatch(value=provider.gemini() if name == "responses" else provider.openai()))
    with pytest.raises(lm.InterventionError, match="the provider's own tool"):
        mv.fork("trip", lm.ToolSchemaPatch(tool=called, value="Any."))


def test_one_of_geminis_function_declarations_is_masked(provider):
    from google.genai.types import FunctionDeclaration, Tool

    group = Tool(function_declarations=[FunctionDeclaration(name=name, description=name) for name in ("a", "b")])
    mv = bound_to(provider.gemini(), [group])
    mv.replay(mv.fork("trip", lm.ToolMask(tool="a")))
    assert provider.seen[-1].tool_names == ["b"]


@pytest.mark.parametrize(
    "edit",
    [
        lm.PromptPatch(value="Be exact."),
        lm.PromptPatch(ops={"op": "replace_text", "old": "h", "new": "H"}),
        lm.PromptClauseMask(text="Be short."),
        lm.MessagePatch(text="The fare!", value="No fare."),
        lm.ContextMask(text="The fare!"),
        lm.ToolMask(tool="refund"),
        lm.ToolSchemaPatch(tool="refund", value={"description": "Pays."}),
    ],
    ids=str,
)
def test_cache_marks_outlast_an_edit(provider, edit):
    get_fare, refund = Travel().tools
    prompt = [{"type": "text", "text": "You handle refunds."}, {"type": "text", "text": "Be short.", **MARK}]
    mv = bound_to(provider.anthropic(), [get_fare, refund.model_copy(update={"extras": MARK})], prompt)
    mv.replay(mv.fork("trip", edit))
    before, after = provider.requests
    assert before != after
    for part in (after["system"], after["tools"], after["messages"][-1]["content"]):
        assert [block.get("cache_control") for block in part] == [*[None] * (len(part) - 1), MARK["cache_control"]]


@pytest.mark.parametrize("name", ["anthropic", "responses-stored"])
def test_a_shipped_fix_reaches_a_thread_that_began_before_it(provider, name, tmp_path):
    travel = Travel(model=MODELS[name](provider))
    travel.say(ASKED)
    (tmp_path / "fix.yaml").write_text(lm.FixFile(interventions=[lm.PromptPatch(value="Be exact.")]).to_yaml())
    fixed = [FixMiddleware(tmp_path / "fix.yaml")]
    agent = create_agent(travel.model, travel.tools, system_prompt=PROMPT, middleware=fixed, checkpointer=travel.saver)
    last = agent.invoke({"messages": "And to Oslo"}, CONFIG)["messages"][-1]
    assert isinstance(last, AIMessage) and provider.seen[-1].system == "Be exact."
    assert thoughts(provider.seen[-1])[-2:] == [True, True]
