import itertools
import random

import pytest

from langgraph_multiverse import UsageError
from langgraph_multiverse.analysis.stats import coalitions
from langgraph_multiverse.analysis.stats.statistics import tally
from tests.support.shapes import record_shape
from tests.support.worlds import RULES, Chain, Scripted, is_right, quoting_agent


def two_slips(n, fails_on):
    notes = ["slip" if step in (1, 3) else "fine" for step in range(n)]
    world = Scripted(notes, lambda earlier, rng: "fine", lambda notes: notes.count("slip") < fails_on)
    return Chain(world, repeats=False).record()


@pytest.mark.parametrize("fails_on", [1, 2], ids=["or", "and"])
@pytest.mark.parametrize(("n", "exact"), [(4, True), (7, False)])
def test_two_slips_share_the_blame_equally(n, exact, fails_on):
    chain = two_slips(n, fails_on)
    found = chain.mv.shapley(chain.run, chain.verifier(), permutations=8, repeats=4)
    assert (found.verdict, found.exact, found.total) == ("shared", exact, 1)
    assert [share.blame.value for share in found.shares] == [0, 0.5, 0, 0.5] + [0] * (n - 4)
    assert found.cost.model_calls == chain.model.live_calls


def test_steps_can_be_chosen():
    chain = two_slips(6, 2)
    found = chain.mv.shapley(chain.run, chain.verifier(), among=[2, chain.run.steps[4]], repeats=4)
    assert [(share.step, share.blame.value) for share in found.shares] == [(2, 0.5), (4, 0.5)]


def test_inputs_share_the_blame_too():
    mv, run, _ = quoting_agent(bad=(3, 20), lookups=0)
    among = [target for target in run.targets("clause") if target.text in (RULES[3], RULES[4], RULES[20])]
    found = mv.shapley(run, is_right, over="inputs", among=among, repeats=8)
    blames = {share.input.text: share.blame.value for share in found.shares}
    assert blames == {RULES[3]: 0.5, RULES[4]: 0, RULES[20]: 0.5}
    assert RULES[3] in found.summary and RULES[4] not in found.summary


def test_a_budget_too_small_for_two_pairs_is_inconclusive():
    chain = two_slips(7, 1)
    found = chain.mv.shapley(chain.run, chain.verifier(), budget=30)
    assert (found.verdict, found.shares) == ("inconclusive", ()) and chain.model.live_calls <= 30


def test_shares_that_hang_on_undecided_rollouts_are_inconclusive():
    chain = two_slips(4, 1)
    found = chain.mv.shapley(chain.run, lambda outputs: str(outputs).index("slip") < 0, among=[2, 4], repeats=4)
    assert found.verdict == "inconclusive" and "ValueError" in found.summary


@pytest.mark.parametrize("options", [{"over": "nodes"}, {"among": [0]}, {"permutations": 1}, {"repeats": 0}])
def test_a_bad_option_is_refused(options):
    chain = two_slips(4, 1)
    with pytest.raises(UsageError, match=next(iter(options))):
        chain.mv.shapley(chain.run, chain.verifier(), **options)


@pytest.mark.parametrize("pairs", [0, 4, 16])
def test_intervals_cover_the_exact_values(pairs):
    n, rng, covered = 5, random.Random(0), []
    orders = list(itertools.permutations(range(n)))

    def worth(kept):
        return 0.1 + 0.5 * ({0, 1, 2} <= set(kept)) + 0.3 * (bool({2, 3} & set(kept)))

    truth = [sum(worth(o[: o.index(p) + 1]) - worth(o[: o.index(p)]) for o in orders) / len(orders) for p in range(n)]
    for _ in range(100):
        designs = [coalitions.antithetic(rng.choice(orders)) for _ in range(pairs)] or [coalitions.exact(n)]
        visits = [kept for design in designs for kept in design] * (1 if pairs else 6)
        tallies = {kept: tally(rng.random() > worth(kept) for _ in range(visits.count(kept))) for kept in visits}
        blames, _ = coalitions.estimate(n, designs, tallies)
        covered += [blame.low <= true <= blame.high for blame, true in zip(blames, truth, strict=True)]
    assert sum(covered) / len(covered) >= 0.94


def test_a_model_call_inside_a_tool_is_no_player():
    _, mv, run = record_shape("tool_that_calls_a_model_and_a_tool")
    found = mv.shapley(run, lambda outputs: False, repeats=1)
    assert ([run.steps[share.step].node for share in found.shares], found.undecided) == (["model", "model"], 0)
