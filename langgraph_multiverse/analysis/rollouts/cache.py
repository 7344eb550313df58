"""The outcomes that are stored with a thread, and the checks that they still describe the agent.

A fingerprint cannot see a new model behind an old name, or a file that the verifier reads. So stored outcomes are
handed out only beside new ones that agree with them.
"""

import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from langgraph_multiverse.analysis.rollouts.outcomes import Outcome
from langgraph_multiverse.analysis.stats.statistics import odds_of_change, tally
from langgraph_multiverse.records.advised import restored, with_advice
from langgraph_multiverse.store.store import Store

DOCUMENT = "rollouts"
"""The kind of document that the store keeps outcomes under."""
FLUSH_SECONDS = 1.0
"""New outcomes are written about this often, so that a process which is killed loses few."""
LIFETIME_SECONDS = 7 * 24 * 3600
"""Outcomes older than a week are thrown away, since the model behind a name may have changed."""
DOUBTFUL, OUTDATED = 1.5, 20
"""Odds that an arm has changed, at which its stored outcomes are held back, and at which all are thrown away."""

Models = Iterable[tuple[str, str]]
"""The names by which models were called, each with a name that its provider answered with."""


@dataclass
class _ArmOutcomes:
    """One arm's outcomes: those that earlier analyses stored, and those that this one has drawn."""

    old: list[Outcome] = field(default_factory=list)
    models: set[tuple[str, str]] = field(default_factory=set)
    """Those that had answered when the old outcomes were stored."""
    reused: int = 0
    new: list[Outcome] = field(default_factory=list)
    again: list[Outcome] = field(default_factory=list)
    """New ones, for an analysis that has started over."""

    @property
    def odds(self) -> float:
        """The odds that the arm now ends otherwise than it did."""
        return odds_of_change(*(tally(outcome.passed for outcome in each) for each in (self.old, self.new)))


class RolloutCache:
    """One thread's stored outcomes, by arm, so that an analysis need not pay for them again."""

    def __init__(self, store: Store, thread_id: str, *, reuse: bool) -> None:
        self._store = store
        self._thread_id = thread_id
        self._arms: dict[str, _ArmOutcomes] = defaultdict(_ArmOutcomes)
        self._kept: dict[str, str] = {}
        self._documents: list[str] = []
        self._written: list[str] = []
        self._counts: Counter[str] = Counter()
        self._unsaved: list[tuple[str, dict[str, Any]]] = []
        self._saved_at = time.monotonic()
        for document in filter(None, store.documents(DOCUMENT, thread_id)):
            if reuse and time.time() - document["time"] < LIFETIME_SECONDS:
                self._read(document)
            else:
                self._erase(document["id"])
        # In the order of their ends, the first few would be the quick ones.
        for arm in self._arms.values():
            arm.old.sort(key=lambda outcome: outcome.started)

    def left(self, key: str) -> int:
        """How many outcomes of the arm could still be taken, if new ones go on agreeing with them."""
        arm = self._arms[key]
        return len(arm.old) - arm.reused if arm.old and arm.odds < DOUBTFUL else 0

    def take(self, key: str) -> tuple[Outcome, bool] | None:
        """An outcome that need not be paid for, and whether an earlier analysis drew it.

        n new outcomes vouch for n² stored ones, in the whole thread and, after its first, in each arm.
        """
        arm = self._arms[key]
        if arm.again:
            return arm.again.pop(0), False
        if arm.reused > len(arm.new) ** 2 or self._counts["reused"] >= self._counts["new"] ** 2 or not self.left(key):
            return None
        arm.reused += 1
        self._counts["reused"] += 1
        return arm.old[arm.reused - 1], True

    def add(self, key: str, outcome: Outcome) -> None:
        """Note a new outcome of the arm, to be stored by `save`. An accident is left out."""
        if not outcome.accident:
            self._arms[key].new.append(outcome.model_copy(update={"run": None}))
            self._counts["new"] += 1
            self._unsaved.append((key, with_advice(outcome, exclude_defaults=True)))

    def is_outdated(self, key: str, models: Models) -> bool:
        """Whether the arm now ends otherwise than it did, or a provider now names another model."""
        arm = self._arms[key]
        if not arm.old:
            return False
        asked = {name for name, _ in arm.models}
        return arm.odds >= OUTDATED or any(pair[0] in asked and pair not in arm.models for pair in models)

    def start_over(self, *, outdated: bool) -> None:
        """Hand out this analysis's outcomes again, and none of earlier ones. If outdated, those are thrown away."""
        if outdated:
            self._kept.clear()
            for name in self._documents:
                self._erase(name)
        for arm in self._arms.values():
            arm.old, arm.again = [], sorted(arm.new, key=lambda outcome: outcome.started)

    def kept(self, key: str) -> str | None:
        """The thread in which a rollout was kept."""
        return self._kept.get(key)

    def keep(self, key: str, thread_id: str) -> None:
        """Note the thread in which a rollout was kept, to be stored by `save`."""
        self._kept[key] = thread_id
        self._unsaved.append((key, {"kept": thread_id}))

    @property
    def due(self) -> bool:
        """Whether it is time to `save`."""
        return bool(self._unsaved) and time.monotonic() - self._saved_at > FLUSH_SECONDS

    def save(self, models: Models) -> None:
        """Store what is new as one document, with the models that have answered so far."""
        rows, self._unsaved, self._saved_at = self._unsaved, [], time.monotonic()
        if rows:
            name = uuid.uuid4().hex
            document = {"id": name, "time": time.time(), "models": sorted(models), "rows": rows}
            self._store.put_document(DOCUMENT, name, self._thread_id, document)
            self._written.append(name)

    def retract(self) -> None:
        """Take back what this analysis has stored: it turned out to be no evidence."""
        while self._written:
            self._erase(self._written.pop())

    def _read(self, document: dict[str, Any]) -> None:
        self._documents.append(document["id"])
        for key, row in document["rows"]:
            if "kept" in row:
                self._kept[key] = row["kept"]
            else:
                self._arms[key].old.append(Outcome.model_validate(restored(row)))
                self._arms[key].models.update(map(tuple, document["models"]))

    def _erase(self, name: str) -> None:
        self._store.put_document(DOCUMENT, name, self._thread_id, {})
