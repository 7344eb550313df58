"""Repairs of generated faults, with a scripted model and no proposer. Each fix is then checked on new rollouts."""

import argparse
from statistics import mean, median

from langgraph_multiverse.replay.rollouts import open_runner
from langgraph_multiverse.sync_async import run_sync
from tests.support.faults import KINDS, Fault, World, booked_right, booking_step, coin

CHECKS = 200


def check(world, run, fix, verifier):
    """The pass rate of rollouts that the repair never saw, and one of them that passed."""
    runner = run_sync(open_runner(world.mv.engine, run))
    rolled = [run_sync(runner.rollout(fix.interventions)) for _ in range(CHECKS)]
    passing = [each for each in rolled if each.status == "completed" and verifier(each.values)]
    return len(passing) / CHECKS, next(iter(passing), None)


def touches_only_the_fault(world, run, fix, passing):
    """Judged by what the model is shown, and by what was planted, not by the repair's own diff."""
    lost, kinds = world.seen(run) - world.seen(passing), {each.kind for each in fix.interventions}
    if world.fault.kind == "slip":
        return not lost and len(fix.interventions) == 1 and kinds <= {"tool_args_patch", "model_response_substitution"}
    if world.fault.kind == "tool_result":
        return lost <= set(world.planted) and len(fix.interventions) == 1 and kinds == {"tool_result_substitution"}
    return lost == set(world.planted) and len(fix.interventions) == len(world.planted)


def trial(fault, verifier=booked_right, *, at_the_step=False):
    world = World(fault)
    run = world.record()
    options = {"step": booking_step(run)} if at_the_step else {}
    fix = world.mv.repair(run, verifier, **options)
    row = {"verdict": fix.verdict, "calls": world.model.live_calls, "precise": False, "false": False}
    if fix.interventions:
        rate, passing = check(world, run, fix, verifier)
        precise = passing is not None and touches_only_the_fault(world, run, fix, passing)
        row |= {"precise": precise, "false": fix.verdict == "fixed" and rate < fix.min_rate}
    if len(world.bookings) != 1:
        raise AssertionError(f"{fault} booked {len(world.bookings)} times")
    return row


def line(name, rows):
    fixed, calls = [row for row in rows if row["verdict"] == "fixed"], [row["calls"] for row in rows]
    improved = sum(row["verdict"] == "improved" for row in rows)
    cells = [len(rows), len(fixed), improved, sum(row["precise"] for row in rows), sum(row["false"] for row in fixed)]
    cells += [round(median(calls)), round(mean(calls)), max(calls)]
    print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", type=int, default=13, help="faults of each kind")
    parser.add_argument("--first-seed", type=int, default=3_000, help="lower seeds were used in development")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.each)
    print("| Fault | Runs | Fixed | Improved | Only the fault | Under the stated rate | Median calls | Mean | Most |")
    print("|---" * 9 + "|")
    line("all planted", [row for kind in KINDS for row in line(kind, [trial(Fault.drawn(kind, s)) for s in seeds])])
    line("a clause is missing", [trial(Fault.drawn("missing", seed)) for seed in seeds])
    chances = [0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
    noisy = [trial(Fault.drawn("slip", seed), coin(chances[seed % len(chances)], seed)) for seed in seeds]
    line("the verifier is a coin", noisy)
    weak = [Fault("clause", seed, needed=seed % 3, strength=0.85, noise=0.4) for seed in seeds]
    line("a clause, on a model that errs 40% of the time anyway", [trial(fault) for fault in weak])
    one_of_24 = [Fault("clause", seed, clauses=24, needed=seed % 4) for seed in seeds]
    line("one clause of 24", [trial(fault) for fault in one_of_24])
    line("the same, with `step=`", [trial(fault, at_the_step=True) for fault in one_of_24])


if __name__ == "__main__":
    main()
