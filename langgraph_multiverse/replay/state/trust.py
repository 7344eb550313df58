"""What a replay notes on its way, to say at its end how far it can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from langchain_core.messages import BaseMessage

from langgraph_multiverse.advice import Advice
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.errors import LimitError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.diff import final_state, live_calls
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.providers.prices import usage_of
from langgraph_multiverse.records.run import Cost, Run, Trust
from langgraph_multiverse.values.hashing import digest


@dataclass
class TrustNotes:
    """The parts of a `Trust` that the replay's own record does not show. `Trust` says what each means."""

    served_nodes: list[str] = field(default_factory=list)
    turns_after_divergence: list[int] = field(default_factory=list)
    simulated_turns: list[int] = field(default_factory=list)
    user_cost: Cost = field(default_factory=Cost)
    undecided: str | None = None
    escaped: list[str] = field(default_factory=list)
    blocked: str | None = None
    blocked_call: str | None = None
    live_error: str | None = None
    changed_answers: set[str] = field(default_factory=set)
    """The hashes of the questions that got another answer than in the record."""

    def note_block(self, name: str, place: str | None = None) -> None:
        """Note a tool or node that was refused, and the `place` at which a person could answer for it."""
        self.blocked = self.blocked or name
        self.blocked_call = self.blocked_call or place

    def note_escape(self, what: str) -> None:
        """Note a call that went round the responders."""
        self.escaped.append(what)

    def note_served_node(self, step: TreeStep) -> None:
        """Note a node whose recorded output stood in for its code."""
        self.served_nodes.append("/".join(step.path))

    def note_changed_answer(self, question_hash: str) -> None:
        self.changed_answers.add(question_hash)

    def note_turn_after_divergence(self, number: int) -> None:
        """Note a recorded turn that was fed although the replay had left the record."""
        self.turns_after_divergence.append(number)

    def note_simulated_turn(self, number: int) -> None:
        self.simulated_turns.append(number)

    def note_live_call(self, error: Exception | None) -> None:
        """Note how the latest live call ended. A success clears an earlier error, which the graph got over."""
        self.live_error = None if error is None else f"{type(error).__name__}: {error}"

    def note_user_call(self, reply: BaseMessage) -> None:
        """Add what a simulated user's model cost."""
        self.user_cost += Cost.of_call(usage_of(reply), tokens_of(reply))

    def note_undecided(self, why: str) -> None:
        """Note why the outcome says nothing of the agent. The first reason stands."""
        self.undecided = self.undecided or why

    def trust(self, run: Run, base: BaseRun | None, bindings: Sequence[BoundIntervention], *, ending: Advice) -> Trust:
        """The `Trust` of a finished replay. `base` is None if it was ended early, and so repeats no run."""
        calls = [call for call in run.calls if call.source != "recorded" or call.stale]

        def answered_by(source: str) -> tuple[str, ...]:
            return tuple(call.id for call in calls if call.source == source)

        return Trust(
            faithful=base is not None and not self.escaped and _repeats(run, base),
            live=answered_by("live"),
            stubbed=answered_by("stub"),
            sandboxed=answered_by("sandbox"),
            simulated=answered_by("simulated"),
            stale_tools=tuple(dict.fromkeys(call.name for call in calls if call.stale)),
            fired=tuple(binding.position for binding in bindings if binding.fired),
            unfired=tuple(binding.position for binding in bindings if not binding.fired),
            served_nodes=tuple(dict.fromkeys(self.served_nodes)),
            turns_after_divergence=tuple(dict.fromkeys(self.turns_after_divergence)),
            simulated_turns=tuple(self.simulated_turns),
            user_cost=self.user_cost,
            undecided=self.undecided,
            escaped=tuple(self.escaped),
            blocked=self.blocked,
            blocked_call=self.blocked_call,
            live_error=self.live_error,
            out_of_budget=ending.code == "out_of_budget",
        )


def _repeats(run: Run, base: BaseRun) -> bool:
    """Whether a replay took the base run's steps to the same state, with no live call. The dearest test comes last."""
    if run.root_hash != base.run.root_hash or live_calls(run):
        return False
    if "final_state" not in base.tree.notes:
        base.tree.notes["final_state"] = digest(final_state(base.run.values))
    recorded: str = base.tree.notes["final_state"]
    if digest(final_state(run.values)) == recorded:
        return True
    # A rollout's state has not been through the serializer, which turns the objects in an artifact into dicts.
    try:
        return digest(final_state(base.history.store.freeze(run.values).thaw())) == recorded
    except (TypeError, LimitError):
        return False


def continued(before: Trust | None, now: Trust) -> Trust:
    """The trust of a replay's thread after one more turn, whose own is `now`."""
    if before is None:
        return now
    added = {name: (*getattr(before, name), *getattr(now, name)) for name in ("served_nodes", "escaped")}
    fired = tuple(sorted({*before.fired, *now.fired}))
    unfired = tuple(position for position in before.unfired if position not in fired)
    earlier = {name: getattr(before, name) for name in ("turns_after_divergence", "simulated_turns", "user_cost")}
    return now.model_copy(update={**added, "fired": fired, "unfired": unfired, **earlier})
