"""A backtest's error rate, power and calls on planted changes, beside rerunning both versions from the start.

    python -m benchmarks.backtest [--trials 2000] [--graphs 10]

Each run has a pass rate of its own and 12 model calls. The trials drive the backtest's own stopping rule with no graph.
`--graphs` runs `mv.backtest` on so many real graphs of each kind, with a scripted model.
"""

import argparse
import operator
import random
from collections import Counter
from statistics import mean
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from scipy.stats import binomtest

from langgraph_multiverse import Multiverse, MultiverseSaver
from langgraph_multiverse.analysis.stats.paired import Pairs
from langgraph_multiverse.backtest.backtest import DEFAULT_CALLS, MARGIN
from langgraph_multiverse.backtest.outcomes import verdict_of
from tests.support.models import ScriptedModel
from tests.support.worlds import Counted

RUNS, CALLS = 40, 12
KINDS = {"no effect": (0.0, False), "no effect, runs picked for failing": (0.0, True), "20 points worse": (0.2, False)}


def pass_rates(rng, picked):
    """From 0.2 to 1. A run that was picked has failed once."""
    drawn = iter(lambda: rng.uniform(0.2, 1), None)
    return [next(rate for rate in drawn if not picked or rng.random() > rate) for _ in range(RUNS)]


def pairs_of(rates, drop, rng):
    while True:
        for rate in rng.sample(rates, RUNS):
            yield rng.random() < rate - drop, rng.random() < rate


def simulated(drop, picked, rng):
    pairs, drawn, verdict = Pairs(), pairs_of(pass_rates(rng, picked), drop, rng), None
    while verdict is None and 2 * CALLS * (pairs.total + 2) <= DEFAULT_CALLS:
        for _ in range(2):
            pairs.add(*next(drawn))
        verdict = verdict_of(pairs, MARGIN, patient=True)
    return verdict or verdict_of(pairs, MARGIN, patient=False) or "inconclusive", pairs.total


def rerun_pairs(power, trials, rng):
    """The fewest pairs, fixed beforehand, with which McNemar's exact test finds the drop so often."""
    for size in range(40, 400, 5):
        found = 0
        for _ in range(trials):
            drawn = pairs_of(pass_rates(rng, False), 0.2, rng)
            counts = Counter(next(drawn) for _ in range(size))
            lost, won = counts[False, True], counts[True, False]
            found += lost > won and binomtest(lost, lost + won).pvalue <= 0.05
        if found >= power * trials:
            return size
    return None


class State(TypedDict):
    rate: float
    notes: Annotated[list[str], operator.add]


def on_real_graphs(drop, picked, changed_from, rng):
    def answer(request):
        step, rate, *edit = request.text.split()
        return str(rng.random() < float(rate) - drop * bool(edit)) if int(step) == CALLS - 1 else "Noted."

    model, saver = ScriptedModel(answer, requests=Counted()), MultiverseSaver(":memory:")

    def build(edit):
        def node(step):
            added = edit * (step >= changed_from)
            return f"step{step}", lambda state: {"notes": [model.invoke(f"{step} {state['rate']}{added}").text]}

        builder = StateGraph(State).add_sequence([node(step) for step in range(CALLS)]).add_edge(START, "step0")
        return Multiverse(builder.compile(checkpointer=saver))

    def passed(outputs):
        return outputs["notes"][-1] == "True"

    baseline, runs, number = build(""), [], 0
    while len(runs) < RUNS:
        config = {"configurable": {"thread_id": f"t{(number := number + 1)}"}}
        state = baseline.graph.invoke({"rate": rng.uniform(0.2, 1)}, config)
        runs += [config] * (not picked or not passed(state))
    found = build(" edited").backtest(runs, passed, baseline)
    return found.verdict, found.cost.model_calls


def report(name, results, unit):
    shares = {verdict: f"{count / len(results):.1%}" for verdict, count in Counter(v for v, _ in results).items()}
    print(f"{name}: {shares}, for a mean of {mean(spent for _, spent in results):,.0f} {unit}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    parser.add_argument("--graphs", type=int, default=10)
    options, rng = parser.parse_args(), random.Random(2027)
    for name, (drop, picked) in KINDS.items():
        report(name, results := [simulated(drop, picked, rng) for _ in range(options.trials)], "pairs")
    power = mean(verdict == "worse" for verdict, _ in results)
    size = rerun_pairs(power, options.trials // 5, rng)
    print(f"Rerunning from the start to a power of {power:.0%}: {size} pairs, {2 * CALLS * size:,} calls")
    for name, (drop, picked) in KINDS.items() if options.graphs else ():
        for changed_from in (0, CALLS // 2) if drop else (CALLS // 2,):
            results = [on_real_graphs(drop, picked, changed_from, rng) for _ in range(options.graphs)]
            report(f"Real graphs, {name}, changed from call {changed_from + 1}", results, "calls")


if __name__ == "__main__":
    main()
