"""Rolling out the groups of masks that a `MaskSearch` asks for, until it has a lead that is worth confirming."""

from collections import defaultdict
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

from langgraph_multiverse.analysis.stats.groups import Group, Guesses
from langgraph_multiverse.analysis.stats.mask_search import Lead, MaskSearch
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.repair.candidates.masks import Masks
from langgraph_multiverse.repair.changes import Fix
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.sync_async import Work

SURE, LIKELY = 0.95, 0.75
"""The chance of a gain at which a lead is taken, and at which the search may go on to three times its limit."""
DOUBT = 0.1, 0.2
"""About a lead's members. What is put up with rises from the first to the second as the search reaches its limit."""
WORTH_CONFIRMING = 0.22
"""The least gain that is expected of a lead."""
CHECKS, CLEAR = 10, 0.8
"""Unless its gain is above this, a lead is rolled out so often first. If it ever fails, so are its parts."""
UNSEARCHED = 1 / 3
"""With no pass in sight, a search gives up once this share of `Effort.chance` is left unsearched."""
RESERVE = 65
"""Whole rollouts that are left in the budget once a gain is likely: about what showing an improvement takes."""


class Effort(NamedTuple):
    """When a search gives up."""

    chance: float
    """Once the chance that any masks help is below this."""
    rollouts: int


class MaskTrials:
    """One search of a run's masks. It learns from every rollout of them, whoever drew it.

    While nothing has passed there is nothing to weigh, and `Guesses` covers the possibilities in the fewest groups.
    From the first pass on, `MaskSearch` tells causes from luck.
    """

    def __init__(self, evaluator: FixEvaluator, masks: Masks) -> None:
        self.masks = [mask for mask in masks if evaluator.fitting((mask,)) and not evaluator.objection((mask,))]
        self.drawn = 0
        self._evaluator = evaluator
        self._needed, self._seed = [masks[mask] for mask in self.masks], evaluator.rollouts.rng.getrandbits(32)
        self._seen: dict[Group, Tally] = defaultdict(Tally, {(): Tally()})
        """What the search has been told of each group."""
        self._offered: set[Group] = set()
        self._checked_from: dict[Group, int] = defaultdict(int)

    @cached_property
    def _guesses(self) -> Guesses:
        return Guesses(self._needed, self._seed)

    @cached_property
    def _search(self) -> MaskSearch:
        return MaskSearch(self._needed, self._seed)

    def next_lead(self, effort: Effort) -> Work[tuple[Fix, Lead] | None]:
        """The masks that seem to help, and have not been offered yet. None once `effort` is spent."""
        if not (self.masks and (yield from self._find_a_pass(effort))):
            return None
        search = self._search
        self._learn(*sorted(self._seen, key=lambda group: not self._tally(group).passes))
        while (lead := search.lead(self._offered)) and (chance := search.chance_of_a_gain) > effort.chance:
            progress, is_over = self.drawn / max(effort.rollouts, 1), self._is_over(effort, chance)
            is_ready = chance > SURE and lead.doubt < DOUBT[0] + (DOUBT[1] - DOUBT[0]) * min(progress, 1)
            if lead.gain > WORTH_CONFIRMING and (is_ready or is_over):
                if not (group := self._unchecked(lead)):
                    self._offered.add(lead.group)
                    return self._fix(lead.group), lead
            elif is_over:
                break
            else:
                group = search.next_group()
            yield from self._draw(group)
            self._learn(group, ())
        return None

    def reconsider(self, lead: Lead) -> None:
        """It passed too seldom, which may have been bad luck. It is offered again if more rollouts still favour it."""
        self._offered.remove(lead.group)
        self._checked_from[lead.group] = self._tally(lead.group).total

    def _unchecked(self, lead: Lead) -> Group:
        """The lead, or the lead less one member, if that has not been rolled out often enough by itself."""
        less_one = combinations(lead.group, len(lead.group) - 1) if self._tally(lead.group).fails else ()
        groups = [lead.group, *less_one] if lead.gain <= CLEAR else []
        return next((each for each in groups if self._tally(each).total < self._checked_from[each] + CHECKS), ())

    def _find_a_pass(self, effort: Effort) -> Work[bool]:
        latest = list(self._seen)
        while not any(self._tally(group).passes for group in latest):
            if self.drawn >= effort.rollouts or self._guesses.left < effort.chance * UNSEARCHED:
                return False
            yield from self._draw(*(latest := [self._guesses.next_group()]))
        return True

    def _draw(self, group: Group) -> Work[None]:
        self.drawn += 1
        self._seen.setdefault(group, Tally())
        yield from self._evaluator.sample(self._fix(group))

    def _tally(self, group: Group) -> Tally:
        return self._evaluator.all_seen(self._fix(group))

    def _is_over(self, effort: Effort, chance: float) -> bool:
        if chance < LIKELY:
            return self.drawn >= effort.rollouts
        is_short = self._evaluator.rollouts.meter.lacking(RESERVE * self._evaluator.arm(()).price)
        return self.drawn >= (effort.rollouts if is_short else 3 * effort.rollouts)

    def _fix(self, group: Group) -> Fix:
        return tuple(self.masks[member] for member in group)

    def _learn(self, *groups: Group) -> None:
        """Tell the search what these groups' rollouts have shown since. An undecided one counts as a failure."""
        for group in groups:
            then, self._seen[group] = self._seen[group], self._tally(group)
            passes, total = self._seen[group].passes - then.passes, self._seen[group].total - then.total
            for number in range(total):
                # Passes are spread among the failures, since a long run of either would thin the worlds out.
                self._search.observe(group, (number + 1) * passes // total > number * passes // total)
