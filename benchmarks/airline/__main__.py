"""How often `mv.attribute` names the step that lost a support conversation, and for how many live calls.

    python -m benchmarks.airline [--fresh 100] [--seed 2028] [--guess none|right|wrong|passing]

The failures are GPT-4o's own and fresh ones of the scripted agent. The search was tuned on those of another seed.
"""

import argparse
import random
from collections import Counter
from statistics import mean

from benchmarks.airline.agent import Airline
from benchmarks.airline.failures import HARMLESS, fresh_failures, passing_trials, real_failures

OFTEN = 0.3
"""A run that passes so often when redone is not `systematic`."""


def hints(kind, failure, airline, decisions, rng):
    if kind == "passing":
        return {"passing": [airline.record(name, messages) for name, messages in passing_trials(failure.task)]}
    fitting = [step for number, step in enumerate(decisions) if failure.is_right(number) == (kind == "right")]
    return {"guess": rng.choice(fitting)} if kind != "none" and fitting else {}


def attribute(failure, guess, rng):
    airline = Airline(failure.task, rng.random())
    run = airline.record(failure.name, failure.messages)
    decisions = [call.step for call in run.calls if call.kind == "model"]
    found = airline.mv.attribute(run, airline.passed, **hints(guess, failure, airline, decisions, rng))
    assert found.cost.model_calls == airline.model.live_calls
    airline.mv.saver.close()
    named = found.culprit and decisions.index(found.culprit.index)
    first, last = (decisions.index(step) for step in found.stretch or decisions[:1] * 2)
    return {
        "verdict": found.verdict,
        "calls": found.cost.model_calls,
        "right": named is not None and failure.is_right(named),
        "harmless": named is not None and failure.drops[named] < HARMLESS,
        "falsely low": found.verdict in ("systematic", "never_likely") and failure.curve[0] >= OFTEN,
        "stretch holds": found.stretch and sum(failure.drops[first : last + 1]) >= max(failure.curve) / 2,
        "stretch share": found.stretch and (last - first + 1) / len(decisions),
        "production calls": airline.production_calls,
    }


def report(name, rows):
    def total(key):
        return sum(row[key] or 0 for row in rows)

    verdicts = Counter(row["verdict"] for row in rows)
    print(f"{name}: {len(rows)} failures, {dict(verdicts)}")
    print(f"  right {total('right') / len(rows):.0%}, a harmless step {total('harmless')}")
    print(f"  calls: mean {mean(row['calls'] for row in rows):.0f}, most {max(row['calls'] for row in rows)}")
    print(f"  systematic or never_likely, though it passes {OFTEN:.0%} when redone: {total('falsely low')}")
    print(f"  production tool calls: {total('production calls')}")
    if stretches := verdicts["diffuse"]:
        print(f"  {total('stretch holds')} of {stretches} stretches hold half the fall", end=", ")
        print(f"in {total('stretch share') / stretches:.0%} of the run's decisions")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fresh", type=int, default=100)
    parser.add_argument("--seed", type=int, default=2028)
    parser.add_argument("--guess", nargs="+", default=["none"], choices=["none", "right", "wrong", "passing"])
    options = parser.parse_args()
    rng, failures = random.Random(options.seed), [*real_failures(), *fresh_failures(options.seed, options.fresh)]
    for guess in options.guess:
        # A guess is measured where there is a step to find.
        for name, is_clear in [("One clear drop", True), *[("The rest", False)] * (guess == "none")]:
            rows = [attribute(failure, guess, rng) for failure in failures if failure.is_clear == is_clear]
            report(f"{name}, guess: {guess}", rows)


if __name__ == "__main__":
    main()
