"""Recording the calls that fire no LangChain callback: effects and store operations."""

from collections.abc import Callable
from typing import TypeVar

from langgraph_multiverse.capture.frames import EFFECT, CallFrame, Frame
from langgraph_multiverse.records.run import CallKind
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")


def start_exchange(owner: Frame, kind: CallKind, name: str, request: object) -> CallFrame | None:
    """Open a call's frame. None if it cannot be recorded, and then the run is marked incomplete."""
    try:
        frame = owner.recorder.start_call(owner, None, kind, name, request)
    except Exception as error:
        owner.recorder.note_gap(f"the start of {name}", error)
        return None
    return frame


def end_exchange(frame: CallFrame | None, result: object, error: BaseException | None = None) -> Work[None]:
    """Record a call's outcome, and write it out if the call really ran."""
    if frame is None:
        return
    try:
        frame.recorder.end_call(frame, result, error)
        if frame.is_live and not isinstance(error, GeneratorExit):
            yield from frame.recorder.flush()
    except Exception as failure:
        frame.recorder.note_gap(f"the result of {frame.name}", failure)


def exchange(owner: Frame, frame: CallFrame | None, request: object, live: Callable[[], Work[T]]) -> Work[T]:
    """Make one call, or have a replay answer it, and record the outcome."""
    if frame is None:
        return (yield from live())
    outer = EFFECT.get()
    base = outer[0] if outer and outer[1] is owner else owner
    token = EFFECT.set((base, frame))
    try:
        result: T = yield from owner.recorder.exchange(frame, request, live)
    except BaseException as error:
        yield from end_exchange(frame, None, error)
        raise
    finally:
        EFFECT.reset(token)
    yield from end_exchange(frame, result)
    return result
