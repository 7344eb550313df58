"""Steps that the base run never finished, because a sibling failed, time ran out or the process died."""

import time
from typing import Any

from langgraph.errors import GraphInterrupt

from langgraph_multiverse.capture.failures import rebuild
from langgraph_multiverse.capture.tape import TapeStep
from langgraph_multiverse.internals import (
    ERROR_HANDLER,
)
from langgraph_multiverse.replay.playing import Playing
from langgraph_multiverse.twins import Work, sleep

_SIBLING_WAIT = 2.0
_TIMEOUT: Any = [
    "NodeTimeoutError",
    "The node timed out.",
    "NodeTimeoutError()",
    ["langgraph.errors:NodeTimeoutError"],
    {},
]


def ends_as_recorded(playing: Playing) -> bool:
    session, recorded = playing.session, playing.recorded
    if session.is_real or session.diverged or recorded is None:
        return False
    is_past = playing.is_kept or recorded.feed is not session.source.tape.feeds[-1]
    return session.plan.strict or is_past or _timed_out(recorded)


def _siblings(step: TapeStep) -> list[TapeStep]:
    layer = step.scope.layers.get(step.scope.number_of(step.start.superstep), {})
    return [attempts[-1] for attempts in list(layer.values()) if attempts and step not in attempts]


def cut_off(playing: Playing, recorded: TapeStep) -> Work[None]:
    """The base run ended while this step was under way, so the replay does too."""
    playing.frame.cut = True
    playing.repeat(recorded, "", "")
    yield from wait_for_siblings(playing, recorded, "completed", "failed")
    failed = next((step.end for step in _siblings(recorded) if step.end and step.status == "failed"), None)
    if failed:
        raise rebuild(failed.error)
    if _timed_out(recorded):
        end = recorded.feed.ends[recorded.start.turn]
        raise rebuild(end.error if end.error and end.error[0] == _TIMEOUT[0] else _TIMEOUT)
    if recorded.feed.status == "stopped":
        playing.session.cut_off = recorded.feed
    raise GraphInterrupt


def _timed_out(recorded: TapeStep) -> bool:
    """A node's `timeout` cancels it without telling its callbacks why, and the turn goes on or fails."""
    end = recorded.feed.ends.get(recorded.start.turn)
    cancelled = recorded.end is not None and recorded.end.error[:1] == ["CancelledError"]
    if end is None or not cancelled or any(step.status == "failed" for step in _siblings(recorded)):
        return False
    return end.status == "completed" or (end.status == "failed" and end.error[0] == _TIMEOUT[0]) or _went_on(recorded)


def _went_on(recorded: TapeStep) -> bool:
    attempts = recorded.scope.slot(recorded.start.superstep, recorded.start.node, recorded.start.indices)[1]
    return attempts[-1] is not recorded


def wait_for_siblings(playing: Playing, recorded: TapeStep, *statuses: str) -> Work[None]:
    """A served failure comes at once, and would cancel parallel steps that had time to finish in the base run."""
    wanted = {
        step.address
        for step in _siblings(recorded)
        if step.status in statuses and not step.start.node.startswith(ERROR_HANDLER)
    }
    deadline = time.monotonic() + _SIBLING_WAIT
    while wanted - {step.address for step in _siblings(playing.step) if step.end} and time.monotonic() < deadline:
        yield from sleep(0.001)
