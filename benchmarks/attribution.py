"""How often attribution names the planted step, and for how many live calls, beside the real peers.

    python -m benchmarks.attribution [--trials 200] [--steps 10 20 40] [--simulate]

Every method gets the same worlds and the same scripted model. Ours runs each world as a real graph with default
settings; `--simulate` drives its search directly instead, which is fast enough for thousands of trials.
"""

import argparse
import random
from collections import Counter
from functools import partial

import agent_replay
from timefork.bisect import bisect

from tests.support.worlds import Chain, Decline, Slip, Slope, simulate

FIRST_SEED = 7_000_000
"""The search was tuned on other seeds."""


def ours(world, rng, *, repeats):
    chain = Chain(world, repeats=repeats, seed=rng.random()).record()
    found = chain.mv.attribute(chain.run, chain.verifier())
    assert found.cost.model_calls == chain.model.live_calls
    chain.graph.checkpointer.close()
    named = found.culprit and int(found.culprit.node.removeprefix("step"))
    return found.verdict, named, chain.model.live_calls, found.effect


def simulated(world, rng, *, repeats):
    search, calls = simulate(world, rng, repeats=repeats)
    named = search.suspect if search.verdict == "culprit" else None
    return search.verdict, named, calls, None if named is None else search.effect(named)


def trajectory_causal_attribution(world, rng, **options):
    live = []

    def decide(earlier):
        live.append(1)
        return world.recorded[len(earlier)] if len(live) <= world.n else world.decide(earlier, rng)

    def agent(context):
        notes = []
        for step in range(world.n):
            notes.append(context.llm(f"step{step}", produce=partial(decide, notes), notes=" ".join(notes)))
        return notes

    run = agent_replay.record(agent, session_id="failed", verifier=world.passes)
    named = agent_replay.attribute(run, agent, world.passes, **options).culprit_index
    return "culprit", named, len(live) - world.n, None


def timefork(world, rng, *, repeats):
    live = []

    def probe(fork):
        notes = world.recorded[:fork]
        while len(notes) < world.n:
            live.append(1)
            notes.append(world.decide(notes, rng))
        return world.passes(notes)

    named = bisect(probe, world.n, repeats=repeats, max_probes=24 * repeats).culprit
    return "culprit", named, len(live), None


def measure(name, method, kind, n, trials):
    counts, verdicts, calls = Counter(), Counter(), []
    for seed in range(FIRST_SEED, FIRST_SEED + trials):
        rng = random.Random(f"{seed} {n}")
        world = kind.drawn(n, rng)
        verdict, named, spent, effect = method(world, rng)
        calls.append(spent)
        verdicts[verdict] += 1
        if named is not None:
            counts["right" if named == world.fault else "wrong"] += 1
        if named is not None and effect:
            counts["covered"] += effect.low <= world.success(named) - world.success(named + 1) <= effect.high
    named = counts["right"] + counts["wrong"]
    covered = f"{counts['covered'] / named:.1%}" if counts["covered"] else ""
    others = ", ".join(f"{verdict} {count / trials:.1%}" for verdict, count in verdicts.items() if verdict != "culprit")
    cells = [kind.__name__, n, trials, name, f"{counts['right'] / trials:.1%}", f"{counts['wrong'] / trials:.1%}"]
    print(
        "|", " | ".join(map(str, [*cells, f"{sum(calls) / trials:,.0f}", max(calls), covered, others])), "|", flush=True
    )


class Doomed:
    """The faulty step errs every time."""

    @staticmethod
    def drawn(n, rng):
        return Slip(n, rng.randrange(n), again=1, background=rng.uniform(0, 0.2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200, help="of a planted slip; other worlds get a fifth")
    parser.add_argument("--steps", type=int, nargs="+", default=[10, 20, 40])
    parser.add_argument("--simulate", action="store_true")
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    search = simulated if options.simulate else ours
    mine = {"ours": partial(search, repeats=True), "ours, reworded": partial(search, repeats=False)}
    peers = {
        "trajectory-causal-attribution, defaults": trajectory_causal_attribution,
        "trajectory-causal-attribution, 14 rollouts": partial(trajectory_causal_attribution, rollouts=14),
        **{f"timefork, {count} repeats": partial(timefork, repeats=count) for count in (1, 5, 8)},
    }
    print("| World | Steps | Trials | Method | Right | Wrong | Mean calls | Most | Interval covers | Other verdicts |")
    for n in options.steps:
        for name, method in (mine if options.simulate or options.no_peers else mine | peers).items():
            measure(name, method, Slip, n, options.trials)
        for kind in (Doomed, Decline, Slope) if options.simulate or n == 20 else ():
            for name, method in mine.items():
                measure(name, method, kind, n, max(1, options.trials // 5))


if __name__ == "__main__":
    main()
