"""What rollouts cost in CPU and in waiting, and what the search of inputs costs in live calls.

python -m benchmarks.attribution_costs
"""

import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from langgraph_multiverse import Cost
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.sync_async import run_sync
from tests.support.worlds import RULES, Chain, Slip, is_right, quoting_agent


def cpu(work):
    started = time.process_time()
    work()
    return time.process_time() - started


def overhead(name, mv, run, verifier, inputs, count):
    """Whole rollouts from the first step, judged and stored, against the same graph with no checkpointer."""
    bare = mv.engine.graph.copy({"checkpointer": None})
    rollouts = Rollouts(mv.engine, verifier, task="benchmark", budget=10**7, concurrency=1)
    run_sync(rollouts.check(run))
    arms = [rollouts.arm(run, at=1)] * count
    times = [
        (cpu(lambda: run_sync(rollouts.draw(arms))), cpu(lambda: [verifier(bare.invoke(inputs)) for _ in arms]))
        for _ in range(5)
    ]
    rolled, plain = (statistics.median(column) / count * 1000 for column in zip(*times, strict=True))
    print(f"{name}: a rollout {rolled:.1f} ms, the bare graph {plain:.1f} ms, {rolled / plain:.2f}x", flush=True)


def waiting(repeats, trials=24):
    def cost(seed, concurrency):
        world = Slip.drawn(10, random.Random(f"latency {seed}"))
        chain = Chain(world, repeats=repeats, seed=seed, latency=0.2).record()
        return chain.mv.attribute(chain.run, chain.verifier(), concurrency=concurrency).cost

    # The slow ones mostly sleep, so they are timed side by side.
    with ThreadPoolExecutor(trials) as pool:
        slow = sum(pool.map(cost, range(trials), [1] * trials), Cost())
    fast = sum((cost(seed, 8) for seed in range(trials)), Cost())
    print(
        f"{trials} attributions{'' if repeats else ', reworded'}: one rollout at a time {slow.seconds:.0f} s and "
        f"{slow.model_calls} calls, eight {fast.seconds:.0f} s and {fast.model_calls} calls, "
        f"{slow.seconds / fast.seconds:.1f}x sooner"
    )


def inputs(name, trials, *, bad, needed, lookups):
    right, calls = 0, []
    for seed in range(trials):
        rules = random.Random(f"inputs {seed}").sample(range(len(RULES)), bad + needed)
        mv, run, model = quoting_agent(bad=rules[:bad], needed=rules[bad:], lookups=lookups, seed=seed, sure=0.9)
        found = mv.attribute(run, is_right, seed=seed)
        right += {cause.text for cause in found.causes} == {RULES[rule] for rule in rules[:bad]}
        calls.append(model.live_calls)
    print(f"{name}: exact causes in {right} of {trials}, mean {statistics.mean(calls):.0f} calls, most {max(calls)}")


def main():
    for n, count in ((5, 30), (20, 10), (100, 2)):
        chain = Chain(Slip(n, 1), repeats=False).record()
        overhead(f"A chain of {n}", chain.mv, chain.run, chain.verifier(), {"notes": []}, count)
    for lookups, count in ((2, 20), (19, 3)):
        mv, run, _ = quoting_agent(lookups=lookups)
        overhead(f"create_agent, {lookups + 1} model calls", mv, run, is_right, run.inputs, count)
    inputs("3 model calls, 1 bad clause", 20, bad=1, needed=3, lookups=2)
    inputs("3 model calls, 2 bad clauses", 10, bad=2, needed=3, lookups=2)
    inputs("20 model calls, 1 bad clause", 10, bad=1, needed=3, lookups=19)
    waiting(repeats=True)
    waiting(repeats=False)


if __name__ == "__main__":
    main()
