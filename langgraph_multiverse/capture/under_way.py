"""Letting other processes see what a slow turn is doing.

A call goes into the journal when it ends, and the journal is written at checkpoints. One thread looks at the turns of
this process now and then, and writes something only for those that have a slow step. Quick ones pay nothing.
"""

import contextvars
import logging
import threading
import time

from langgraph_multiverse.capture.frames import FRAMES, StepFrame
from langgraph_multiverse.capture.recorder import Recorder
from langgraph_multiverse.journal.under_way import UNDER_WAY, OpenCall
from langgraph_multiverse.os_fork import at_fork, module_lock

logger = logging.getLogger("langgraph_multiverse")

SLOW_SECONDS = 0.5
"""How often the thread looks, and how long a step has run before it is told of. A reader hardly notices less."""
_THREAD_NAME = "multiverse-under-way"

_Told = tuple[list[int], list[OpenCall]]
"""The ids of a turn's running steps, and their calls."""

_lock = module_lock()
_turns: dict[Recorder, str] = {}
_reporter: list[threading.Thread] = []
at_fork(after_in_child=_turns.clear)
at_fork(after_in_child=_reporter.clear)


def follow(recorder: Recorder, thread_id: str) -> None:
    """Report on this turn until `forget`."""
    with _lock:
        _turns[recorder] = thread_id
        if not _reporter:
            # In a context of its own, or it would count as a part of the run that happened to start it.
            thread = threading.Thread(target=contextvars.Context().run, args=[_report], name=_THREAD_NAME, daemon=True)
            thread.start()
            _reporter.append(thread)


def forget(recorder: Recorder) -> None:
    """Stop reporting on a turn."""
    with _lock:
        _turns.pop(recorder, None)


def _report() -> None:
    """The reporting thread's loop. It ends when no turn is left."""
    told: dict[bytes, _Told | None] = {}
    while True:
        threading.Event().wait(SLOW_SECONDS)
        with _lock:
            if not (turns := dict(_turns)):
                _reporter.clear()
                return
        told = {each.turn: _tell(each, thread_id, told.get(each.turn)) for each, thread_id in turns.items()}


def _tell(recorder: Recorder, thread_id: str, told: _Told | None) -> _Told | None:
    """Write what is under way if it is slow and is not what was `told` last. Returns what has been told by now."""
    frames = map(FRAMES.get, list(recorder.run_ids))
    steps = {frame.entry.id: frame for frame in frames if isinstance(frame, StepFrame)}
    if not any(time.perf_counter() - step.began > SLOW_SECONDS for step in steps.values()):
        return told
    calls = [
        OpenCall(id, call.id, call.kind, call.name, call.time)
        for id, step in sorted(steps.items())
        for call in list(step.open_calls.values())
    ]
    if told != (sorted(steps), calls):
        try:
            recorder.store.flush(thread_id)
            document = {"turn": recorder.turn.hex(), "calls": [list(call) for call in calls]}
            recorder.store.put_document(UNDER_WAY, thread_id, thread_id, document, touch=False)
        except Exception:
            logger.debug("Could not say what thread %r is doing.", thread_id, exc_info=True)
    return sorted(steps), calls
