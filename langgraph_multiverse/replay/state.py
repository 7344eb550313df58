"""One replay under way: its policy, what it has served, and how far it has left the record."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from langgraph_multiverse.advice import advice_of
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.errors import BlockedCallError, DivergenceError, MultiverseError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.bound import BoundIntervention, Location
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.interventions.states import STATE_KINDS
from langgraph_multiverse.journal.entries import Entry
from langgraph_multiverse.journal.message_ids import IdAssigner, messages_in
from langgraph_multiverse.journal.requests import Conversation
from langgraph_multiverse.journal.sinks import Sink
from langgraph_multiverse.journal.state import bare
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay.guard.scope import SCOPE, Action, Stopped
from langgraph_multiverse.replay.matcher import CallMatcher
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")

REPLAY_KEY = "__multiverse_session"
"""The `configurable` key under which a graph's nodes and subgraphs find the replay that they run in."""


class Stop(Exception):
    """Raised by a meter to end a replay as `stopped`."""


class Halt(Stopped):
    """Carries the end of a replay out of the graph."""


class NodeStopped(Stopped):
    """Leaves a node's code just before it reaches outside."""


class LiveRequest(NamedTuple):
    """What a model is about to be sent, for a meter to weigh."""

    model: Any
    messages: Any
    options: Mapping[str, Any]


class Meter(Protocol):
    def call(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]: ...


@dataclass
class Plan:
    """What to replay, and how."""

    base_run: BaseRun
    policy: ReplayPolicy
    fork_point: ForkPoint
    bindings: Sequence[BoundIntervention] = ()
    branch_id: str | None = None
    strict: bool = False
    """The run itself rather than a branch: it ends where the record ends."""
    keeps_sources: bool = False
    """A rollout is being stored, so served calls keep saying how the rollout came by them."""
    meter: Meter | None = None
    virtual_time: bool = False


@dataclass
class ReplayCounts:
    model_calls: int = 0
    tokens: int = 0
    steps: int = 0
    served_nodes: list[str] = field(default_factory=list)
    late_turns: list[int] = field(default_factory=list)
    escaped: list[str] = field(default_factory=list)
    blocked: str | None = None
    live_error: str | None = None


class ReplayState:
    is_real = False
    """Whether this goes on in the real thread, where all that is not served is live."""

    def __init__(self, plan: Plan, sink: Sink, prefix: Sequence[Entry] = ()) -> None:
        self.plan = plan
        self.base_run = plan.base_run
        self.policy = plan.policy
        self.sink = sink
        self.own = RunTree(prefix)
        self.matcher = CallMatcher(plan.base_run, plan.fork_point)
        skipped = (
            ForkPoint(plan.base_run.tree, self.own_length())
            if prefix and any(a.earlier for a in plan.bindings)
            else None
        )
        self.bindings = [binding.for_replay(skipped) for binding in plan.bindings]
        self.new_bindings = [binding for binding in self.bindings if not binding.inherited]
        self.edits_state = any(isinstance(binding.intervention, STATE_KINDS) for binding in self.bindings)
        self.id_assigner = IdAssigner(plan.base_run.ids)
        self.conversations: dict[tuple[str, ...], Conversation] = {}
        self.lock = threading.RLock()
        self.counts = ReplayCounts()
        self.diverged = False
        self.ending: MultiverseError | Stop | None = None
        self.turn: Turn | None = None
        """The recorded turn that is being played."""
        self.cut_off: Turn | None = None
        """That turn, once the replay has come to where a crash or a cancellation ended it."""
        self.loop: Any = None
        self.ends_in_memory = False
        """Whether the turn under way is a rollout's last, whose final checkpoint nothing would read."""
        self.durability_of_subgraphs = "async"
        self.on_superstep: Callable[[Any], None] | None = None
        self.nodes: dict[str, Any] = {}
        """By checkpoint namespace, the nodes of the graph that runs there."""
        self.fields: dict[str, dict[str, Any]] = {}
        """By namespace, the types of that graph's state."""
        self.stop_at: int | None = None
        """For a start in mid-turn: the superstep at which the turn's recursion limit runs out."""
        self.patches: dict[tuple[str, int], dict[str, Any]] = {}
        """State patches by namespace and superstep. One that is run again after an interrupt needs them again."""
        self.asked: dict[tuple[Any, ...], list[Any]] = {}
        """The questions that a served tool has raised so far."""
        self.failing: set[str] = set()
        """The addresses of steps that have failed as they did in the base run, and may not have ended yet."""
        self.changed_answers: set[str] = set()
        self.store_view: Any = None
        self.stand_ins: dict[int, Any] = {}
        """For the savers and stores of graphs that nodes run on threads of their own, by the real one's `id`."""
        self.clock: tuple[float, float] | None = None
        """The last recorded time that was served, and the monotonic time then."""
        self.is_over = False

    def take_ids(self, checkpoint: Any) -> None:
        """Note the message ids that the state holds when the replay starts."""
        values = [bare(value) for value in checkpoint["channel_values"].values()] if checkpoint else []
        self.id_assigner.taken.update(message.id for message in messages_in(values) if message.id)

    def own_length(self) -> int:
        return sum(1 + sum(step.is_shown for step in turn.root.walk()) for turn in self.own.turns)

    def location(self, step: TreeStep, moment: Any, kind: str | None = None, call: TreeCall | None = None) -> Location:
        return Location(
            moment, step.address, step.path, step.turn.number, kind, call.label if call else None, self.diverged
        )

    def where(self, step: TreeStep) -> str:
        recorded = self.matcher.counterpart(step)
        with self.lock:
            index = recorded.index if recorded else self.own_length() - 1
        return f"step {index} ({'/'.join(step.path)})"

    def holds(self, location: Location) -> bool:
        """Whether a model call stays as recorded even under `resample`, because its answer is what gets patched."""
        return any(binding.patches_answer_at(location) for binding in self.new_bindings)

    def halt(self, ending: MultiverseError | Stop) -> NoReturn:
        with self.lock:
            self.ending = self.ending or ending
        raise Halt

    def block(self, name: str, message: str) -> NoReturn:
        self.counts.blocked = self.counts.blocked or name
        self.halt(BlockedCallError(message))

    def diverge(self, message: str) -> NoReturn:
        self.halt(DivergenceError(message))

    def refuse_handler(self, action: Action) -> None:
        if action.by_handler and not self.is_real:
            # An ordinary error, which LangChain logs: a handler only watches, so the replay goes on without it.
            raise BlockedCallError(f"A replay does not let a callback handler make {action} again.")

    def check(self) -> None:
        """End the replay if it has been halted, whatever became of that exception in the graph's own code."""
        if self.ending is not None:
            raise Halt

    def note_miss(self, step: TreeStep, what: str, policy: ReplayPolicy) -> None:
        self.diverged = True
        if policy.drift == "stop":
            self.halt(Stop(f'{self.where(step)} left the record by calling {what}, and the policy has drift="stop".'))

    def count_step(self) -> None:
        with self.lock:
            self.counts.steps += 1
            if (limit := self.policy.max_steps) is not None and self.counts.steps > limit:
                self.halt(Stop(f"The replay reached its limit of {limit} steps after the fork point (max_steps)."))

    def permitted(self, work: Callable[[], Work[T]]) -> Work[T]:
        """Run a live call past the guard."""
        self.check()
        return (yield from self.in_permit(work))

    def in_permit(self, work: Callable[[], Work[T]]) -> Work[T]:
        token = SCOPE.set(Permit(self))
        try:
            return (yield from work())
        finally:
            SCOPE.reset(token)

    def live_model(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        policy, counts = self.policy, self.counts
        with self.lock:
            if policy.max_model_calls is not None and counts.model_calls >= policy.max_model_calls:
                self.halt(
                    Stop(
                        f"The replay reached its limit of {policy.max_model_calls} live model calls (max_model_calls)."
                    )
                )
            if policy.max_tokens is not None and counts.tokens >= policy.max_tokens:
                self.halt(
                    Stop(f"The replay has used {counts.tokens} tokens; its limit is {policy.max_tokens} (max_tokens).")
                )
            counts.model_calls += 1
        meter = self.plan.meter
        try:
            result = yield from self.permitted((lambda: meter.call(attempt, request, reply)) if meter else attempt)
        except Stop as stop:
            self.halt(stop)
        except Exception as error:
            counts.live_error = f"{type(error).__name__}: {error}"
            raise
        with self.lock:
            counts.live_error = None
            counts.tokens += tokens_of(reply(result))
        return result

    def trust(self, run: Run) -> Trust:
        counts, calls = self.counts, [call for call in run.calls if call.source != "recorded" or call.stale]
        by_source = {
            source: tuple(call.id for call in calls if call.source == source)
            for source in ("live", "stub", "simulated")
        }
        return Trust(
            faithful=run.root_hash == self.base_run.run.root_hash and not counts.escaped and self.ending is None,
            live=by_source["live"],
            stubbed=by_source["stub"],
            simulated=by_source["simulated"],
            stale_tools=tuple(dict.fromkeys(call.name for call in calls if call.stale)),
            fired=tuple(binding.position for binding in self.new_bindings if binding.fired),
            unfired=tuple(binding.position for binding in self.new_bindings if not binding.fired),
            served_nodes=tuple(dict.fromkeys(counts.served_nodes)),
            turns_after_divergence=tuple(dict.fromkeys(counts.late_turns)),
            escaped=tuple(counts.escaped),
            blocked=counts.blocked,
            live_error=counts.live_error,
            out_of_budget=advice_of(self.ending or "").code == "out_of_budget",
        )


class Permit:
    """What the guard asks during a live call that the policy allows."""

    def __init__(self, replay: ReplayState) -> None:
        self.replay = replay

    def outbound(self, action: Action) -> None:
        self.replay.refuse_handler(action)
