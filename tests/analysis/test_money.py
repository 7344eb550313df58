"""Dollars: what calls cost, the limit on them, and what a preflight says before any is spent."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from langgraph_multiverse import Budget, Cost, Multiverse, MultiverseSaver, Run
from langgraph_multiverse.errors import UsageError
from tests.support.models import ScriptedModel
from tests.support.providers import Provider

# GPT-4o's list prices for a million tokens: $2.50 read, $1.25 read from the cache, $10 written.
CALL = (6_000 * 2.5 + 4_000 * 1.25 + 100 * 10) / 1e6


def billed(name="gpt-4o", provider="openai", scale=1, **details):
    counts = {"input_tokens": 10_000 * scale, "output_tokens": 100, "total_tokens": 10_000 * scale + 100}
    return AIMessage(
        "wrong",
        usage_metadata=counts | {"input_token_details": details or {"cache_read": 4_000}},
        response_metadata={"model_name": name, "model_provider": provider},
    )


def recorded(answer):
    model = ScriptedModel(lambda request: answer.model_copy())
    mv = Multiverse(create_agent(model, [], checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": ["Hello"]}, {"configurable": {"thread_id": "t"}})
    return mv, model


HYPOTHESIS = {
    "name": "bye",
    "interventions": [{"kind": "message_patch", "target": {"text": "Hello"}, "value": "Bye. " * 1_000}],
}


@pytest.fixture
def provider_with_cache():
    """A provider that takes a while to read a new prompt, and the list of the requests that came before it had."""
    read, cold, never_set = set(), [], threading.Event()

    def script(request):
        if request.text not in read:
            cold.append(request.text)
            never_set.wait(0.2)
            read.add(request.text)
        return "wrong"

    with Provider(script) as provider:
        yield provider, cold


def never(outputs):
    return False


def test_a_run_costs_its_tokens_at_the_list_price_and_its_replay_nothing():
    mv, _ = recorded(billed())
    run = mv.run("t")
    assert (run.cost.input_tokens, run.cost.cached_tokens, run.cost.output_tokens) == (10_000, 4_000, 100)
    assert run.cost.dollars == pytest.approx(CALL) and mv.replay(run).cost.dollars == 0
    assert Run.model_validate_json(run.model_dump_json()).cost == run.cost


def test_a_run_knows_its_cost_after_its_saver_is_closed():
    mv, _ = recorded(billed())
    run = mv.run("t")
    mv.saver.close()
    assert run.cost.dollars == pytest.approx(CALL)


def test_writing_to_anthropics_cache_is_priced_by_how_long_it_lasts():
    details = {"cache_creation": 0, "ephemeral_5m_input_tokens": 2_000, "ephemeral_1h_input_tokens": 3_000}
    mv, _ = recorded(billed("claude-sonnet-4-5", "anthropic", **details))
    assert mv.run("t").cost.dollars == pytest.approx((5_000 * 3 + 2_000 * 3.75 + 3_000 * 6 + 100 * 15) / 1e6)


@pytest.mark.parametrize("answer", [billed("our-own"), billed("mistral-large-latest", "ollama")])
def test_a_model_without_a_price_has_no_dollars_and_no_limit_on_them(answer):
    mv, model = recorded(answer)
    with pytest.raises(UsageError, match="no known price"):
        mv.drift("t", never, budget=Budget(dollars=1))
    assert model.live_calls == 1 and mv.preflight("t").dollars is None
    found = mv.drift("t", never)
    assert found.cost.dollars is None and found.cost.input_tokens == 10_000 * found.cost.model_calls > 0


def test_a_cost_that_was_stored_without_dollars_has_none():
    assert (Cost(model_calls=2) + Cost(model_calls=1, dollars=1)).dollars is None
    assert (Cost() + Cost(model_calls=1, dollars=1)).dollars == 1


@pytest.mark.parametrize("workers", [False, True])
def test_a_limit_on_dollars_is_never_passed(workers):
    mv, model = recorded(billed())
    seen = []
    with ThreadPoolExecutor(4) as pool:
        options = {"executor": pool if workers else None, "progress": seen.append, "repeats": 40}
        found = mv.drift("t", never, budget=Budget(dollars=0.3), **options)
    assert 0.2 < found.cost.dollars <= 0.3 and found.cost.dollars == pytest.approx(CALL * (model.live_calls - 1))
    assert found.cost.cached_tokens == 4_000 * found.cost.model_calls
    assert "The budget of $0.30 ran out" in found.needs[0] and seen[-1].cost.dollars > 0
    assert f"${found.cost.dollars:.2f}" in found.to_html()


def test_the_default_budget_stops_at_five_dollars_and_a_given_one_does_not():
    mv, _ = recorded(billed(scale=10))
    assert mv.preflight("t", task="drift", repeats=40).dollars == pytest.approx(5)
    assert 4 < mv.drift("t", never, repeats=40).cost.dollars <= 5
    assert mv.drift("t", never, repeats=40, budget=100, reuse=False).cost.dollars > 9


def test_a_preflight_foretells_the_calls_and_dollars_without_making_any():
    mv, model = recorded(billed(cache_read=0))
    foreseen = mv.preflight("t", never, task="drift")
    assert model.live_calls == 1 and not foreseen.needs
    found = mv.drift("t", never)
    assert (foreseen.calls, foreseen.dollars) == (found.cost.model_calls, pytest.approx(found.cost.dollars))


async def test_a_preflight_says_that_a_sentence_needs_an_assistant():
    mv, _ = recorded(billed())
    assert "assistant=" in (await mv.apreflight("t", "It should have said hello.")).needs[0]
    with pytest.raises(UsageError, match="Did you mean 'repair'"):
        mv.preflight("t", task="repare")


@pytest.mark.parametrize("how", ["sync", "async", "workers"])
def test_only_the_first_rollout_of_a_fork_sends_a_prompt_that_the_provider_has_not_read(provider_with_cache, how):
    provider, cold = provider_with_cache
    mv = Multiverse(create_agent(provider.openai(model="gpt-4o"), [], checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": ["Hello. " * 1_000]}, {"configurable": {"thread_id": "t"}})
    spec = {"base_run_id": "t", "repetitions": 8, "hypotheses": [HYPOTHESIS]}
    with ThreadPoolExecutor(8) as pool:
        options = {"concurrency": 8, "executor": pool if how == "workers" else None}
        found = (
            asyncio.run(mv.aexperiment(spec, never, **options))
            if how == "async"
            else mv.experiment(spec, never, **options)
        )
    assert found.cost.model_calls >= 16 and len(cold) == 2  # The run itself, and the changed prompt.
    assert found.cost.dollars == pytest.approx((found.cost.input_tokens * 2.5 + found.cost.output_tokens * 10) / 1e6)


def test_recording_and_reading_a_run_do_not_load_the_price_list():
    code = (
        "import sys; from tests.analysis.test_money import *; import langgraph_multiverse.cli.main\n"
        "run = recorded(billed())[0].run('t'); assert 'genai_prices' not in sys.modules\n"
        "sys.addaudithook(lambda event, _: event.startswith('socket.conn') and sys.exit(event))\n"
        "assert run.cost.dollars"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
