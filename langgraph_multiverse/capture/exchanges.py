"""Recording the calls that fire no LangChain callback: effects and store operations."""

from collections.abc import Callable
from typing import Any, TypeVar

from langgraph_multiverse.capture.frames import EFFECT, CallFrame, Frame
from langgraph_multiverse.records.run import CallKind
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")


def start_exchange(owner: Frame, kind: CallKind, name: str, request: Any) -> CallFrame | None:
    try:
        frame = owner.recorder.start_call(owner, None, kind, name, request)
    except Exception as error:
        owner.recorder.note_gap(f"the start of {name}", error)
        return None
    return frame


def end_exchange(frame: CallFrame | None, result: Any, error: BaseException | None = None) -> Work[None]:
    if frame is None:
        return
    try:
        frame.recorder.end_call(frame, result, error)
        if frame.is_live and not isinstance(error, GeneratorExit):
            yield from frame.recorder.flush()
    except Exception as failure:
        frame.recorder.note_gap(f"the result of {frame.name}", failure)


def exchange(owner: Frame, frame: CallFrame | None, request: Any, live: Callable[[], Work[T]]) -> Work[T]:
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
