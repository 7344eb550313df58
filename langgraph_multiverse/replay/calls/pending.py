"""A call that the graph has made and that nobody has answered yet, one class for each kind."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.store.base import Item, Op, SearchItem

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.interventions import responses
from langgraph_multiverse.interventions.bound import BoundIntervention, Location
from langgraph_multiverse.interventions.responses import UNANSWERED, CallDetails
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.providers.actions import settings_of
from langgraph_multiverse.providers.messages import with_parsed
from langgraph_multiverse.providers.prices import usage_of
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Source
from langgraph_multiverse.replay.calls.injected_state import VisibleState
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.step import StepReplay
from langgraph_multiverse.sync_async import Work

Bindings = Sequence[BoundIntervention]


@dataclass
class PendingCall:
    """One call of the graph's, as the responders are told of it.

    A hook makes it, and `responder.answer` takes it from there. It is the responders' common worksheet: one sets
    `recorded`, and those after it read that. Subclasses add what their kind of call has, and how interventions change
    that kind's response.
    """

    running: StepReplay
    frame: CallFrame
    location: Location
    hint: TreeCall | None
    """The recorded call in this one's position, whether or not its request is the same."""
    live: Callable[..., Work[Any]]
    """Makes the call for real. A tool's may be given `change(value, name)`, to apply to each argument first."""
    _: KW_ONLY
    details: CallDetails = field(default_factory=CallDetails)
    recorded: TreeCall | None = None
    """The recorded call with the same request, once a responder has matched one."""
    policy: ReplayPolicy = field(init=False)
    """The replay's, with any override that is aimed at this call."""

    def __post_init__(self) -> None:
        self.policy = responses.policy_at(self.replay.bindings, self.location, self.details, self.replay.policy)

    @property
    def replay(self) -> ReplayState:
        return self.running.replay

    @property
    def name(self) -> str:
        return self.frame.name

    @property
    def where(self) -> str:
        """Its step, as an error names it."""
        return self.replay.where(self.running.step)

    def leave_record(self, source: Source) -> None:
        """Say who answers in place of the record. It comes before the answer, which may be an exception."""
        self.frame.source = source
        self.running.leave_record()

    def substitute(self, bindings: Bindings) -> Any:
        """The response that an intervention gives without seeing the real one, or `UNANSWERED`."""
        return UNANSWERED

    def edit(self, bindings: Bindings, response: Any) -> Any:
        """The response as interventions change it. It is the same object if none does."""
        return response

    def serve(self, recorded: TreeCall, *, with_inner: bool = True) -> Work[Any]:
        """The recorded outcome, in the form that this kind's caller expects."""
        return self.running.serve(self.frame, recorded, with_inner=with_inner)


@dataclass(kw_only=True)
class ModelCall(PendingCall):
    """A chat model's call. Its response is a `ChatResult`."""

    request: LiveRequest
    messages: list[BaseMessage]
    ask: Callable[[list[BaseMessage]], Work[ChatResult]]
    """Makes the call for real, with these messages."""

    def substitute(self, bindings: Bindings) -> Any:
        reply = responses.edit_reply(bindings, self.location, UNANSWERED, self.hint)
        return reply if reply is UNANSWERED else _result([self._parsed(reply)])

    def edit(self, bindings: Bindings, response: ChatResult) -> ChatResult:
        first, *others = (generation.message for generation in response.generations)
        edited = responses.edit_proposals(bindings, self.location, responses.edit_reply(bindings, self.location, first))
        if edited is first:
            return response
        if self.frame.source == "live" and not self.frame.served:
            self.frame.extra.update(paid=tokens_of(first), usage=list(usage_of(first)))
        return _result([self._parsed(edited), *others])

    def _parsed(self, reply: BaseMessage) -> BaseMessage:
        """An edited answer with the `parsed` field that its client would have added for a `response_format`."""
        try:
            return with_parsed(reply, settings_of(self.request.model, self.request.options).get("response_format"))
        except ValueError:
            self.running.patched(self.frame)  # The error is the edit's doing.
            raise

    def serve(self, recorded: TreeCall, *, with_inner: bool = True) -> Work[ChatResult]:
        reply = yield from super().serve(recorded, with_inner=with_inner)
        return _result(reply if isinstance(reply, list) else [reply])


@dataclass(kw_only=True)
class ToolCall(PendingCall):
    """A tool's or an `@effect`'s call."""

    description: str = ""
    visible_state: VisibleState = field(default_factory=VisibleState)
    is_transparent: bool = False
    """Its code is a library's, and does nothing but make calls that are recorded themselves."""
    parameter: str | None = None
    """Where a tool was given a bare string, the parameter that takes it."""
    obstacle: str | None = None
    """Why the record cannot answer it, as a clause that follows the call in an error."""
    is_doubtful: bool = False
    """An effect whose withheld arguments may not be those of `recorded`."""
    _is_masked: bool = False

    @property
    def arguments(self) -> dict[str, Any]:
        """Its arguments by parameter name, as a stub takes them."""
        given: dict[str, Any] = self.details.arguments
        return {self.parameter: given["input"]} if self.parameter else given

    def leave_record(self, source: Source) -> None:
        """Also note an action that the base run never took, after which recorded results may be stale."""
        super().leave_record(source)
        if self.recorded is None:
            self.replay.matcher.note_other_action()

    def substitute(self, bindings: Bindings) -> Any:
        """The error of a masked tool, or a result that an intervention gives outright, or `UNANSWERED`."""
        if responses.is_masked(bindings, self.location, self.details):
            self._is_masked = True
            self.running.release(self.recorded)
            text = f"Error: {self.name} is not a valid tool."
            return ToolMessage(text, name=self.name, tool_call_id=self.details.tool_call_id or "", status="error")
        result = responses.edit_result(bindings, self.location, self.details, UNANSWERED, self.recorded)
        if result is not UNANSWERED and self.name not in self.policy.pure_tools:
            self.leave_record("patched")
        return result

    def edit(self, bindings: Bindings, response: Any) -> Any:
        return response if self._is_masked else responses.edit_result(bindings, self.location, self.details, response)


@dataclass(kw_only=True)
class RetrieverCall(PendingCall):
    """A retriever's call."""

    has_options: bool
    """It was given options such as `k`, which callbacks do not show."""

    def substitute(self, bindings: Bindings) -> Any:
        return responses.edit_documents(bindings, self.location, UNANSWERED)

    def edit(self, bindings: Bindings, response: list[Document]) -> Any:
        edited = responses.edit_documents(bindings, self.location, response)
        return response if edited == response else edited


class EmbeddingCall(PendingCall):
    """A node's request for the vectors of some text."""


@dataclass(kw_only=True)
class StoreCall(PendingCall):
    """One operation on the graph's memory store."""

    op: Op

    def edit(self, bindings: Bindings, response: Any) -> Any:
        return responses.hide_memories(self.replay.bindings, self.location, response)

    def serve(self, recorded: TreeCall, *, with_inner: bool = True) -> Work[Any]:
        """The recorded result, with a search's scores, which are stored beside it."""
        found = yield from super().serve(recorded, with_inner=with_inner)
        scores = (recorded.entry.extra or {}).get("scores")
        return [_scored(item, score) for item, score in zip(found, scores, strict=True)] if scores else found


def _result(messages: Sequence[BaseMessage]) -> ChatResult:
    return ChatResult(generations=[ChatGeneration(message=message) for message in messages])


def _scored(item: Item, score: float | None) -> SearchItem:
    return SearchItem(item.namespace, item.key, item.value, item.created_at, item.updated_at, score)
