import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from langgraph_multiverse import Budget, MultiverseSaver, ReplayPolicy
from tests.support.models import ScriptedModel, call
from tests.support.providers import Provider
from tests.support.worlds import Chain, Slip, is_right, recorded

HANG = 600
"""Seconds. A test that waited for a hanging call would not end."""


def hard_chain():
    return Chain(Slip(10, 2, again=0.3), repeats=False).record()


def asked_once(model, question="Well?", tools=()):
    return recorded(create_agent(model, tools, checkpointer=MultiverseSaver(":memory:")), {"messages": question})


@pytest.fixture(params=["here", "on an executor"])
def executor(request):
    with nullcontext() if request.param == "here" else ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda *_: released.wait(HANG) and "late"
    released.set()


@pytest.mark.parametrize("calls", [0, 7, 45])
@pytest.mark.parametrize("concurrency", [1, 8])
def test_a_budget_of_calls_is_never_exceeded(calls, concurrency):
    chain = hard_chain()
    found = chain.mv.attribute(chain.run, chain.verifier(), budget=calls, concurrency=concurrency)
    assert found.verdict == "inconclusive" and "budget" in found.summary
    assert found.cost.model_calls == chain.model.live_calls <= calls


def test_a_budget_of_tokens_is_used_but_never_exceeded(executor):
    chain = Chain(Slip(10, 2, again=1), repeats=False).record()
    found = chain.mv.drift(chain.run, chain.verifier(), budget=Budget(tokens=3000), concurrency=8, executor=executor)
    assert found.verdict == "inconclusive" and 1500 < found.cost.tokens <= 3000


def test_a_request_far_larger_than_any_so_far_is_not_sent(executor):
    def read(page: int) -> str:
        """Read a page."""
        return "short"

    def script(request):
        return "wrong" if request.results else call("read", page=len(model.requests))

    model = ScriptedModel(script)
    mv, run = asked_once(model, tools=[read])
    options = {"policy": ReplayPolicy(stubs={"read": "long " * 100_000}), "executor": executor}
    found = mv.attribute(run, is_right, budget=Budget(tokens=50_000), **options)
    assert found.verdict == "inconclusive" and any("One call may use up to 50" in need for need in found.needs)
    assert found.cost.tokens < 1_000 and max(len(request.text) for request in model.requests) < 100


class Limited(ScriptedModel):
    max_tokens: int | None = None


@pytest.mark.parametrize("limit", [{"max_tokens": 1_000}, {"profile": {"max_output_tokens": 1_000}}])
def test_an_answer_far_longer_than_any_so_far_fits_in_what_was_set_aside(limit, executor):
    model = Limited(lambda request: "wrong" if model.live_calls == 1 else "x" * 3_990, **limit)
    mv, run = asked_once(model)
    found = mv.drift(run, is_right, budget=Budget(tokens=4_500), concurrency=8, executor=executor)
    assert 3_000 <= found.cost.tokens <= 4_500


def test_calls_wait_for_each_other_where_the_tokens_left_cover_only_one(executor):
    model = Limited(lambda request: "wrong" if model.live_calls == 1 else "right", max_tokens=10_000)
    mv, run = asked_once(model)
    found = mv.attribute(run, is_right, budget=Budget(tokens=15_000), concurrency=8, executor=executor)
    assert (found.verdict, found.undecided) == ("culprit", 0)


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_a_real_clients_limit_is_read_and_its_request_is_left_alone(client):
    with Provider(lambda request: "wrong") as provider:
        mv, run = asked_once(getattr(provider, client)(max_tokens=5_000))
        assert mv.attribute(run, is_right, budget=Budget(tokens=5_000)).cost.model_calls == 0
        assert mv.attribute(run, is_right, budget=Budget(tokens=9_000)).verdict == "systematic"
        assert all(request == provider.requests[0] for request in provider.requests)


def test_the_bytes_of_an_image_are_not_taken_for_tokens():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 200_000}}
    usage = {"input_tokens": 800, "output_tokens": 1, "total_tokens": 801}
    model = ScriptedModel(lambda request: AIMessage("wrong", usage_metadata=usage))
    mv, run = asked_once(model, [{"role": "user", "content": [image]}])
    assert mv.attribute(run, is_right, budget=Budget(tokens=100_000)).verdict == "systematic"


def test_a_model_that_reports_no_usage_is_charged_by_its_bytes():
    class Silent(ScriptedModel):
        def _generate(self, messages, **options):
            self.requests.append(None)
            return ChatResult(generations=[ChatGeneration(message=AIMessage("wrong"))])

    model = Silent(print)
    mv, run = asked_once(model, "word " * 200)
    found = mv.drift(run, is_right, budget=Budget(tokens=4_000))
    assert model.live_calls - 1 == 3 and 3_000 < found.cost.tokens <= 4_000


def test_no_call_starts_after_the_seconds_are_up():
    chain = hard_chain()
    found = chain.mv.attribute(chain.run, chain.verifier(), budget=Budget(seconds=0))
    assert (found.verdict, chain.model.live_calls) == ("inconclusive", 0) and "seconds" in found.needs[0]


def test_a_limit_on_seconds_that_is_not_reached_changes_nothing():
    chain = Chain(Slip(4, 1, again=0)).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), budget=Budget(seconds=HANG))
    assert (found.culprit.node, found.cost.model_calls) == ("step1", chain.model.live_calls)


def test_a_model_that_hangs_is_not_waited_for(executor, hang):
    chain = hard_chain()
    chain.model.script = hang
    found = chain.mv.attribute(chain.run, chain.verifier(), budget=Budget(seconds=0.5), executor=executor)
    assert found.verdict == "inconclusive" and found.cost.seconds < HANG / 2


def test_a_verifier_that_hangs_on_a_rollout_is_not_waited_for(hang):
    chain = Chain(Slip(3, 1, again=0)).record()
    found = chain.mv.attribute(chain.run, lambda o: "slip" not in o["notes"] and hang(), budget=Budget(seconds=0.5))
    assert found.verdict == "inconclusive" and found.cost.seconds < HANG / 2


def test_a_proposer_that_hangs_is_not_waited_for(hang):
    mv, run = asked_once(ScriptedModel(lambda request: "wrong", temperature=0))
    fix = mv.repair(run, is_right, proposer=hang, budget=Budget(seconds=1))
    assert fix.verdict == "inconclusive" and fix.cost.seconds < HANG / 2


async def test_an_async_call_that_hangs_is_cancelled():
    class Hanging(ScriptedModel):
        async def _agenerate(self, *args, **kwargs):
            await asyncio.sleep(HANG)

    mv, run = asked_once(Hanging(lambda request: "wrong"))
    before = asyncio.all_tasks()
    found = await mv.aattribute(run, lambda outputs: False, budget=Budget(seconds=0.5))
    assert found.verdict == "inconclusive" and found.cost.seconds < HANG / 2
    assert asyncio.all_tasks() == before
