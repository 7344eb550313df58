"""Serving calls from the base run's record, where its answers can still be believed."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.types import interrupt

from langgraph_multiverse.compat.graphs import current_task_writes
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.message_ids import map_own_result
from langgraph_multiverse.journal.requests import plain_request
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.records.interventions import RetrievalSubstitution
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.effect_matching import Gap
from langgraph_multiverse.replay.calls.pending import ModelCall, PendingCall, RetrieverCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest

_NOT_ON_RECORD = "which is not in the record"


class Recorded(Responder):
    """Serves each recorded call at most once, and notes where the replay leaves the record.

    A model or a retriever that is asked the same gives the same. A tool may not: it can read state that has changed,
    or a world that the replay's other actions have. So a tool's result is passed over where that is known, and where
    it is only possible and another responder has been given for that tool. Otherwise it is served and marked stale.
    """

    def __init__(self) -> None:
        self._asked: dict[tuple[Any, ...], list[Any]] = {}
        """The questions that each served tool has raised so far."""

    def match(self, call: PendingCall) -> None:
        """Take the unused recorded call with the same request, unless the call is to be made anew."""
        if isinstance(call, ModelCall) and _is_resampled(call):
            return
        if isinstance(call, ToolCall) and call.frame.withheld:
            _match_effect(call)
            return
        call.recorded = call.running.lookup(call.frame, call.hint)
        if isinstance(call, RetrieverCall) and call.recorded and _must_retrieve_again(call, call.recorded):
            call.recorded = None

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if isinstance(call, ToolCall):
            return (yield from self._respond_to_tool(call))
        if call.recorded:
            return Response((yield from call.serve(call.recorded)))
        _note_miss(call)
        return None

    def serve_tool(
        self, call: ToolCall, recorded: TreeCall, *, is_repeat: bool = False, has_run: bool = False
    ) -> Work[Any]:
        """A tool's recorded result, with the channel writes and the questions that went with it.

        A repeat is served to another call too. If the tool's code `has_run`, it has done all else by itself.
        """
        extra = recorded.entry.extra or {}
        result = yield from call.running.serve(call.frame, recorded, with_inner=not has_run)
        if "writes" in extra and not has_run:
            current_task_writes().extend(map(tuple, extra["writes"].thaw()))
        call.running.pass_on(extra.get("questions", ()), recorded.nested_steps())
        self._ask_again(_identity(call), extra.get("questions", ()))
        if recorded.entry.tool_call_id != call.details.tool_call_id or is_repeat:
            call.frame.served = None
            result = _rebind(result, call.details.tool_call_id)
        if extra.get("raised"):
            raise ParentCommand(result)
        return result

    def _respond_to_tool(self, call: ToolCall) -> Work[Response | None]:
        """Serve a tool's call, or leave in `call.obstacle` why not for the responders that follow."""
        replay, policy = call.replay, call.policy
        is_pure = call.name in policy.pure_tools
        if is_repeat := call.recorded is None and is_pure:
            call.recorded = effect_matching.any_like(replay.base_run, call.frame)
        if (recorded := call.recorded) is None:
            call.obstacle = call.obstacle or _NOT_ON_RECORD
            call.running.note_other_call()
            replay.note_miss(call.running.step, error_messages.signature(call.name, call.details.arguments), policy)
            return None
        call.obstacle = self._obstacle(call, recorded)
        if call.obstacle is None:
            is_stale = not is_pure and replay.diverged and _is_stale(call, recorded)
            is_doubtful = not is_pure and call.is_doubtful
            has_other = call.name in policy.stubs or call.name in policy.live_tools or policy.simulator is not None
            if not (has_other and (is_stale or (is_doubtful and replay.diverged))):
                call.frame.extra.update({"stale": True} if is_stale or is_doubtful else {})
                return Response((yield from self.serve_tool(call, recorded, is_repeat=is_repeat)))
        call.running.note_other_call()
        return None

    def _obstacle(self, call: ToolCall, recorded: TreeCall) -> str | None:
        """Why a recorded call with these very arguments cannot be served."""
        running, replay, identity = call.running, call.replay, _identity(call)
        if any(digest(question) in replay.notes.changed_answers for question in self._asked.get(identity, ())):
            return "whose question got another answer than in the record"
        interrupted = identity in self._asked or "questions" in (recorded.entry.extra or {})
        if interrupted and recorded.has_subgraph and not replay.plan.strict:
            # Served, a sub-agent leaves no checkpoint for a later attempt to go on from.
            self._asked.setdefault(identity, [])
            return "whose sub-agent was interrupted"
        if replay.matcher.is_kept(recorded):
            return None
        fields = call.visible_state.fields
        if fields != frozenset() and not running.has_same_state(recorded.step, fields):
            return "which is given state that differs from the record"
        if recorded.has_subgraph and (call.policy.models == "resample" or replay.plan.fork_point.lies_within(recorded)):
            return "whose sub-agent is to be run again"
        if running.is_reached(recorded.nested_calls(), recorded.nested_steps()):
            return "inside which an intervention is aimed"
        return None

    def _ask_again(self, asker: tuple[Any, ...], questions: Sequence[Any]) -> None:
        """Raise the question that a served tool raised, if it did."""
        # LangGraph matches answers to a task's questions by position, so the answered ones come first.
        for question in self._asked.get(asker, ()):
            with suppress(GraphInterrupt):  # A tool beside it took the answer first, but the record says who got it.
                interrupt(question)
        if questions:
            self._asked.setdefault(asker, []).append(questions[0][1].thaw())
            while True:
                interrupt(questions[0][1].thaw())
        self._asked.pop(asker, None)


def _is_resampled(call: ModelCall) -> bool:
    """Whether a model is to be asked again, though its answer may be on record."""
    replay = call.replay
    if call.policy.models != "resample" or call.running.is_kept or (call.hint and replay.matcher.is_kept(call.hint)):
        return False
    # An answer that is to be patched stays as recorded, or the patch would change something else.
    return not any(binding.patches_answer_at(call.location) for binding in replay.new_bindings)


def _must_retrieve_again(call: RetrieverCall, recorded: TreeCall) -> bool:
    """Whether a retriever's recorded documents are void although its query is the same."""
    if call.replay.matcher.is_kept(recorded):
        return False
    # Its options count as changed once the node's input has.
    changed = call.has_options and call.policy.models != "recorded" and not call.running.has_same_input()
    return changed or call.running.is_reached(recorded.nested_calls(), but=RetrievalSubstitution)


def _match_effect(call: ToolCall) -> None:
    """Match an effect whose arguments are partly withheld from the record, and note any doubt about those."""
    running = call.running
    with call.replay.lock:
        if (found := running.lookup(call.frame, call.hint)) is None:
            return
        as_recorded = running.on_record and running.has_same_input() and found.step is running.recorded
        found, gap, name = effect_matching.closest(running, call.frame, found, in_its_step=as_recorded)
        # Given the same input, the same code makes the same call, so what differs is this process's set-up.
        if gap >= Gap.CHOICE and not as_recorded:
            running.release(found)
            call.obstacle = f"whose `{name}` is not the recorded call's"
            return
    effect_matching.take_marks(call.frame, found)
    call.recorded, call.is_doubtful = found, gap >= (Gap.CHOICE if as_recorded else Gap.DOUBT)


def _note_miss(call: PendingCall) -> None:
    """Note a model's or a retriever's call that is not served. A replay that makes no live call ends here."""
    frame, hint, policy = call.frame, call.hint, call.policy
    is_model = isinstance(call, ModelCall)
    if policy.models == "recorded":
        asked = CallEntry(b"", 0, 0, frame.kind, frame.name, 0.0, 0.0, frame.request_hash, "", frame.request)
        then, now = plain_request(hint.entry) if hint else None, plain_request(asked)
        call.replay.diverge(error_messages.diverged(call.where, "the model" if is_model else call.name, then, now))
    if not (is_model and policy.models == "resample" and hint and hint.entry.request_hash == frame.request_hash):
        what = "the model with a new request" if is_model else f"{call.name} with a new query"
        call.replay.note_miss(call.running.step, what, policy)


def _is_stale(call: ToolCall, recorded: TreeCall) -> bool:
    """Whether a tool might answer otherwise by now, because the replay has acted otherwise or patched the state."""
    replay = call.replay
    if replay.matcher.is_kept(recorded):
        return False
    with replay.lock:
        if replay.matcher.is_stale(recorded, call.policy.pure_tools):
            return True
    return call.visible_state.indirect and bool(replay.state_patches.made)


def _identity(call: ToolCall) -> tuple[Any, ...]:
    """What identifies a call in each attempt of a step that is interrupted."""
    step = call.running.step
    return step.path, tuple(step.start.indices), call.frame.label


def _rebind(result: object, tool_call_id: str | None) -> Any:
    """A recorded result as that of another call. It gets a new id, or it would replace the first in state."""
    if isinstance(result, ToolMessage) and tool_call_id is None:
        return result.content
    return map_own_result(result, lambda own: own.model_copy(update={"tool_call_id": tool_call_id, "id": None}))
