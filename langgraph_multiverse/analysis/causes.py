"""The inputs behind a failure that no redo mends."""

from typing import NamedTuple

from langgraph_multiverse.analysis.confirmation import confirm, shares
from langgraph_multiverse.analysis.inputs import Input
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, decisions
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.groups import Group, Guesses, shrink
from langgraph_multiverse.records.analysis import Cause
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work

NEEDED = {"clause": 0.12, "message": 0.15, "memory": 0.2, "chunk": 0.2, "tool_result": 0.45, "tool": 0.5}
"""The prior chance that success needs an input of each kind."""
GIVE_UP_AT = 0.02
SEARCH_CALLS = 900
"""A search that finds nothing ends after about so many live calls, unless that is under `FEWEST_GROUPS`."""
FEWEST_GROUPS, MOST_GROUPS = 40, 300
SCREEN_GROUPS, SCREEN_CALLS = 24, 300
"""It ends after only so many of both if no mask has made the agent do what it never does unmasked."""


class FoundCauses(NamedTuple):
    """The inputs whose masking was shown to mend a run, and the arm that masks them."""

    inputs: list[Input]
    causes: tuple[Cause, ...]
    p_value: float
    arm: Arm


def find_causes(rollouts: Rollouts, run: Run, inputs: list[Input], *, thorough: bool) -> Work[FoundCauses | None]:
    """A set of inputs whose masking mends the run, and from which none can be left out. None if unproven."""

    def masking(group: Group) -> Arm:
        return rollouts.arm(run, [inputs[member].mask for member in sorted(group)])

    def passes(group: Group, tries: int = 1) -> Work[bool]:
        for _ in range(tries):
            if (yield from rollouts.draw([masking(group)]))[0].passed:
                return True
        return False

    guesses = Guesses([NEEDED[item.target.kind] for item in inputs], rollouts.rng.getrandbits(32))
    attempts, tried, spent = shares(), 0, 0
    unmasked = (each for step in decisions(run) for each in rollouts.outcomes(rollouts.arm(run, at=step.index)))
    usual, is_supported = {len(run.steps), *(outcome.unlike for outcome in unmasked)}, thorough
    while guesses.left > GIVE_UP_AT and tried < MOST_GROUPS and (tried < FEWEST_GROUPS or spent < SEARCH_CALLS):
        if not is_supported and tried >= SCREEN_GROUPS and spent >= SCREEN_CALLS:
            break
        rollouts.phase = f"masking groups of {len(inputs)} inputs"
        groups = [guesses.next_group() for _ in range(max(1, rollouts.concurrency // 2))]
        outcomes = yield from rollouts.draw([masking(group) for group in groups])
        tried += len(groups)
        for group, outcome in zip(groups, outcomes, strict=True):
            # Without a tool or its result any agent does something else.
            is_telling = all(inputs[member].target.kind not in ("tool", "tool_result") for member in group)
            is_supported = is_supported or bool(outcome.passed) or (is_telling and outcome.unlike not in usual)
        spent += sum(outcome.cost.model_calls for outcome in outcomes)
        for group in sorted((g for g, outcome in zip(groups, outcomes, strict=True) if outcome.passed), key=len):
            # A lucky pass would send the halving down every branch.
            if not (yield from passes(group, tries=3)):
                continue
            rollouts.phase = f"narrowing down {len(group)} inputs"
            group = yield from shrink(group, passes)
            for member in group:
                rest = tuple(other for other in group if other != member)
                if rest and (yield from passes(rest, tries=3)):
                    group = rest
            for member in group:
                # A masked tool answers with an error, so its mask may do no more than stand in for a stub.
                rest = tuple(other for other in group if other != member)
                if rest and any(outcome.blocked for outcome in rollouts.outcomes(masking(rest))):
                    return None
            rollouts.phase = "confirming the causes"
            arm = masking(group)
            control = rollouts.arm(run, at=arm.at)
            if confirmed := (yield from confirm(rollouts, arm, control, next(attempts))):
                effect, p_value = confirmed
                chosen = [inputs[member] for member in sorted(group)]
                causes = tuple(Cause(input=i.target, intervention=i.mask, effect=effect) for i in chosen)
                return FoundCauses(chosen, causes, p_value, arm)
    return None
