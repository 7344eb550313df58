"""Comparing a run that was just imported or rebased with its source."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langgraph_multiverse.history.diff import final_state
from langgraph_multiverse.importing.in_order import Pairing
from langgraph_multiverse.importing.matching import OrderMatcher
from langgraph_multiverse.importing.source import UNKNOWN_NODE, SourceRecord
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.journal.requests import plain_request, request_messages
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.records.origin import Difference
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.error_messages import request_diff, signature
from langgraph_multiverse.values.hashing import canonical, digest, plain

_UNFINISHED = ("stopped", "interrupted")
_QUOTED = 100
"""Characters of a changed line that a summary quotes: about one line of a terminal."""


def differences(
    record: SourceRecord, run: Run, matcher: OrderMatcher, pairings: Sequence[Pairing]
) -> Iterator[Difference]:
    """Where an imported run differs from its source. What bears most on the outcome comes first."""
    base = record.base_run.run
    if (base.status, base.error) != (run.status, run.error) and not (
        base.status == "stopped" and run.status in _UNFINISHED
    ):
        then, now = (f"{each.status} ({each.error:.200})" if each.error else each.status for each in (base, run))
        yield Difference(kind="ending", summary=f"The source is {then}, and today's run is {now}.")
    yield from _unused(record, run, matcher)
    yield from _requests(record, pairings)
    yield from _state(record, run)
    yield from _steps(record, run, matcher)


def side_call(record: SourceRecord, pairings: Sequence[Pairing]) -> TreeStep | None:
    """The first step that was given a message as its model's answer and wrote it nowhere, so it was another call's."""
    for step, _, source in pairings if record.is_inferred else ():
        reply = thaw(source.entry.response)
        if source.entry.kind == "model" and step.end and step.status == "completed":
            marks = [call["id"] for call in reply.tool_calls] or [reply.text]
            written = json.dumps(plain(thaw(step.end.update)))
            if not any(json.dumps(mark)[1:-1] in written for mark in marks):
                return step
    return None


def _requests(record: SourceRecord, pairings: Sequence[Pairing]) -> Iterator[Difference]:
    """The requests that differ, with those that differ in the same lines as one."""
    groups: dict[tuple[str, ...], tuple[str, list[int]]] = {}
    for step, label, source in pairings:
        today = next((call.entry for call in step.calls if call.label == label), None)
        if today is None or today.request_hash == source.entry.request_hash:
            continue
        then, now = _comparable(record, source.entry, today)
        detail = "" if then == now else request_diff(then, now)
        if changed := _changed_lines(detail):
            what = "The request to the model" if today.kind == "model" else f"The call of {today.name}"
            groups.setdefault((what, *changed), (detail, []))[1].append(step.index)
    for (what, *changed), (detail, steps) in groups.items():
        at = f"step {steps[0]}" + (f" and {len(steps) - 1} more" if steps[1:] else "")
        summary = f"{what} differs at {at}: {_quoted(changed)}."
        yield Difference(kind="request", summary=summary, steps=tuple(sorted(set(steps))), detail=detail)


def _comparable(record: SourceRecord, then: CallEntry, now: CallEntry) -> tuple[Any, Any]:
    """The two requests, as far as the source has its own. A change in the history shows where it first came."""
    if now.kind != "model":
        return canonical(plain_request(then)), canonical(plain_request(now))
    if record.kind == "run":
        only_new = then.request[3] == now.request[3]
        return plain_request(then, only_new=only_new), plain_request(now, only_new=only_new)
    had, has = list[BaseMessage](thaw(then.request[1]) or ()), list[BaseMessage]()
    if then.request[2].thaw():
        had, has = [*had, *then.request[2].thaw(start=now.request[3])], request_messages(now, only_new=True)
    elif had:
        has = thaw(now.request[1]) or []
    tools = (
        [[], []] if (offered := then.request[0].thaw()["tools"]) is None else [offered, now.request[0].thaw()["tools"]]
    )
    return _as_request(had) | {"tools": tools[0]}, _as_request(has) | {"tools": tools[1]}


def _as_request(messages: Sequence[BaseMessage]) -> dict[str, Any]:
    """Messages in the form of a request, which `request_diff` shows with a line of text to a line."""
    return {"messages": plain(messages), "params": {}, "tools": []}


def _changed_lines(detail: str) -> list[str]:
    """The lines of a `request_diff` that were added or removed, each with its sign."""
    lines = (line[2:] for line in detail.splitlines()[2:])
    return [line for line in lines if line.startswith(("+", "-"))]


def _quoted(changed: Sequence[str]) -> str:
    """The first line that is new or, if none is, that is gone. Of a long line, the part where it changes."""
    telling = [line for line in changed if line[1:].strip(" []{},")] or changed  # A bracket alone says nothing.
    old, new = (next((line[1:].strip() for line in telling if line[0] == sign), "") for sign in "-+")
    shared = next(
        (i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), min(len(old), len(new))
    )
    text, start = new or old, max(0, shared - _QUOTED // 2) if len(new) > _QUOTED else 0
    return f"{'now' if new else 'no longer'} {'...' * bool(start) + text[start : start + _QUOTED]!r}"


def _unused(record: SourceRecord, run: Run, matcher: OrderMatcher) -> Iterator[Difference]:
    """The source's calls that today's code did not make.

    Where a source has only messages, one that nothing wrote shows in the state.
    """
    steps = () if record.is_inferred else record.base_run.tree.steps
    # No responder is asked for a call whose arguments the tool refuses.
    refused = {(call.name, call.request_hash) for call in run.calls if call.error}
    # A model that wraps another is one call to a replay, and two to a tracer.
    wrapped = {
        inner for step in steps for call in step.calls if call.entry.kind == "model" for inner in call.inner_calls
    }
    unserved = (call.entry for step in steps for call in step.calls if call not in matcher.used and call not in wrapped)
    left = [entry for entry in unserved if (entry.name, entry.request_hash) not in refused]
    for name, count in Counter("the model" if entry.kind == "model" else entry.name for entry in left).items():
        calls = [signature(name, plain_request(e)) for e in left if e.name == name and e.kind != "model"]
        summary = f"Today's code does not make {count} of the source's calls of {name}."
        if all(entry.inside for entry in left if name in (entry.name, "the model" * (entry.kind == "model"))):
            summary = f"{count} of the source's calls of {name} were made inside another call, and are left out."
        yield Difference(kind="unused", summary=summary, detail="\n".join(f"  -{call}" for call in calls[:10]))


def _state(record: SourceRecord, run: Run) -> Iterator[Difference]:
    """The fields of the final state that differ, of those that the source has."""
    states = (final_state(record.base_run.run.values), final_state(run.values))
    then, now = (state if isinstance(state, dict) else {"state": state} for state in states)
    for name in dict.fromkeys([*then, *(now if record.kind == "run" else ())]):
        if digest({name: then.get(name)}) != digest({name: now.get(name)}):
            detail = request_diff(*(_as_lines(state.get(name)) for state in (then, now)))
            changed = _changed_lines(detail)
            summary = f"The final {name!r} differs" + (f": {_quoted(changed)}." if changed else ".")
            yield Difference(kind="state", summary=summary, detail=detail)


def _as_lines(value: object) -> Any:
    """A field of the state, in the form in which `request_diff` shows it best."""
    if isinstance(value, list) and value and all(isinstance(item, BaseMessage) for item in value):
        return _as_request(value)
    return plain(value)


def _steps(record: SourceRecord, run: Run, matcher: OrderMatcher) -> Iterator[Difference]:
    """The nodes that ran more or less often than in the source."""
    if record.is_inferred:
        return
    then, now = (
        Counter("/".join(step.path) for step in each.steps if step.kind == "node" and step.node != UNKNOWN_NODE)
        for each in (record.base_run.run, run)
    )
    for node in dict.fromkeys([*now, *then]):
        if then[node] != now[node]:
            steps = tuple(step.index for step in run.steps if "/".join(step.path) == node)
            summary = f"Node {node!r} has {now[node]} steps, and had {then[node]}."
            yield Difference(kind="steps", summary=summary, steps=steps)
    if record.kind == "run":
        yield from _updates(matcher)


def _updates(matcher: OrderMatcher) -> Iterator[Difference]:
    """The first step that wrote something else, which the final state may no longer show."""
    for now, then in sorted(matcher.counterparts.items(), key=lambda pair: pair[0].index):
        if then and then.end and now.end and now.status == "completed" and then.end.update_hash != now.end.update_hash:
            detail = request_diff(plain(thaw(then.end.update)), plain(thaw(now.end.update)))
            summary = f"Step {now.index} ({'/'.join(now.path)}) is the first to write something else."
            yield Difference(kind="update", summary=summary, steps=(now.index,), detail=detail)
            return
