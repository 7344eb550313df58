"""One step, with its calls and its state, as text."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views.wording import local_time, toned
from langgraph_multiverse.providers.tools import tool_name
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.render.digests import compact, messages_in, sayings
from langgraph_multiverse.render.formats import count

MOST_MESSAGES = 6
MOST_CHARACTERS = 600
MOST_FRAMES = 4


def title(run: Run, found: Step) -> str:
    """Such as "Step 5 of ticket-3: model"."""
    name = " > ".join(found.path) if found.kind == "node" else found.kind
    return f"Step {found.index} of {run.thread_id}: {name}"


def step(terminal: Terminal, run: Run, found: Step, states: Mapping[str, Any], *, full: bool = False) -> None:
    """Print one step: its state, its calls and what it wrote.

    `states` has the `state` before the step, and what it was `sent` if a `Send` began it.
    """
    took = f", for {found.duration:.3f} s" if found.duration else ""
    terminal.line((title(run, found), "bold"), ", ", toned(found.status))
    terminal.facts(
        [
            ("error", found.error and (found.error, "red")),
            ("time", f"{local_time(found.time)}{took}, in turn {found.turn}"),
            ("hash", found.hash),
            ("trace", found.trace_id),
        ]
    )
    if (raised := found.exception) and (raised["traceback"] or raised["inside"]):
        terminal.heading("Raised")
        terminal.text("\n".join(_raised(raised, full)), indent=2)
    if "sent" in states:
        terminal.heading("Input, from a Send")
        _fields(terminal, states["sent"], full, spell_out=full)
    terminal.heading("State before")
    if (state := states["state"]) is None:
        terminal.text(("No checkpoint holds it.", "dim"), indent=2)
    else:
        _fields(terminal, state, full, spell_out=full)
    if found.patch:
        terminal.heading("Patched")
        _fields(terminal, found.patch, full)
    for call in found.calls:
        _call(terminal, call, full)
    for begun in found.under_way:
        terminal.heading(f"Under way: {begun.kind} {begun.name}", (f"  since {local_time(begun.time)}", "not bold dim"))
    terminal.heading("Wrote" if found.kind == "node" else "Fed in")
    for written in _unpacked(found.update):
        _fields(terminal, written, full)


def _raised(exception: Mapping[str, Any], full: bool) -> Iterator[str]:
    relation = f"{exception['relation']}: " if "relation" in exception else ""
    yield relation + _clipped(exception["error"], full)
    yield from (f"  {line}" for line in exception["traceback"][0 if full else -MOST_FRAMES :])
    for inner in exception["inside"]:
        yield from (f"  {line}" for line in _raised(inner, full))


def _unpacked(update: Any) -> list[Any]:
    """A node may return Commands, each of which holds fields under `update`."""
    commands = update if isinstance(update, list) and update else [update]
    if not all(isinstance(each, dict) and each.keys() <= {"update", "goto", "graph"} for each in commands):
        return [update]
    return [
        {**each.pop("update"), **each} if isinstance(each.get("update"), dict) else each for each in map(dict, commands)
    ]


def _call(terminal: Terminal, call: Call, full: bool) -> None:
    notes = [
        call.source,
        *(["may be stale"] if call.stale else []),
        *([count(call.tokens, "token")] if call.tokens else []),
    ]
    terminal.heading(f"Call {call.id}: {call.kind} {call.name}", (f"  {', '.join(notes)}", "not bold dim"))
    answer = ("error", (call.error, "red")) if call.error else None
    if call.kind != "model":
        result = answer or ("response", _clipped(call.response, full))
        terminal.facts([("request", _clipped(call.request, full)), result])
        return
    request = call.request
    rows: list[Any] = [("tools", ", ".join(map(tool_name, request["tools"])))]
    rows += _conversation(request["messages"], full)
    notes_given = call.response if isinstance(call.response, dict) else {}
    rows += [("reasoning", _clipped(notes_given["reasoning"], full))] if "reasoning" in notes_given else []
    rows += [answer or ("answer", (_said(call.response, full), "bold"))]
    terminal.facts([*rows, ("finish_reason", notes_given.get("finish_reason"))])


def _fields(terminal: Terminal, value: object, full: bool, *, spell_out: bool = True) -> None:
    if not isinstance(value, dict) or not value:
        terminal.text(("nothing", "dim") if value in (None, {}) else _clipped(value, full), indent=2)
        return
    for name, item in value.items():
        messages = messages_in(item)
        if messages and spell_out:
            terminal.text((name, "dim"), indent=2)
            terminal.facts(_conversation(messages, full), indent=4)
        else:
            terminal.facts([(name, count(len(messages), "message") if messages else _clipped(item, full))])


def _conversation(messages: list[dict[str, Any]], full: bool) -> list[tuple[str, Any]]:
    hidden = 0 if full else len(messages) - MOST_MESSAGES - 1
    kept = [messages[0], *messages[-MOST_MESSAGES:]] if hidden > 0 else messages
    rows: list[tuple[str, Any]] = [(message["role"], _said(message, full)) for message in kept]
    if hidden > 0:
        rows.insert(1, ("", (f"… {count(hidden, 'more message')}; --full shows all", "dim")))
    return rows


def _said(message: object, full: bool) -> str:
    if not (messages := messages_in(message)):
        return _clipped(message, full)
    return "\n".join(_clipped(part, full) for part in sayings(messages[0])) or '""'


def _clipped(value: object, full: bool) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False) if full and not isinstance(value, str) else compact(value)
    if full or len(text) <= MOST_CHARACTERS:
        return text or '""'
    return f"{text[:MOST_CHARACTERS]}… ({count(len(text) - MOST_CHARACTERS, 'more character')})"
