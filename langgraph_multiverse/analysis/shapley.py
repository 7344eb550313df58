"""Blame shared among steps or inputs. A coalition is the set that is kept; its worth is P(fail)."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from typing import Any, Literal, NamedTuple

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.inputs import maskable
from langgraph_multiverse.analysis.options import COALITION_REPEATS, PERMUTATIONS, whole_number
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, chosen, decisions, held, own_model_calls
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats import coalitions
from langgraph_multiverse.analysis.stats.coalitions import Coalition, Design
from langgraph_multiverse.analysis.stats.statistics import ALPHA
from langgraph_multiverse.errors import LimitError, UsageError
from langgraph_multiverse.records.analysis import Cause, Shapley, Share
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.targets import Targetable
from langgraph_multiverse.sync_async import Work

MAX_PLAYERS = 100
"""Each order of n players takes about n rollouts, so more would not fit a default budget."""
MOST_IN_DOUBT = 0.1
"""The verdict is inconclusive if undecided rollouts could move a share by more than this."""


class Game(NamedTuple):
    """The steps or inputs that share the blame, and the arm that keeps any set of them."""

    players: list[dict[str, Any]]
    """Each one's fields of `Share`."""
    arm: Callable[[Coalition], Arm]


def shapley(
    rollouts: Rollouts,
    run: Run,
    *,
    over: Literal["steps", "inputs"] = "steps",
    among: Iterable[Any] | None = None,
    permutations: int = PERMUTATIONS,
    repeats: int = COALITION_REPEATS,
) -> Work[Shapley]:
    """Share the blame for a failed run among its steps or inputs, and store the result."""
    if over not in ("steps", "inputs"):
        raise UsageError(f'over is "steps" or "inputs", not {over!r}.')
    whole_number("permutations", permutations, 4)
    whole_number("repeats", repeats)
    base = yield from rollouts.check_failure(run)
    game = (_steps if over == "steps" else _inputs)(rollouts, run, among)
    if len(game.players) > MAX_PLAYERS:
        raise LimitError(
            f"Blame can be shared among {MAX_PLAYERS} {over}, and this run has {len(game.players)}. "
            "Choose some with " + way_out("among") + "."
        )
    if base.passed:
        found: dict[str, Any] = {"verdict": "passing", "summary": "The run passes: there is no blame to share."}
    elif need := base.need or (None if game.players else f"The run has no {over} that could be varied."):
        found = {"verdict": "inconclusive", "summary": need, "needs": (need,)}
    else:
        found = yield from _play(rollouts, game, permutations, repeats)
    result = Shapley(thread_id=run.thread_id, over=over, **(rollouts.findings() | found))
    return (yield from rollouts.publish("shapley", result))


def _play(rollouts: Rollouts, game: Game, permutations: int, repeats: int) -> Work[dict[str, Any]]:
    """Draw the coalitions, and give the fields of `Shapley`. All are tried if that costs no more than sampling."""
    n, arm = len(game.players), cache(game.arm)
    every = coalitions.every(n) if 2**n <= permutations * (n - 1) + 2 else []
    exact = bool(every) and not rollouts.meter.lacking(2 * sum(arm(kept).price for kept in every))
    designs: list[Design] = []
    with suppress(OutOfBudget):
        if exact:
            for repeat in range(min(repeats, max(4, 2 * permutations * n // len(every)))):
                rollouts.phase = f"trying all {len(every)} coalitions, round {repeat + 1}"
                yield from rollouts.draw([arm(kept) for kept in every])
                designs = designs or [coalitions.exact(n)]
        for pair in range(0 if exact else permutations // 2):
            rollouts.phase = f"permutation {2 * pair + 1} of {permutations}"
            design = coalitions.antithetic(rollouts.rng.sample(range(n), n))
            yield from rollouts.draw([arm(kept) for kept in design if rollouts.tally(arm(kept)).total < repeats])
            designs.append(design)
    if len(designs) < (1 if exact else 2):
        return {"verdict": "inconclusive", "summary": "Too few coalitions were tried. " + rollouts.needs[0]}
    tallies = {kept: rollouts.tally(arm(kept)) for design in designs for kept in design}
    blames, doubt = coalitions.estimate(n, designs, tallies)
    shares = [Share(blame=blame, **player) for blame, player in zip(blames, game.players, strict=True)]
    # Of many innocent players, one would often clear its own 95% interval by chance.
    strict, _ = coalitions.estimate(n, designs, tallies, ALPHA / n)
    clear = (share for share, blame in zip(shares, strict, strict=True) if blame.low > 0)
    guilty = sorted(clear, key=lambda share: -share.blame.value)
    summary = "; ".join(f"{share.label} {share.blame}" for share in guilty[:3])
    summary = f"The most blame goes to {summary}." if guilty else "No share is clearly above zero."
    return {
        "verdict": "shared" if doubt <= MOST_IN_DOUBT else "inconclusive",
        "summary": summary if doubt <= MOST_IN_DOUBT else "The shares hang on undecided rollouts. " + rollouts.needs[0],
        "shares": shares,
        "total": sum(blame.value for blame in blames),
        "permutations": 0 if exact else 2 * len(designs),
        "exact": exact,
    }


def _steps(rollouts: Rollouts, run: Run, among: Iterable[Step | int] | None) -> Game:
    """The game whose players are decisions. One that is kept answers as it did, and the others are redone."""
    every = decisions(run)
    players = chosen(run, among, "among") if among is not None else every
    holds = {step.index: [held(call) for call in own_model_calls(step) if not call.error] for step in every}

    def arm(kept: Coalition) -> Arm:
        redone = {step.index for player, step in enumerate(players) if player not in kept}
        at = min(redone, default=len(run.steps))
        later = (step.index for step in players if step.index > at and step.index not in redone)
        return rollouts.arm(run, [hold for index in later for hold in holds[index]], at=at)

    return Game([{"label": f"step {step.index} ({step.node})", "step": step.index} for step in players], arm)


def _inputs(rollouts: Rollouts, run: Run, among: Iterable[Any] | None) -> Game:
    """The game whose players are inputs. Those that are not kept are masked."""
    players = maskable(run)
    if among is not None:
        known = {(item.target.kind, item.target.id): item for item in players}
        targets = [item.input if isinstance(item, Cause) else item for item in among]
        if stray := [t for t in targets if not isinstance(t, Targetable) or (t.kind, t.id) not in known]:
            raise UsageError(f"among takes maskable inputs from run.targets(), or causes, not {stray[0]!r:.120}.")
        players = [known[key] for key in dict.fromkeys((t.kind, t.id) for t in targets)]
    at = rollouts.arm(run, [item.mask for item in players]).at

    def arm(kept: Coalition) -> Arm:
        return rollouts.arm(run, [item.mask for player, item in enumerate(players) if player not in kept], at=at)

    return Game([{"label": item.label, "step": item.target.step, "input": item.target} for item in players], arm)
