"""One replay under way: its policy, what it has served, and how far it has left the record."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.errors import BlockedCallError, DivergenceError, MultiverseError
from langgraph_multiverse.history.base_run import Source
from langgraph_multiverse.interventions.bound import Aim, Place
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.interventions.states import STATE_KINDS
from langgraph_multiverse.journal.entries import Entry
from langgraph_multiverse.journal.message_ids import IdDealer, messages_in
from langgraph_multiverse.journal.requests import Conversation
from langgraph_multiverse.journal.sinks import Sink
from langgraph_multiverse.journal.state import bare
from langgraph_multiverse.journal.tree import Feed, Tape, TapeCall, TapeStep
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay.guard.patches import ACTIVE, Stopped
from langgraph_multiverse.replay.matcher import Record
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")

SESSION = "__multiverse_session"
"""The `configurable` key under which a graph's nodes and subgraphs find the replay that they run in."""


class Stop(Exception):
    """Raised by a meter to end a replay as `stopped`."""


class Halt(Stopped):
    """Carries the end of a replay out of the graph."""


class Detour(Stopped):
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

    source: Source
    policy: ReplayPolicy
    cut: Cut
    aims: Sequence[Aim] = ()
    branch_id: str | None = None
    strict: bool = False
    """The run itself rather than a branch: it ends where the record ends."""
    keeps_sources: bool = False
    """A rollout is being stored, so served calls keep saying how the rollout came by them."""
    meter: Meter | None = None
    virtual_time: bool = False


@dataclass
class Tally:
    model_calls: int = 0
    tokens: int = 0
    steps: int = 0
    served_nodes: list[str] = field(default_factory=list)
    late_turns: list[int] = field(default_factory=list)
    escaped: list[str] = field(default_factory=list)
    blocked: str | None = None
    live_error: str | None = None


class Session:
    is_real = False
    """Whether this goes on in the real thread, where all that is not served is live."""

    def __init__(self, plan: Plan, sink: Sink, prefix: Sequence[Entry] = ()) -> None:
        self.plan = plan
        self.source = plan.source
        self.policy = plan.policy
        self.sink = sink
        self.own = Tape(prefix)
        self.record = Record(plan.source, plan.cut)
        skipped = Cut(plan.source.tape, self.own_length()) if prefix and any(a.earlier for a in plan.aims) else None
        self.aims = [aim.for_replay(skipped) for aim in plan.aims]
        self.new_aims = [aim for aim in self.aims if not aim.inherited]
        self.edits_state = any(isinstance(aim.intervention, STATE_KINDS) for aim in self.aims)
        self.dealer = IdDealer(plan.source.ids)
        self.conversations: dict[tuple[str, ...], Conversation] = {}
        self.lock = threading.RLock()
        self.tally = Tally()
        self.diverged = False
        self.ending: MultiverseError | Stop | None = None
        self.feed: Feed | None = None
        """The recorded feed that is being played."""
        self.cut_off: Feed | None = None
        """That feed, once the replay has come to where a crash or a cancellation ended it."""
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
        self.dealer.taken.update(message.id for message in messages_in(values) if message.id)

    def own_length(self) -> int:
        return sum(1 + sum(step.is_shown for step in feed.root.walk()) for feed in self.own.feeds)

    def place(self, step: TapeStep, moment: Any, kind: str | None = None, call: TapeCall | None = None) -> Place:
        return Place(moment, step.address, step.path, step.feed.turn, kind, call.label if call else None, self.diverged)

    def where(self, step: TapeStep) -> str:
        recorded = self.record.counterpart(step)
        with self.lock:
            index = recorded.index if recorded else self.own_length() - 1
        return f"step {index} ({'/'.join(step.path)})"

    def holds(self, place: Place) -> bool:
        """Whether a model call stays as recorded even under `resample`, because its answer is what gets patched."""
        return any(aim.patches_answer_at(place) for aim in self.new_aims)

    def halt(self, ending: MultiverseError | Stop) -> NoReturn:
        with self.lock:
            self.ending = self.ending or ending
        raise Halt

    def block(self, name: str, message: str) -> NoReturn:
        self.tally.blocked = self.tally.blocked or name
        self.halt(BlockedCallError(message))

    def diverge(self, message: str) -> NoReturn:
        self.halt(DivergenceError(message))

    def check(self) -> None:
        """End the replay if it has been halted, whatever became of that exception in the graph's own code."""
        if self.ending is not None:
            raise Halt

    def note_miss(self, step: TapeStep, what: str, policy: ReplayPolicy) -> None:
        self.diverged = True
        if policy.drift == "stop":
            self.halt(Stop(f'{self.where(step)} left the record by calling {what}, and the policy has drift="stop".'))

    def count_step(self) -> None:
        with self.lock:
            self.tally.steps += 1
            if (limit := self.policy.max_steps) is not None and self.tally.steps > limit:
                self.halt(Stop(f"The replay reached its limit of {limit} steps after the fork point (max_steps)."))

    def permitted(self, work: Callable[[], Work[T]]) -> Work[T]:
        """Run a live call past the guard."""
        self.check()
        return (yield from self.in_permit(work))

    def in_permit(self, work: Callable[[], Work[T]]) -> Work[T]:
        token = ACTIVE.set(Permit(self))
        try:
            return (yield from work())
        finally:
            ACTIVE.reset(token)

    def live_model(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        policy, tally = self.policy, self.tally
        with self.lock:
            if policy.max_model_calls is not None and tally.model_calls >= policy.max_model_calls:
                self.halt(
                    Stop(
                        f"The replay reached its limit of {policy.max_model_calls} live model calls (max_model_calls)."
                    )
                )
            if policy.max_tokens is not None and tally.tokens >= policy.max_tokens:
                self.halt(
                    Stop(f"The replay has used {tally.tokens} tokens; its limit is {policy.max_tokens} (max_tokens).")
                )
            tally.model_calls += 1
        meter = self.plan.meter
        try:
            result = yield from self.permitted((lambda: meter.call(attempt, request, reply)) if meter else attempt)
        except Stop as stop:
            self.halt(stop)
        except Exception as error:
            tally.live_error = f"{type(error).__name__}: {error}"
            raise
        with self.lock:
            tally.live_error = None
            tally.tokens += tokens_of(reply(result))
        return result

    def trust(self, run: Run) -> Trust:
        tally, calls = self.tally, [call for call in run.calls if call.source != "recorded" or call.stale]
        by_source = {
            source: tuple(call.id for call in calls if call.source == source)
            for source in ("live", "stub", "simulated")
        }
        return Trust(
            faithful=run.root_hash == self.source.run.root_hash and not tally.escaped and self.ending is None,
            live=by_source["live"],
            stubbed=by_source["stub"],
            simulated=by_source["simulated"],
            stale_tools=tuple(dict.fromkeys(call.name for call in calls if call.stale)),
            fired=tuple(aim.position for aim in self.new_aims if aim.fired),
            unfired=tuple(aim.position for aim in self.new_aims if not aim.fired),
            served_nodes=tuple(dict.fromkeys(tally.served_nodes)),
            turns_after_divergence=tuple(dict.fromkeys(tally.late_turns)),
            escaped=tuple(tally.escaped),
            blocked=tally.blocked,
            live_error=tally.live_error,
        )


class Permit:
    """What the guard asks during a live call that the policy allows."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def outbound(self, action: str) -> None:
        """Anything goes."""
