"""Runs and diffs as the plain data that the templates draw. Its size grows no faster than the run."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from langgraph_multiverse.records.changes import Change, changed_words
from langgraph_multiverse.records.diff import AlignedStep, Diff
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.render.digests import compact, gist, messages_in, said, shorten, signature, words_of
from langgraph_multiverse.values.hashing import digest, plain

Data = dict[str, Any]

NOTEBOOK_STEPS = 60
MOST_CHANGES = 30
LATEST_ITEMS = 10
_KEPT_AROUND = 3
_AGENT_ARGUMENTS = ("subagent_type", "agent_name")  # Deep Agents' name, and that in LangChain's guide.
_COMMAND = {"update", "goto", "graph", "resume"}
_FEEDS = {"input": "Input", "resume": "Resume", "edit": "State edit"}
_OUTLINED = ("index", "kind", "status", "turn", "address", "layer", "enclosing", "error", "task", "paused")


def head(run: Run) -> Data:
    """What a page's heading shows of a run."""
    kinds = Counter(call.kind for call in run.calls)
    is_under_way = run.status == "running" and run.tree and not run.tree.turns[-1].end
    return {
        **run.model_dump(include={"thread_id", "status", "error", "root_hash", "gaps", "base_thread_id", "trust"}),
        "task": gist(run.steps[0].update),
        "length": len(run.steps),
        "model_calls": kinds["model"],
        "tool_calls": kinds["tool"],
        "tokens": sum(call.tokens for call in run.calls),
        "seconds": run.cost.seconds + (_since(run.tree.turns[-1].starts[-1].time) if is_under_way else 0),
        "policy_answers": [
            {"step": call.step, "answer": gist(call.response)}
            for call in run.calls
            if call.kind == "human" and call.source == "stub"
        ],
        "time": run.steps[0].time,
    }


def outline(run: Run, step: Step) -> Data:
    """What a timeline shows of a step."""
    kinds = {call.kind for call in step.calls}
    if _encloses(run, step):
        agents = dict.fromkeys(_sub_agent(step, inner) for inner in _directly_inside(run, step))
        named = ", ".join(filter(None, agents))
        look, line = "graph", f"sub-agent {named}" if named else "subgraph"
    else:
        look = "input" if step.kind != "node" else "model" if "model" in kinds else "tool" if kinds else "node"
        line = shorten(step.error or _gist(step))
    return {
        **{name: getattr(step, name) for name in _OUTLINED},
        "path": _route(run, step),
        # While a run can go on, steps may yet come before this one, and only its address stays.
        "at": None if run.status == "completed" else step.address,
        "attempt": step.attempt,
        "duration": _since(step.time.timestamp()) if step.status == "running" else step.duration,
        "under_way": [call.model_dump() for call in step.under_way],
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
        "exception": step.exception,
        "calls": [_call(call) for call in step.calls],
    }


def run_view(run: Run, *, whole: bool) -> Data:
    """A run for a report or, unless it is to be `whole`, its last steps for a notebook."""
    steps = [detail(run, step) for step in run.steps[0 if whole else -NOTEBOOK_STEPS :]]
    told: dict[Any, str] = {}
    for step in steps:
        # A subgraph's update repeats the whole conversation, and the steps inside it have shown what is new.
        step["wrote"], step["omitted"] = (None, {}) if step["look"] == "graph" else abridged(run.steps[step["index"]])
        for call in step["calls"]:
            for part in ("prompts", "tools") if call["kind"] == "model" else ():
                key, sent = (part, step["path"]), digest(call[part])
                if told.get(key) == sent:
                    call[part], call["abridged"] = [], True
                told[key] = sent
    return {"run": head(run), "steps": steps, "state": plain(run.values) if whole else None}


def diff_view(diff: Diff, start: int = 0, limit: int | None = None) -> Data:
    """A diff with `limit` of its rows, from the `start`th. A long stretch of same steps is one row."""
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
    """The first of some changes, and how many there are."""
    return {"shown": [change.model_dump() for change in changes[:MOST_CHANGES]], "total": len(changes)}


def _encloses(run: Run, step: Step) -> bool:
    return any(following.enclosing == step.index for following in run.steps[step.index + 1 : step.index + 2])


def _directly_inside(run: Run, step: Step) -> Iterator[Step]:
    for index in range(step.index + 1, len(run.steps)):
        if len((inner := run.steps[index]).path) <= len(step.path):
            return
        if inner.enclosing == step.index:
            yield inner


def _since(moment: float) -> float:
    return max(datetime.now(UTC).timestamp() - moment, 0.0)


def _sub_agent(outer: Step, inner: Step) -> str | None:
    """The name of the tool inside which `inner` ran or, where one tool starts many agents, the one it was given."""
    label, *rest = inner.address.removeprefix(f"{outer.address}/").split("/")
    if len(parts := label.rsplit("-", 2)) < 3 or len(rest) < 2:
        return None
    name, request_hash, _ = parts
    asked = next((call.request for call in outer.calls if call.request_hash.startswith(request_hash)), None)
    return next((str(asked[key]) for key in _AGENT_ARGUMENTS if isinstance(asked, dict) and key in asked), name)


def _route(run: Run, step: Step) -> tuple[str, ...]:
    """The step's path, with sub-agents' names in place of the nodes that ran their tools."""
    if step.enclosing is None:
        return step.path
    outer = run.steps[step.enclosing]
    return *_route(run, outer)[:-1], _sub_agent(outer, step) or outer.node, step.node


def written(step: Step) -> Any:
    """The step's update. That of a lone `Command` is unwrapped, and keeps its `goto` and the like as `Command.goto`."""
    update = step.update
    command = update[0] if isinstance(update, list) and len(update) == 1 else update
    if not (isinstance(command, dict) and isinstance(command.get("update"), dict) and command.keys() <= _COMMAND):
        return update
    return command["update"] | {f"Command.{name}": value for name, value in command.items() if name != "update"}


def abridged(step: Step) -> tuple[Any, dict[str, int]]:
    """What a step wrote, and by field how many items are left out.

    Nodes without a reducer return the whole of a list each time, so only its end is kept.
    """
    update = written(step)
    if not isinstance(update, dict):
        return update, {}
    lengths = {name: len(value) for name, value in update.items() if isinstance(value, list)}
    omitted = {name: length - LATEST_ITEMS for name, length in lengths.items() if length > 2 * LATEST_ITEMS}
    return update | {name: update[name][start:] for name, start in omitted.items()}, omitted


def _gist(step: Step) -> str:
    if step.under_way:
        return "waits for " + ", ".join(call.name for call in step.under_way)
    call = next((call for call in reversed(step.calls) if call.kind != "store"), None)
    if call is None:
        asked = step.update.get("__interrupt__") if isinstance(step.update, dict) else None
        return f"asks: {gist(asked[0])}" if isinstance(asked, list) and asked else gist(written(step))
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
    if lines or not isinstance(update := written(step), dict):
        return "\n".join(lines) or said(step.update)
    return "\n".join(
        "\n".join(map(said, messages)) if (messages := messages_in(value)) else f"{name}: {compact(value)}"
        for name, value in update.items()
    )
