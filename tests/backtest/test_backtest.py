import random

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import after_model, before_model
from langchain_core.tools import tool

from langgraph_multiverse import Judge, Multiverse, MultiverseSaver, ReplayPolicy, UsageError
from langgraph_multiverse.analysis.stats.paired import Pairs
from tests.analysis.test_money import billed
from tests.support.bookings import Agent, Desk, build_graph, cancelled, customer, status
from tests.support.models import ScriptedModel, call

PROMPT = "Pay what is owed."
STUBS = ReplayPolicy(stubs={"pay": "Paid."}, pure_tools=["owed"])


class Shop:
    """An agent that pays the right amount 7 times in 10. "Round up." makes that 2, and "Check twice." 10."""

    def __init__(self, runs=6, rate=0.7):
        self.rng, self.rate, self.payments = random.Random(0), rate, []
        self.saver, self.model = MultiverseSaver(":memory:"), ScriptedModel(self._answer)
        self.baseline = self.graph(PROMPT)
        self.runs = [f"t{number}" for number in range(runs)]
        for name in self.runs:
            Multiverse(self.baseline).graph.invoke({"messages": name}, {"configurable": {"thread_id": name}})
        self.model.requests.clear()
        self.payments.clear()

    def graph(self, prompt, **options):
        @tool
        def owed() -> str:
            """What is owed."""
            return "10"

        @tool
        def pay(amount: int) -> str:
            """Pay."""
            self.payments.append(amount)
            return "Paid."

        return create_agent(self.model, [owed, pay], system_prompt=prompt, checkpointer=self.saver, **options)

    def today(self, added="", policy=STUBS, **options):
        return Multiverse(self.graph(f"{PROMPT} {added}".strip(), **options), policy=policy)

    def _answer(self, request):
        rate = self.rate - 0.5 if "Round up" in request.system else 1 if "twice" in request.system else self.rate
        steps = [call("owed"), call("pay", amount=10 if self.rng.random() < rate else 99), "Done."]
        return steps[len(request.results)]


def paid_right(calls):
    return [each.request for each in calls if each.name == "pay"] == [{"amount": 10}]


@before_model
def does_nothing(state, runtime):
    return None


@pytest.mark.parametrize("middleware", [[], [does_nothing]], ids=["the same", "a refactor"])
@pytest.mark.parametrize("has_baseline", [True, False])
def test_a_graph_that_asks_the_same_is_unchanged_for_no_call(middleware, has_baseline):
    shop = Shop()
    found = shop.today(middleware=middleware).backtest(shop.runs, paid_right, shop.baseline if has_baseline else None)
    assert (found.verdict, found.changes, shop.model.live_calls) == ("unchanged", (), 0)


@pytest.mark.parametrize(("added", "verdict"), [("Round up.", "worse"), ("Check twice.", "better")])
def test_a_change_gets_its_verdict_and_names_its_runs(added, verdict):
    shop = Shop()
    found = shop.today(added).backtest(shop.runs, paid_right, shop.baseline, concurrency=1)
    [change] = found.changes
    assert (found.verdict, added in change.summary, change.thread_ids) == (verdict, True, tuple(shop.runs))
    assert bool(found.broken) == (verdict == "worse") and not (found.mended and found.broken)
    assert (found.cost.model_calls, shop.payments) == (shop.model.live_calls, [])
    assert [thread.thread_id for thread in shop.saver.store.threads()] == shop.runs[::-1]
    assert added in found.to_markdown() and added in found.to_html()


async def test_runs_that_were_picked_for_failing_do_not_make_a_harmless_change_look_better():
    shop = Shop(runs=20)
    mv = shop.today("Be brief.")
    failing = [name for name in shop.runs if not mv.score(name, paid_right)]
    found = await mv.abacktest(failing, paid_right, Multiverse(shop.baseline), margin=0.3, concurrency=1)
    assert found.verdict == "no_worse" and found.effect.low <= 0 <= found.effect.high


def test_without_a_baseline_it_only_finds_the_changed_requests():
    shop = Shop()
    mv = shop.today("Round up.")
    judged, bare = mv.backtest(shop.runs, paid_right), mv.backtest(shop.runs)
    assert (judged.verdict, bare.verdict, shop.model.live_calls) == ("inconclusive", "changed", 0)
    assert "baseline=" in judged.needs[0] and "Round up." in bare.changes[0].summary


def test_a_pair_is_begun_only_if_the_budget_also_pays_for_its_judge():
    shop, judge = Shop(), Judge("It pays 10.", ScriptedModel(lambda request: "VERDICT: PASS"))
    # A pair takes two rollouts of three calls, and two verdicts.
    found = shop.today("Be brief.").backtest(shop.runs, judge, shop.baseline, budget=8 + 7, concurrency=1)
    assert (found.cost.model_calls, found.undecided, "budget" in found.needs[0]) == (8, 0, True)


def test_the_report_for_a_pull_request_shows_dollars():
    shop = Shop(runs=1)
    shop.model.script = lambda request: billed()
    found = shop.today("Be brief.").backtest(shop.runs, paid_right, shop.baseline, budget=6, concurrency=1)
    assert "It took 2 live model calls and $0.042." in found.to_markdown()


def test_without_stubs_it_says_so_early():
    shop = Shop()
    found = shop.today("Round up.", policy=None).backtest(shop.runs, paid_right, shop.baseline)
    assert (found.verdict, "'pay'" in found.needs[0], shop.payments) == ("inconclusive", True, [])
    assert found.cost.model_calls <= 50


@pytest.mark.parametrize(
    ("rate", "added", "verdict"), [(0, "Check twice.", "changed"), (0.5, "Be brief.", "unchanged")]
)
def test_without_a_verifier_decisions_are_compared_against_the_models_noise(rate, added, verdict):
    shop = Shop(runs=3, rate=rate)
    mv = shop.today(added, policy=ReplayPolicy(live_tools=["pay"]))
    found = mv.backtest(shop.runs, baseline=shop.baseline, concurrency=1)
    assert (found.verdict, found.cost.model_calls, shop.payments) == (verdict, found.cost.rollouts, [])
    told = {(each.step, "99" in each.baseline, "10" in each.today) for each in found.decisions}
    assert told == ({(3, True, True)} if verdict == "changed" else set())


def test_a_version_that_makes_a_new_call_is_rolled_out_from_there():
    shop = Shop(rate=1)

    @after_model
    def second_opinion(state, runtime):
        if state["messages"][-1].text == "Done.":
            return {"messages": [ScriptedModel(lambda request: "Sorry.").invoke("Any doubts?")]}
        return None

    def ends_well(outputs):
        return outputs["messages"][-1].text == "Done."

    mv = shop.today(middleware=[second_opinion])
    found = mv.backtest(shop.runs, ends_well, shop.baseline)
    assert (found.verdict, "not on record" in found.changes[0].summary) == ("worse", True)
    assert Multiverse(shop.baseline, policy=STUBS).backtest(shop.runs, ends_well, mv).verdict == "better"


def test_a_conversation_is_backtested_in_the_sandbox_of_its_own_run_with_a_user(tmp_path):
    desk, shown = Desk(tmp_path), set()

    def sandbox(run):
        shown.add(run.thread_id)
        return desk.sandbox(run)

    desk.agent.slip = 1
    careful = build_graph(ScriptedModel(Agent(slip=0), model="careful"), desk.mv.saver)
    mv = Multiverse(careful, policy=ReplayPolicy(sandbox=sandbox, user=customer))
    found = mv.backtest(["t"], cancelled, desk.mv)
    assert (found.verdict, [run.thread_id for run in found.mended], shown) == ("better", ["t"], {"t"})
    assert status(desk.production) == "refunded" and not desk.sandbox.open


def test_recorded_text_is_no_markup_in_the_report():
    shop = Shop(runs=1)
    report = shop.today("`` @team <img src=x> | [a](b)").backtest(shop.runs).to_markdown()
    [row] = [line for line in report.splitlines() if "@team" in line]
    assert row.count("```") == 2 and row.replace("\\|", "").count("|") == 3


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [([], {}, "from 1 to"), (["t0"], {"margin": 5}, "margin"), (["t0"], {"baseline": 1}, "baseline")],
)
def test_what_makes_no_sense_is_refused(runs, options, message):
    with pytest.raises(UsageError, match=message):
        Shop(runs=1).today().backtest(runs, **options)


def test_looking_after_every_pair_seldom_finds_a_difference_that_is_not_there():
    rng, false = random.Random(0), 0
    for _ in range(200):
        pairs = Pairs()
        while pairs.total < 150 and max(pairs.evidence_above(0), pairs.evidence_below(0)) < 40:
            pairs.add(rng.random() < 0.5, rng.random() < 0.5)
        false += pairs.total < 150
    assert false <= 10
