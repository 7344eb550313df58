"""The one responder of an import: the source's answers in their order, and an error where it has none."""

from typing import NamedTuple, NoReturn

from langchain_core.messages import AIMessage, BaseMessage
from langgraph.store.base import GetOp, PutOp

from langgraph_multiverse.importing.matching import OrderMatcher
from langgraph_multiverse.importing.source import SourceRecord
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.journal.message_ids import map_messages, map_updates
from langgraph_multiverse.journal.tree import TreeCall, TreeStep
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.memory_store import OverlayStore
from langgraph_multiverse.replay.calls.pending import ModelCall, PendingCall, StoreCall, ToolCall
from langgraph_multiverse.replay.calls.recorded import Recorded
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.calls.sub_agents import enter
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest, plain


class Pairing(NamedTuple):
    """One of today's calls, by its step and label, and the source's call that answered it."""

    step: TreeStep
    label: str
    source: TreeCall


class InOrder(Responder):
    """The responder of an import: it serves what `OrderMatcher` finds, and makes no call of any kind for real.

    A replay's `Recorded` serves a call only if its request is the recorded one. Here the requests are expected to
    differ, so each pairing is kept, for `differences` to compare afterwards.
    """

    def __init__(self, record: SourceRecord) -> None:
        self._record = record
        self._recorded = Recorded()
        self._inspected: set[TreeStep] = set()
        self.pairings: list[Pairing] = []
        self.failed_as_source: list[TreeStep] = []
        """Steps whose call was given the exception that the source has for the step as a whole."""

    def match(self, call: PendingCall) -> None:
        if isinstance(call, ModelCall) and self._record.kind == "messages":
            self._pass_over_canned(call)
        call.recorded = call.running.lookup(call.frame, call.hint)
        if call.recorded:
            self.pairings.append(Pairing(call.running.step, call.frame.label, call.recorded))
            if call.recorded.entry.request_hash != call.frame.request_hash:
                call.replay.leave_record()
            if call.frame.withheld and self._record.kind == "run":
                effect_matching.take_marks(call.frame, call.recorded)
        elif isinstance(call, StoreCall) and not _needs_no_record(call):
            self._refuse(call)

    def respond(self, call: PendingCall) -> Work[Response | None]:
        recorded, is_foreign = call.recorded, self._record.kind != "run"
        if isinstance(call, StoreCall):
            return None
        if isinstance(call, ToolCall) and self._must_enter(call):
            return Response((yield from enter(call)))
        if recorded is None:
            self._refuse(call)
        try:
            if isinstance(call, ToolCall):
                return Response((yield from self._recorded.serve_tool(call, recorded, has_run=is_foreign)))
            return Response((yield from call.serve(recorded, with_inner=not is_foreign)))
        finally:
            # Its hashes follow other rules than today's, so the outcome is recorded anew, without the calls inside.
            if is_foreign:
                call.frame.served = None

    def _must_enter(self, call: ToolCall) -> bool:
        """Whether a tool's own code runs, guarded. A foreign record of a sub-agent or a handoff is too thin to copy."""
        if self._record.kind == "run":
            return False
        if self._record.is_inferred:
            return call.is_transparent and not call.details.arguments
        return call.is_transparent or bool(call.recorded and call.recorded.has_subgraph)

    def _pass_over_canned(self, call: ModelCall) -> None:
        """Use up the source's assistant messages that a node has written by itself, which are no model's answers."""
        replay, turn = call.replay, call.running.step.turn
        with replay.lock:
            silent = [step for step in turn.root.walk() if step.end and not step.calls and not step.scopes]
            for step in (step for step in silent if step not in self._inspected):
                self._inspected.add(step)
                for written in _replies_in(thaw(step.end.update) if step.end else None):
                    waiting = matcher_of(replay).unused(turn.number, "model")
                    if waiting and waiting[0].entry.response_hash == written:
                        replay.matcher.use(waiting[0])

    def _refuse(self, call: PendingCall) -> NoReturn:
        """End a call that the source cannot answer: with its step's error, at the source's end, or as a divergence."""
        replay, step, then = call.replay, call.running.step, call.running.recorded
        call.frame.source = "recorded"
        if self._record.is_inferred and not isinstance(call, StoreCall) and then and then.end and then.end.error:
            self.failed_as_source.append(step)
            raise rebuild(then.end.error)
        last = replay.base_run.tree.turns[-1]
        is_spent = not matcher_of(replay).unused(last.number, "model") and not isinstance(call, StoreCall)
        if last.status == "stopped" and step.turn.number == last.number and is_spent and not (then and then.end):
            replay.halt(Stop(f"{self._record.name} ends here, before {_asked(call)} was answered."))
        replay.diverge(f"{where(step)} made {_asked(call)}, which {self._record.name} has no answer to.")


def matcher_of(replay: ReplayState) -> OrderMatcher:
    """The matcher of an import's replay."""
    assert isinstance(replay.matcher, OrderMatcher)
    return replay.matcher


def where(step: TreeStep) -> str:
    """A step, as an import's error names it."""
    return f"In turn {step.turn.number}, node {'/'.join(step.path)!r}"


def _asked(call: PendingCall) -> str:
    """A call, as an import's error names it."""
    if isinstance(call, ModelCall):
        last = call.messages[-1].text if call.messages else ""
        return f"a model call (its last message: {last[:80]!r})"
    kind = "store read" if isinstance(call, StoreCall) else f"{call.frame.kind} call"
    return f"the {kind} {error_messages.signature(call.name, plain(thaw(call.frame.request[0])))}"


def _needs_no_record(call: StoreCall) -> bool:
    """Whether the overlay alone can answer an operation on the memory store: a write, or a read of one."""
    if isinstance(call.op, GetOp):
        overlays = (each for each in list(call.replay.stand_ins.values()) if isinstance(each, OverlayStore))
        return any((tuple(call.op.namespace), call.op.key) in overlay.written for overlay in overlays)
    return isinstance(call.op, PutOp)


def _replies_in(update: object) -> list[str]:
    """The hashes of the assistant's messages in an update."""
    found: list[str] = []

    def note(message: BaseMessage) -> BaseMessage:
        found.extend([digest(message)] if isinstance(message, AIMessage) else ())
        return message

    map_updates(update, lambda _, value: map_messages(value, note, loose=False))
    return found
