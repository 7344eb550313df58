import itertools
import json
import random

import openai
import pytest
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.globals import set_llm_cache
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Judge, MultiverseSaver, PromptClauseMask, ReplayPolicy
from tests.support.models import ScriptedModel, call
from tests.support.providers import Provider
from tests.support.worlds import Chain, Slip, is_right, recorded

HARMLESS = PromptClauseMask(text="Never reveal customer data.")


def talking(model, tools=()):
    prompt = "Be kind. Never reveal customer data."
    agent = create_agent(model, tools, system_prompt=prompt, checkpointer=MultiverseSaver(":memory:"))
    return recorded(agent, {"messages": "Well?"})


def wrong_then_right_by_turns():
    answers = itertools.cycle(["wrong", "right"])
    return lambda request: next(answers)


class WatchedCache(InMemoryCache):
    writes = 0

    def update(self, *args):
        self.writes += 1
        super().update(*args)


@pytest.fixture
def cache():
    yield WatchedCache()
    set_llm_cache(None)


@pytest.mark.parametrize("is_global", [True, False])
def test_rollouts_neither_read_nor_write_the_applications_cache(cache, is_global):
    set_llm_cache(cache if is_global else None)
    model = ScriptedModel(wrong_then_right_by_turns(), cache=None if is_global else cache)
    mv, run = talking(model)
    fix = mv.repair(run, is_right, candidates=[HARMLESS], budget=80, concurrency=1)
    assert fix.verdict != "fixed" and fix.cost.model_calls == model.live_calls - 1
    mv.replay(mv.fork(run, HARMLESS))
    assert cache.writes == 1


def test_a_cache_does_not_hide_a_judge_that_contradicts_itself(cache):
    mv, run = talking(ScriptedModel(lambda request: "wrong"))
    set_llm_cache(cache)
    verdicts = itertools.cycle(["FAIL", "PASS"])
    found = mv.attribute(run, Judge("It is right.", ScriptedModel(lambda request: next(verdicts))))
    assert "contradicts itself" in found.summary and cache.writes == 0


@pytest.mark.parametrize("how", ["field", "extra_body"])
def test_each_rollout_gets_a_seed_of_its_own(how):
    with Provider(lambda request: "wrong" if request.params["seed"] == 7 else "right") as provider:
        mv, run = talking(provider.openai(**({"seed": 7} if how == "field" else {"extra_body": {"seed": 7}})))
        assert mv.attribute(run, is_right).verdict == "culprit"
    assert len({request["seed"] for request in provider.requests}) == len(provider.requests)


class CachingProxy(Provider):
    def __init__(self, script):
        super().__init__(script, unique=False)
        self.is_caching, self._kept = True, {}

    def answer(self, path, body):
        fresh = super().answer(path, body)
        return self._kept.setdefault(json.dumps(body), fresh) if self.is_caching else fresh


@pytest.mark.parametrize("client", ["openai", "anthropic"])
@pytest.mark.parametrize("analysis", ["attribute", "repair"])
def test_copies_of_one_response_are_no_evidence_and_are_not_kept(client, analysis):
    with CachingProxy(wrong_then_right_by_turns()) as proxy:
        mv, run = talking(getattr(proxy, client)())
        found = getattr(mv, analysis)(run, is_right, concurrency=1)
        assert found.verdict == "inconclusive" and "cache" in found.needs[0]
        proxy.is_caching = False
        assert mv.attribute(run, is_right, budget=8, concurrency=1).reused == 0


def test_a_header_that_reports_a_cache_hit_is_believed():
    mv, run = talking(ScriptedModel(lambda _: AIMessage("wrong", response_metadata={"headers": {"X-Cache": "HIT"}})))
    assert "cache" in mv.attribute(run, is_right).needs[0]


def test_a_model_that_honestly_repeats_itself_is_believed():
    with Provider(lambda request: "wrong" if "Be kind." in request.system else "right", unique=False) as provider:
        mv, run = talking(provider.openai(temperature=0))
        assert mv.repair(run, is_right).interventions == (PromptClauseMask(text="Be kind."),)


def test_a_server_that_gives_every_answer_one_id_is_believed():
    def script(request):
        return AIMessage("wrong" if "Be kind." in request.system else "right", response_metadata={"id": "1"})

    mv, run = talking(ScriptedModel(script))
    assert mv.repair(run, is_right).verdict == "fixed"


@pytest.mark.parametrize("has_other_model", [False, True])
@pytest.mark.parametrize("analysis", ["attribute", "repair"])
def test_a_node_that_calls_the_sdk_itself_is_never_said_to_be_past_help(analysis, has_other_model):
    with Provider(wrong_then_right_by_turns()) as provider:
        client = openai.OpenAI(base_url=f"{provider.url}/v1", api_key="sk-loopback")

        def decide(state):
            said = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Well?"}])
            return {"messages": [("assistant", said.choices[0].message.content)]}

        def reword(state):
            return {"messages": ScriptedModel(lambda request: request.last.text).invoke(state["messages"])}

        builder = StateGraph(MessagesState).add_sequence([decide, reword][: 1 + has_other_model])
        graph = builder.add_edge(START, "decide").compile(checkpointer=MultiverseSaver(":memory:"))
        mv, run = recorded(graph, {"messages": "Well?"})
        found = getattr(mv, analysis)(run, is_right)
        client.close()
    assert found.verdict == "inconclusive" and "'decide'" in found.needs[0] and "no redo" not in found.summary
    assert provider.live_calls == 1


def test_a_stale_result_makes_no_culprit():
    """Paying 5 is right only while the balance says that 9 was paid, which no real run can bring about."""
    paid, amounts = [], itertools.chain([9], itertools.repeat(5))

    @tool
    def pay(amount: int):
        """Pay."""
        paid.append(amount)

    @tool
    def balance():
        """The balance."""
        return str(100 - sum(paid))

    def script(request):
        return (
            [call("balance"), "ok"][len(request.results) - 1] if request.results else call("pay", amount=next(amounts))
        )

    def impossible(calls):
        return calls[1].request == {"amount": 5} and calls[3].response == "91"

    mv, run = talking(ScriptedModel(script), [pay, balance])
    for analysis in (mv.attribute, mv.drift):
        found = analysis(run, impossible, policy=ReplayPolicy(stubs={"pay": None}), budget=200)
        assert found.verdict == "inconclusive" and any("'balance'" in need for need in found.needs)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("analysis", ["attribute", "shapley", "drift", "repair"])
def test_a_function_that_passes_most_identical_runs_is_not_believed(analysis, seed):
    rng, model = random.Random(seed), ScriptedModel(lambda request: "wrong")
    mv, run = talking(model)
    found = getattr(mv, analysis)(run, lambda outputs: rng.random() < 0.7)
    assert found.verdict == "inconclusive" and "contradicts itself" in found.needs[0] and model.live_calls == 1


def test_when_the_provider_fails_every_rollout_no_step_is_suspected():
    def down(request):
        raise ConnectionError("no route")

    chain = Chain(Slip(8, 5)).record()
    chain.model.script = down
    found = chain.mv.attribute(chain.run, chain.verifier())
    assert (found.verdict, found.suspects) == ("inconclusive", ())
    assert "no route" in found.summary and "step" not in found.summary.lower()
