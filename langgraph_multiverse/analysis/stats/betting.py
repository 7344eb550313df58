"""A test by betting, for each of a run's decisions, that deciding otherwise beats keeping it.

Every bet is placed before its rollouts are seen, and all are staked from one purse of 1. A dropped suspect returns
no more than its stake. So the chance that any innocent decision's wealth ever reaches 1/alpha is at most alpha.
"""

from dataclasses import dataclass, field

from langgraph_multiverse.analysis.stats.statistics import Passed, pair_evidence

Bet = tuple[float, float]
"""The pass rates that are expected with the decision made otherwise, and with it kept."""

STANDING, STANDING_BET = 0.3, (0.5, 0.06)
"""The part of the purse that is spread over all decisions from the start. False leads cannot use it up."""
STAKE = 0.8
"""The part of the rest that a new suspect gets."""
REFUND = 0.9


@dataclass
class Account:
    stake: float = 0.0
    wealth: float = 0.0
    bet: Bet = STANDING_BET
    otherwise: list[Passed] = field(default_factory=list)
    kept: list[Passed] = field(default_factory=list)
    """Both hold the rollouts that still wait for a partner."""
    bets: list[Bet] = field(default_factory=list)
    """For each of those, the bet that stood before it was seen."""

    def add(self, passed: Passed, *, kept: bool) -> None:
        (arm := self.kept if kept else self.otherwise).append(passed)
        if len(arm) > len(self.bets):
            self.bets.append(self.bet)
        if self.otherwise and self.kept:
            self.wealth *= pair_evidence(self.otherwise.pop(0), self.kept.pop(0), *self.bets.pop(0))


class Bets:
    def __init__(self, n: int) -> None:
        self.suspect: int | None = None
        self.named = [Account() for _ in range(n)]
        """These grow only while their decision is the suspect."""
        self._standing = [Account(wealth=STANDING / n) for _ in range(n)]
        self._purse = 1 - STANDING

    def wealth(self, decision: int) -> float:
        return self.named[decision].wealth + self._standing[decision].wealth

    def name(self, suspect: int | None) -> None:
        if suspect is not None and suspect != self.suspect:
            for account in self.named:
                self._move(-REFUND * min(account.stake, account.wealth), account)
            # A rollout that still waits for a partner has been seen, so new money cannot ride on it.
            self.named[suspect] = Account(self.named[suspect].stake, self.named[suspect].wealth)
            self._move(STAKE * self._purse, self.named[suspect])
        self.suspect = suspect

    def observe(self, fork: int, departed: int, passed: Passed) -> None:
        """A rollout kept the decision before its fork and each that it repeated, and made the next otherwise."""
        for decision in range(max(fork - 1, 0), min(departed + 1, len(self.named))):
            self._standing[decision].add(passed, kept=decision < departed)
            if decision == self.suspect:
                self.named[decision].add(passed, kept=decision < departed)

    def _move(self, amount: float, account: Account) -> None:
        account.stake += amount
        account.wealth += amount
        self._purse -= amount
