"""Runs and diffs as the plain data that the templates draw. Its size grows no faster than the run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from langgraph_multiverse.hashing import digest, plain
from langgraph_multiverse.records.changes import Change, changed_words
from langgraph_multiverse.records.diff import AlignedStep, Diff
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.render.digests import compact, gist, messages_in, said, shorten, signature, words_of
from langgraph_multiverse.render.formats import count

Data = dict[str, Any]

NOTEBOOK_STEPS = 60
MOST_CHANGES = 30
_KEPT_AROUND = 3
_COMMAND = {"update", "goto", "graph", "resume"}
_FEEDS = {"input": "Input", "resume": "Resume", "edit": "State edit"}
_OUTLINED = ("index", "path", "kind", "status", "turn", "address", "layer", "enclosing", "duration", "error")


def head(run: Run) -> Data:
    kinds = Counter(call.kind for call in run.calls)
    return {
        **run.model_dump(include={"thread_id", "status", "error", "root_hash", "gaps", "base_thread_id", "trust"}),
        "task": gist(run.steps[0].update),
        "length": len(run.steps),
        "model_calls": kinds["model"],
        "tool_calls": kinds["tool"],
        "tokens": sum(call.tokens for call in run.calls),
        "seconds": run.cost.seconds,
        "time": run.steps[0].time,
    }


def outline(run: Run, step: Step) -> Data:
    """What a timeline shows of a step."""
    kinds = {call.kind for call in step.calls}
    if _encloses(run, step):
        look, line = "graph", "subgraph"
    else:
        look = "input" if step.kind != "node" else "model" if "model" in kinds else "tool" if kinds else "node"
        line = shorten(step.error or _gist(step))
    return {
        **{name: getattr(step, name) for name in _OUTLINED},
        "title": _FEEDS.get(step.kind, step.node),
        "look": look,
        "gist": line,
        "sources": sorted({call.source for call in step.calls} - {"live", "recorded"}),
    }


def detail(run: Run, step: Step) -> Data:
    """A step with its calls. A model call has only the `messages` that its node had not sent before."""
    return {
        **outline(run, step),
        **step.model_dump(include={"hash", "action_hash", "output_hash", "parent_hashes", "time", "patch", "trace_id"}),
        "calls": [_call(call) for call in step.calls],
    }


def run_view(run: Run, *, whole: bool) -> Data:
    steps = [detail(run, step) for step in run.steps[0 if whole else -NOTEBOOK_STEPS :]]
    told: set[str] = set()
    for step in steps:
        # A subgraph's update repeats the whole conversation, and the steps inside it have shown what is new.
        step["wrote"] = None if step["look"] == "graph" else abridged(run.steps[step["index"]])
        for call in step["calls"]:
            for part in ("prompts", "tools") if call["kind"] == "model" else ():
                if (key := digest(call[part])) in told:
                    call[part], call["abridged"] = [], True
                told.add(key)
    return {"run": head(run), "steps": steps, "state": plain(run.values) if whole else None}


def diff_view(diff: Diff, start: int = 0, limit: int | None = None) -> Data:
    """`limit` rows from the `start`th. A long stretch of same steps is one row."""
    rows = list(_folded(diff.steps))
    end = len(rows) if limit is None else start + limit
    # The rows have shown how the messages changed.
    state = [change for change in diff.state_changes if not change.path.startswith("/messages/")]
    return {
        "a": head(diff.a),
        "b": head(diff.b),
        "first": diff.first_divergence and outline(diff.a, diff.first_divergence),
        "counts": diff.counts,
        "tokens": diff.tokens,
        "seconds": diff.seconds,
        "rows": [{"folded": row} if isinstance(row, int) else _pair(diff, row) for row in rows[start:end]],
        "start": start,
        "left": max(len(rows) - end, 0),
        "state": changes_view(state),
    }


def changes_view(changes: Sequence[Change]) -> Data:
    return {"shown": [change.model_dump() for change in changes[:MOST_CHANGES]], "total": len(changes)}


def _encloses(run: Run, step: Step) -> bool:
    return any(following.enclosing == step.index for following in run.steps[step.index + 1 : step.index + 2])


def _written(step: Step) -> Any:
    """The step's update. That of a lone `Command` is unwrapped, and keeps its `goto` and the like as `Command.goto`."""
    update = step.update
    command = update[0] if isinstance(update, list) and len(update) == 1 else update
    if not (isinstance(command, dict) and isinstance(command.get("update"), dict) and command.keys() <= _COMMAND):
        return update
    return command["update"] | {f"Command.{name}": value for name, value in command.items() if name != "update"}


def abridged(step: Step) -> Any:
    """What a step wrote. Nodes without a reducer return the whole of a list each time, so only its end is kept."""
    update = _written(step)
    if not isinstance(update, dict):
        return update
    return {
        name: [f"… {count(len(value) - 10, 'earlier item')}", *value[-10:]]
        if isinstance(value, list) and len(value) > 20
        else value
        for name, value in update.items()
    }


def _gist(step: Step) -> str:
    call = next((call for call in reversed(step.calls) if call.kind != "store"), None)
    if call is None:
        asked = step.update.get("__interrupt__") if isinstance(step.update, dict) else None
        return f"asks: {gist(asked[0])}" if isinstance(asked, list) and asked else gist(_written(step))
    if call.kind in ("model", "human"):
        return call.error or gist(call.response)
    return shorten(f"{call.name} → {call.error or words_of(call.response) or '(empty)'}")


def _call(call: Call) -> Data:
    data = call.model_dump(exclude={"request"})
    if call.kind != "model":
        return {**data, "request": call.request}
    news = call.news
    lead = next((at for at, message in enumerate(news["messages"]) if message["role"] != "system"), None)
    prompts = news["messages"][:lead]
    return {**data, **news, "prompts": prompts, "messages": news["messages"][len(prompts) :]}


def _folded(steps: Sequence[AlignedStep]) -> Iterator[AlignedStep | int]:
    for same, stretch in groupby(steps, lambda step: step.kind == "same"):
        group = list(stretch)
        if same and len(group) > 2 * _KEPT_AROUND + 1:
            yield from group[:_KEPT_AROUND]
            yield len(group) - 2 * _KEPT_AROUND
            yield from group[-_KEPT_AROUND:]
        else:
            yield from group


def _pair(diff: Diff, aligned: AlignedStep) -> Data:
    sides = (diff.a, aligned.a), (diff.b, aligned.b)
    is_first = aligned is diff.divergence
    row: Data = {"kind": aligned.kind, "first": is_first}
    row["a"], row["b"] = (step and outline(run, step) for run, step in sides)
    if aligned.kind == "same" or (not is_first and any(step and _encloses(run, step) for run, step in sides)):
        return row
    before, after = (_text(step) if step else "" for _, step in sides)
    unseen = [c for c in aligned.changes if before == after or c.subject in ("status", "error", "patch")]
    sent = aligned.request_changes if is_first else []
    return {**row, "words": changed_words(before, after), "changes": changes_view([*sent, *unseen])}


def _text(step: Step) -> str:
    """What a step decided and saw, to be compared word by word."""
    lines = [
        call.error or said(call.response)
        if call.kind == "model"
        else f"{signature(call.name, call.request)}\n→ {call.error or words_of(call.response)}"
        for call in step.calls
    ]
    if lines or not isinstance(update := _written(step), dict):
        return "\n".join(lines) or said(step.update)
    return "\n".join(
        "\n".join(map(said, messages)) if (messages := messages_in(value)) else f"{name}: {compact(value)}"
        for name, value in update.items()
    )
