"""Whether evidence can be believed. It counts only if it is fresh, independent and from the real agent.

Every analysis asks here, through `Rollouts`: `undecided` and `without_stale` of each rollout, and `Credibility` of
all of them together. Nothing else may judge that.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from langgraph_multiverse.advice import Advice, advice_of, way_out
from langgraph_multiverse.analysis.rollouts.outcomes import CUT_SHORT, Outcome
from langgraph_multiverse.providers.caching import Receipt
from langgraph_multiverse.records.analysis import Analysis, ModelRole
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import link

A = TypeVar("A", bound=Analysis)

COPIED_SHARE = 0.5
"""Of the answers that repeat another, so many must repeat its id too. Ollama has only 999 ids, so a few will."""
_MODEL_ROLES: dict[ModelRole, str] = {
    "judge": "judged the runs",
    "user": "played the user",
    "simulator": "invented tool results",
}
_NOTHING_HELPS = frozenset({"systematic", "diffuse", "never_likely", "no_fix"})
"""The verdicts that speak of every step of a run, and so need every step to have been redone."""
_GUESSES = ("suspects", "stretch")
_COPIES = (
    "The model's provider, or a proxy before it, answered from a cache: rollouts got copies of one response, which are "
    "one sample however many there are. Turn that cache off for the analysis."
)


def undecided(run: Run) -> Outcome | None:
    """The outcome of a run that no verifier can judge."""
    trust = run.trust
    if trust and trust.undecided:
        # All but a missing user may be mended without a change that the fingerprint would see.
        return Outcome(need=trust.undecided, accident=advice_of(trust.undecided).code != "lacks_user")
    if trust and (name := trust.blocked):
        need: str = Advice(
            f"Rollouts were blocked at {name!r}, which would have run for real. Give it a ",
            way_out("sandbox"),
            ", answer it with ",
            way_out("stub", name=name),
            ", or allow it by name ",
            way_out("in_live_lists"),
            ".",
            code="blocked",
        )
        return Outcome(need=need, blocked=name)
    if trust and trust.out_of_budget:
        return CUT_SHORT
    if trust and trust.live_error:
        need = f"The model's provider failed ({trust.live_error:.200}). Run the analysis again to continue."
        return Outcome(need=need, accident=True)
    if run.status == "stopped":
        return Outcome(need=f"Rollouts were stopped by the policy: {(run.error or '').splitlines()[0]}")
    if run.status == "interrupted":
        need = "Rollouts ended at a question with no recorded answer. Give " + way_out("human") + "."
        return Outcome(need=need)
    return None


def without_stale(outcome: Outcome, run: Run) -> Outcome:
    """Undecided, if the rollout was served a result that may be stale: no real run need ever go that way."""
    if outcome.passed is None or not (run.trust and run.trust.stale_tools):
        return outcome
    name = run.trust.stale_tools[0]
    need = Advice(
        f"Rollouts got the recorded result of {name!r} after an earlier action had changed, so it may be stale. "
        "Give it a ",
        way_out("sandbox"),
        " or a stub, or ",
        way_out("pure_tool", name=name),
        " if its result depends on its arguments alone.",
    )
    return Outcome(need=need, seemed=outcome.passed)


def contradicts_itself(role: str) -> str:
    """The need that a result lists when its verifier has given one run two verdicts."""
    remedy = (
        "Say more exactly what a run must do, use a stronger model, or give a function that checks it."
        if role == "judge"
        else "Make it depend on the run alone. If it asks a model, use temperature 0 or a vote of several answers."
    )
    return f"The {role} contradicts itself: it both passed and failed one and the same run. {remedy}"


class _Responses:
    """Tells copies of one response from a model that honestly repeats itself: a new response has a new id."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._answers: dict[str, set[str]] = defaultdict(set)
        self._cache_hits = 0
        self._lock = threading.Lock()

    def add(self, receipts: Iterable[Receipt]) -> None:
        with self._lock:
            for each in receipts:
                self._counts[each.id, each.answer] += 1
                self._answers[each.id].add(each.answer)
                self._cache_hits += each.is_cache_hit

    @property
    def seem_copied(self) -> bool:
        """Whether the responses so far look as if a cache had served them."""
        # A server that gives one id to different answers says nothing by it.
        with self._lock:
            counts = {key: count for key, count in self._counts.items() if len(self._answers[key[0]]) == 1}
        total = sum(counts.values())
        copies, repeats = total - len(counts), total - len({answer for _, answer in counts})
        return bool(self._cache_hits) or copies > COPIED_SHARE * repeats

    @property
    def are_copied(self) -> bool:
        """Whether that is certain. While all have had one id, a later response may still show otherwise."""
        with self._lock:
            is_plain = self._cache_hits or 1 < len(self._answers) < self._counts.total() // 2
        return bool(is_plain) and self.seem_copied


class Credibility:
    """What one analysis has seen that bears on all of its evidence, and what its result may then say."""

    def __init__(self, role: str) -> None:
        """`role` is what its verifier is called."""
        self._role = role
        self._doubt: str | None = None
        self._verdicts: dict[tuple[str, str, int], bool] = {}
        self._responses = _Responses()
        self._never_redone: list[str] = []

    @property
    def doubt(self) -> str | None:
        """Why none of the evidence can be believed, so that no more should be paid for."""
        return self._doubt or (_COPIES if self._responses.are_copied else None)

    @property
    def is_worth_storing(self) -> bool:
        """Whether later analyses may reuse its outcomes."""
        return not (self._doubt or self._responses.seem_copied)

    def distrust(self, why: str | None) -> None:
        """Withdraw the verdict for this reason, if there is one. The first reason stands."""
        self._doubt = self._doubt or why

    def note_verdict(self, base: Run, run: Run, reference: object, outcome: Outcome) -> None:
        """Distrust a verifier that passes and fails the same run. Runs with one root hash did the very same."""
        # The root hash leaves out the calls of a step that was stopped halfway.
        unhashed = (call.response_hash for step in run.steps if step.status != "completed" for call in step.calls)
        key = base.thread_id, link(run.root_hash, *unhashed), id(reference)
        if outcome.passed is not None and self._verdicts.setdefault(key, outcome.passed) != outcome.passed:
            self.distrust(contradicts_itself(self._role))

    def note_responses(self, receipts: Iterable[Receipt]) -> None:
        """Note what the provider said of one rollout's answers, by which copies are told."""
        self._responses.add(receipts)

    def note_failure(self, run: Run, served_nodes: Sequence[str]) -> None:
        """Note the nodes of a failed run in which its fault could hide from every rollout."""
        self._never_redone += never_redone(run, served_nodes)

    def conclude(self, result: A, outcomes: Sequence[Outcome]) -> A:
        """The result, less what its evidence does not bear out, and saying which of that a model gave."""
        if doubt := self._doubt or (_COPIES if self._responses.seem_copied else None):
            return result.withdrawn(doubt)
        verdict = getattr(result, "verdict", None)
        if self._never_redone and verdict in _NOTHING_HELPS:
            need = served_whole(self._never_redone[0])
            result = _unsettled(result, need, (need, *result.needs))
        elif verdict == "inconclusive" and getattr(result, "suspects", ()) and (accident := _only_accident(outcomes)):
            result = _unsettled(result, Advice("No rollout could be judged. ", accident), result.needs)
        used = {self._role, *(role for outcome in outcomes for role in outcome.model_roles)}
        roles = tuple(role for role in _MODEL_ROLES if role in used)
        said = f" A model {' and '.join(_MODEL_ROLES[role] for role in roles)}." if roles else ""
        return result.model_copy(update={"model_roles": roles, "summary": result.summary + said})


def _only_accident(outcomes: Sequence[Outcome]) -> str | None:
    """What went wrong, if no rollout that asked a model came to an end."""
    if any(outcome.cost.model_calls and not outcome.accident for outcome in outcomes):
        return None
    return next((outcome.need for outcome in outcomes if outcome.accident), None)


def _unsettled(result: A, summary: str, needs: tuple[str, ...]) -> A:
    """The result as `inconclusive`, without its guesses. Unlike `Analysis.withdrawn`, it keeps what was measured."""
    guesses = {name: field.default for name, field in type(result).model_fields.items() if name in _GUESSES}
    return result.model_copy(update={**guesses, "verdict": "inconclusive", "summary": summary, "needs": needs})


def never_redone(run: Run, served_nodes: Sequence[str]) -> list[str]:
    """The nodes that replays serve whole, and that have an output. A decision may be hidden in each."""
    served = (step for step in run.steps if "/".join(step.path) in served_nodes)
    return list(dict.fromkeys(step.node for step in served if step.update or step.error))


def served_whole(node: str) -> str:
    """The need that a result lists for one of `never_redone`."""
    return (
        f"The node {node!r} reaches outside by itself, so every rollout was served its recorded output, and the fault "
        "may lie there. If it asks a model, ask through a LangChain chat model, such as ChatOpenAI; move anything "
        "else into an @effect. Then record the run again."
    )
