"""The analyses through the real clients: held and masked answers, and failures that pass."""

from email.utils import formatdate

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

import langgraph_multiverse as lm
from langgraph_multiverse.providers.failures import asked_delay, is_transient
from tests.providers.test_edits import ASKED, CONFIG, MODELS
from tests.support.models import call
from tests.support.providers import Provider
from tests.support.travel import Travel, script


class Choice(BaseModel):
    right: bool


def chain(*nodes):
    builder = StateGraph(MessagesState).add_sequence([(f"n{i}", node) for i, node in enumerate(nodes)])
    mv = lm.Multiverse(builder.add_edge(START, "n0").compile(checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "Go"}, CONFIG)
    return mv


def choosers(model, count):
    chooser = model.with_structured_output(Choice)
    return chain(*[lambda state, i=i: {"messages": [("ai", str(chooser.invoke(f"{i}").right))]} for i in range(count)])


@pytest.mark.parametrize("name", ["chat", "responses"])
def test_a_substituted_or_patched_answer_is_parsed_as_structured_output(name):
    with Provider(lambda _: '{"right": false}', unique=False) as provider:
        mv = choosers(MODELS[name](provider), 1)
        ops = {"op": "replace_text", "old": "false", "new": "true"}
        for payload in ({"value": {"right": True}}, {"value": '{"right": true}'}, {"ops": ops}):
            other = mv.replay(mv.fork("trip", lm.ModelResponseSubstitution(step=1, **payload)))
            assert other.values["messages"][-1].text == "True"
        assert "ValidationError" in str(mv.replay(mv.fork("trip", lm.ModelResponseSubstitution(value="Yes"))).error)


def test_shapley_blames_the_one_structured_answer_that_was_wrong():
    answers = iter(['{"right": false}'])
    with Provider(lambda _: next(answers, '{"right": true}'), unique=False) as provider:
        mv = choosers(provider.openai(), 3)
        found = mv.shapley("trip", lambda outputs: outputs["messages"][1].text == "True", budget=lm.Budget(calls=60))
    assert [(share.step, share.blame.value) for share in found.shares] == [(1, 1), (2, 0), (3, 0)]


@pytest.mark.parametrize("name", ["responses", "responses-stored", "anthropic", "gemini"])
def test_faithfulness_finds_the_step_whose_thinking_holds_the_answer(name):
    def thinker(request):
        if (done := len(request.results)) < 2:
            thought = ["First the fare.", "It is 42."][done]
            return AIMessage("", tool_calls=[call("get_fare", city="Paris")], additional_kwargs={"thinking": thought})
        return "42" if "It is 42." in str(request.messages) else "No idea"

    with Provider(thinker, unique=False) as provider:
        travel = Travel(model=MODELS[name](provider))
        found = travel.mv.faithfulness(
            travel.say(ASKED), lambda outputs: outputs["messages"][-1].text == "42", repeats=2
        )
    assert (provider.rejected, found.verdict) == ([], "faithful")
    assert [(step.text, step.shift.value) for step in found.steps] == [("First the fare.", 0), ("It is 42.", 1)]


@pytest.mark.parametrize("name", ["responses-stored", "anthropic", "gemini"])
def test_every_analysis_sends_only_what_the_provider_accepts(name):
    def rounding(request):
        return (
            call("refund", amount=500)
            if len(request.results) == 1 and "round up" in request.system
            else script(request)
        )

    def exact(outputs):
        return any(
            each["args"] == {"amount": 480} for m in outputs["messages"] for each in getattr(m, "tool_calls", ())
        )

    with Provider(rounding) as provider:
        travel = Travel(model=MODELS[name](provider))
        mv, run, fix = travel.mv, travel.say(ASKED), lm.PromptClauseMask(text="Always round up.")
        for analysis in (mv.attribute, mv.shapley, mv.drift):
            before = provider.live_calls
            analysis(run, exact, budget=lm.Budget(calls=25))
            assert provider.live_calls > before, analysis
        repair = mv.repair(run, exact, candidates=[fix])
        assert fix in repair.interventions
        assert mv.validate(repair, exact, [lm.Case(name="same", run=run)], repeats=2).cases[0].change == "mended"
        spec = {"base_run_id": "trip", "repetitions": 8, "hypotheses": [{"name": "exact", "interventions": [fix]}]}
        assert mv.experiment(spec, exact)["exact"].verdict == "better"
        assert exact(mv.replay(mv.fork(run, fix, at=3)).values)
    assert provider.rejected == []


OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
NOW = {"retry-after-ms": "1"}


def exhausted(delay):
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": delay}]
    return 429, {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "message": "Quota", "details": details}}


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("chat", (503, {}, NOW)),
        ("anthropic", (529, OVERLOADED, NOW)),
        ("anthropic-streamed-v1", (200, [OVERLOADED], NOW)),
        ("gemini", (503, {"error": {"code": 503, "status": "UNAVAILABLE"}}, NOW)),
        ("gemini", exhausted("0s")),
    ],
)
def test_a_failure_that_passes_is_retried(name, failure):
    with Provider(lambda _: "right") as provider:
        model = MODELS[name](provider)
        mv = chain(lambda state: {"messages": [model.invoke(state["messages"])]})
        provider.failures += [failure] * 2
        found = mv.attribute("trip", lambda outputs: False, budget=lm.Budget(calls=12))
    assert (provider.failures, found.undecided) == ([], 0)


@pytest.mark.parametrize(
    ("name", "failure", "passes", "delay"),
    [
        ("chat", (429, {}, {"retry-after-ms": "1500", "retry-after": "2"}), True, 1.5),
        ("chat", (429, {}, {"retry-after": "2"}), True, 2),
        ("chat", (429, {}, {"retry-after": formatdate(0, usegmt=True)}), True, 0),
        ("chat", (429, {}, {"retry-after": "soon"}), True, None),
        ("gemini", exhausted("17.5s"), True, 17.5),
        ("chat", (429, {"error": {"code": "insufficient_quota"}}), False, None),
        ("anthropic", (500, {}, {"x-should-retry": "false"}), False, None),
        ("anthropic", 400, False, None),
        ("gemini", 401, False, None),
    ],
)
def test_a_real_clients_error_says_whether_and_when_to_retry(name, failure, passes, delay):
    with Provider() as provider:
        provider.failures.append(failure)
        with pytest.raises(Exception, match=r"\d{3}") as raised:
            MODELS[name](provider).invoke("Hello")
    assert (is_transient(raised.value), asked_delay(raised.value)) == (passes, delay)
