"""One replay under way: what it has recorded so far, and how far it has left the record."""

import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Literal, NoReturn

from langgraph_multiverse.advice import advice_of
from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.errors import BlockedCallError, DivergenceError, MultiverseError, ReplayError
from langgraph_multiverse.history.runs import REPLAY_MARK
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.entries import Entry
from langgraph_multiverse.journal.message_ids import IdAssigner
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Trust
from langgraph_multiverse.replay.guard.scope import Stopped
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.state.clock import ReplayClock
from langgraph_multiverse.replay.state.finishing_order import FinishingOrder
from langgraph_multiverse.replay.state.invocation import Invocation, TurnInput
from langgraph_multiverse.replay.state.limits import Limits, Stop
from langgraph_multiverse.replay.state.state_patches import StatePatches
from langgraph_multiverse.replay.state.trust import TrustNotes

SuperstepHook = Callable[["ReplayState", Loop], None]
"""Called before each superstep of the top-level graph."""


class Halt(Stopped):
    """Carries the end of a replay out of the graph."""


class ReplayState:
    """What the hooks, the responders and the turn source of one replay share.

    The graph's steps run in several threads or tasks, and all of them report here. Whoever reads or changes `tree`
    or `matcher` holds `lock`.

    A replay ends early through `halt`. That notes the `ending` and raises `Halt`, which is no `Exception`, so that the
    graph's retries and fallbacks let it pass. Code that swallows it anyway is stopped again at the next `check`.
    """

    def __init__(
        self, plan: Plan, thread_id: str, prefix: Sequence[Entry] = (), on_superstep: SuperstepHook | None = None
    ) -> None:
        """`prefix` holds the entries of the steps that it starts after."""
        self.plan = plan
        self.id = thread_id if not plan.is_rollout else f"{thread_id}{REPLAY_MARK}{secrets.token_hex(5)}"
        self.base_run = plan.base_run
        self.policy = plan.policy
        self.on_superstep = on_superstep
        self.lock = threading.RLock()
        self.tree = RunTree(prefix)
        """Its own record."""
        self.matcher = plan.matcher(plan.base_run, plan.fork_point)
        counts_earlier = prefix and any(binding.earlier for binding in plan.bindings)
        skipped = ForkPoint(plan.base_run.tree, self._length()) if counts_earlier else None
        self.bindings = [binding.for_replay(skipped) for binding in plan.bindings]
        self.new_bindings = [binding for binding in self.bindings if not binding.inherited]
        """Those that did not shape the record already."""
        self.state_patches = StatePatches(self.bindings)
        self.id_assigner = IdAssigner(plan.base_run.ids)
        self.limits = Limits(plan.policy)
        self.clock = ReplayClock()
        self.order = FinishingOrder(plan.base_run.tree, lambda: self.diverged or self.ending is not None)
        self.notes = TrustNotes()
        self.stand_ins: dict[int, object] = {}
        """What takes the place of each real memory store and checkpointer, by the real one's `id`."""
        self.invocation = Invocation(TurnInput(None))
        """The latest invocation of the graph."""
        self.diverged = plan.goes_on
        self.ending: MultiverseError | Stop | None = None
        self.is_over = False
        if plan.goes_on:
            self.id_assigner.stop()
            self.matcher.note_other_action()

    @property
    def loop(self) -> Loop | None:
        """The top-level graph, as its latest invocation left it."""
        return self.invocation.top

    @property
    def latest_turn(self) -> Turn | None:
        """The last turn of its own record, once it has one."""
        return self.tree.turns[-1] if self.tree.turns else None

    def stand_in_for(self, real: object, make: Callable[[], object]) -> object:
        """What takes the place of a real memory store or checkpointer. The first to ask has it made."""
        with self.lock:
            if id(real) not in self.stand_ins:
                self.stand_ins[id(real)] = make()
            return self.stand_ins[id(real)]

    def begin(self, invocation: Invocation) -> None:
        """Take up the next invocation of the graph."""
        self.invocation = invocation

    def finish(self) -> None:
        """Note that the driver has returned, though threads that nodes began may live on."""
        self.is_over = True

    def leave_record(self) -> None:
        """Note that something has come out otherwise than in the base run. There is no way back."""
        self.diverged = True

    def note_miss(self, step: TreeStep, what: str, policy: ReplayPolicy) -> None:
        """Note a call that is not on record, and halt if the policy stops at drift."""
        self.leave_record()
        if policy.drift == "stop":
            self.halt(Stop(f'{self.where(step)} left the record by calling {what}, and the policy has drift="stop".'))

    def location(
        self,
        step: TreeStep,
        moment: Literal["start", "call", "end"],
        kind: str | None = None,
        call: TreeCall | None = None,
    ) -> Location:
        """A moment of one of its steps, as interventions' targets are compared with it."""
        label = call.label if call else None
        return Location(moment, step.address, step.path, step.turn.number, kind, label, self.diverged)

    def where(self, step: TreeStep) -> str:
        """A step, as an error names it."""
        recorded = self.matcher.counterpart(step)
        with self.lock:
            index = recorded.index if recorded else self._length() - 1
        return f"step {index} ({'/'.join(step.path)})"

    def end(self, ending: MultiverseError | Stop) -> None:
        """Note why it cannot go on. The first reason stands."""
        with self.lock:
            self.ending = self.ending or ending

    def undecide(self, why: str, *, otherwise: MultiverseError | Stop | None = None) -> None:
        """Note that its end will say nothing of the agent. That ends a rollout, and any other replay by `otherwise`."""
        self.notes.note_undecided(why)
        if ending := Stop(why) if self.plan.is_rollout else otherwise:
            self.end(ending)

    def halt(self, ending: MultiverseError | Stop) -> NoReturn:
        """End the replay, and leave the graph's code at once."""
        self.end(ending)
        raise Halt

    def block(self, name: str, message: str, *, place: str | None = None) -> NoReturn:
        """Halt with a `BlockedCallError` for a tool or node. `place` is where a typed answer could take its part."""
        with self.lock:  # Of calls that are blocked side by side, the error and the place must be of one.
            self.notes.note_block(name, place if self.ending is None else None)
            self.halt(BlockedCallError(message))

    def diverge(self, message: str) -> NoReturn:
        """Halt with a `DivergenceError`."""
        self.halt(DivergenceError(message))

    def check(self) -> None:
        """End the replay if it has been halted, whatever became of that exception in the graph's own code."""
        if self.ending is not None:
            raise Halt

    def raise_ending(self, run: Run) -> None:
        """Raise the error that ended it, if one did. `run` is the part that did run."""
        if isinstance(self.ending, ReplayError):
            self.ending.run = run
        if isinstance(self.ending, MultiverseError):
            raise self.ending

    def trust(self, run: Run) -> Trust:
        """How far `run`, which was built from this replay's record, can be trusted."""
        base = self.base_run if self.ending is None else None
        return self.notes.trust(run, base, self.new_bindings, ending=advice_of(self.ending or ""))

    def _length(self) -> int:
        """How many steps it has so far, as a `Run` numbers them."""
        return sum(1 + sum(step.is_shown for step in turn.root.walk()) for turn in self.tree.turns)
