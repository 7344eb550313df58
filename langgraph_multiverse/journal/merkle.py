"""A tree as the public `Run`: Merkle steps with their calls.

A step's hash covers its parents' hashes, what it asked for and decided (its action), and what it saw and wrote (its
output). So two runs have the same `root_hash` only if they did the same throughout.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.messages import ToolMessage

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.journal import failures
from langgraph_multiverse.journal.edits import edited_values
from langgraph_multiverse.journal.entries import CallEntry, Kept, StepEnd, TurnStart
from langgraph_multiverse.journal.requests import plain_request
from langgraph_multiverse.journal.tree import RunTree, Scope, TreeCall, TreeStep, Turn
from langgraph_multiverse.journal.tuples import restore_tuples
from langgraph_multiverse.providers.prices import Usage, usage_of
from langgraph_multiverse.records.base import NOTHING, Lazy
from langgraph_multiverse.records.run import Call, Cost, Run, Source, Step
from langgraph_multiverse.values.hashing import link, noted, plain

CUT_OFF = "The run was cut off, or is still running."
TURN_NODES = {"input": START, "continue": START, "resume": "__resume__", "edit": "__edit__"}


class Answer(NamedTuple):
    """A question that `interrupt()` asked, with the answer that a resume gave."""

    asker: TreeStep
    question: Kept
    question_hash: str
    answer: Kept
    answer_hash: str
    source: Source


def answers_of(turn: Turn) -> list[Answer]:
    """The questions that a turn's resume answered, in the order of the steps that asked."""
    asked: Any = turn.previous.open_questions() if turn.previous and turn.start.answers else {}
    answers = []
    for id, *answer in turn.start.answers:
        if found := asked.get(id) if id else next(iter(asked.values()), None):
            answers.append(Answer(found[0], found[1][1], found[1][2], *answer))
    return sorted(answers, key=lambda answer: answer.asker.address)


def build_run(tree: RunTree, thread_id: str, values: Callable[[], Any], **fields: Any) -> Run:
    """The `Run` of a tree. `values` reads its final state when that is asked for, and `fields` are set as given."""
    last = tree.turns[-1]
    builder = _Builder(tree)
    tips: tuple[str, ...] = ()
    for turn in tree.turns:
        tips = builder.turn(turn, tips)
    ended = last.status in ("failed", "stopped")
    error = failures.summary(last.end.error, last.status) if last.end else CUT_OFF
    first = next((turn.start.input for turn in tree.turns if turn.start.kind == "input"), None)
    known = {
        "status": last.status,
        "error": error if ended else None,
        "lazy_cost": Lazy(partial(_cost, _paid_calls(tree), _seconds(tree))),
        "gaps": tuple(tree.gaps),
    }
    return Run(
        thread_id=thread_id,
        root_hash=link(*tips),
        steps=tuple(builder.steps[index] for index in range(len(builder.steps))),
        lazy_values=Lazy(values),
        lazy_inputs=Lazy(partial(thaw, first)),
        tree=tree,
        **{**known, **fields},
    )


def thaw(kept: Kept | None) -> Any:
    """A kept value as fresh objects, or None where nothing was kept."""
    return None if kept is None else kept.thaw()


def exact_input(start: TurnStart) -> Any:
    """A turn's input as the graph was given it, tuples and all."""
    return restore_tuples(thaw(start.input), start.tuples)


def exact_update(end: StepEnd) -> Any:
    """A step's update as its node returned it."""
    update = restore_tuples(thaw(end.update), end.tuples)
    if not end.is_final:
        return update
    from langgraph.func import entrypoint  # It loads the whole runtime, which reading a run does not need.

    return entrypoint.final(**update)


def exact_response(call: CallEntry) -> Any:
    """A call's response as its caller got it."""
    response, extra = thaw(call.response), call.extra or {}
    if "artifact" in extra:
        response.artifact = extra["artifact"].thaw()
    return restore_tuples(response, extra.get("tuples"))


def result_of(response: object) -> Any:
    """A call's response as its reader wants it: of a tool's message, the content."""
    return response.content if isinstance(response, ToolMessage) else response


def call_usage(call: CallEntry) -> Usage:
    """The tokens that a model's call used. One whose answer was edited, or a simulator's, has them in `extra`."""
    kept = (call.extra or {}).get("usage")
    return Usage(*kept) if kept else usage_of(thaw(call.response))


def _paid_calls(tree: RunTree) -> list[tuple[CallEntry, int]]:
    """The calls that a model was really asked for, each with its tokens."""
    calls = (entry for entry in tree.entries if type(entry) is CallEntry and entry.source != "recorded")
    spent = (
        (call, call.tokens if call.kind == "model" and call.source == "live" else (call.extra or {}).get("paid"))
        for call in calls
    )
    return [(call, tokens) for call, tokens in spent if tokens is not None]


def _seconds(tree: RunTree) -> float:
    """How long the run's turns took, without the pauses between them."""
    turns = [(start, turn.ends.get(start.turn)) for turn in tree.turns for start in turn.starts]
    return sum(end.time - start.time for start, end in turns if end)


def _cost(paid: Sequence[tuple[CallEntry, int]], seconds: float) -> Cost:
    refused = Cost(model_calls=1, dollars=0.0)
    costs = (refused if call.error and not tokens else Cost.of_call(call_usage(call), tokens) for call, tokens in paid)
    return sum(costs, Cost(seconds=seconds))


def _lazy_plain(kept: Kept | None) -> Lazy:
    return NOTHING if kept is None else Lazy(lambda: plain(kept.thaw()))


def _lazy_exception(described: Sequence[Any], status: str = "failed") -> Lazy:
    return Lazy(partial(failures.details, described, status)) if described else NOTHING


def _pauses(turn: Turn) -> Iterator[int]:
    """The index of the last step of each invocation that was interrupted without a question."""
    for start in turn.starts:
        if (end := turn.ends.get(start.turn)) and end.status == "interrupted":
            steps = [step for step in turn.root.walk() if step.start.turn == start.turn]
            if (steps or start is turn.start) and not any(step.end and step.end.questions for step in steps):
                yield max((step.index for step in steps), default=turn.index)


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def _uuid(raw: bytes | None) -> str | None:
    return str(UUID(bytes=raw)) if raw else None


def _trace(start: TurnStart, run_id: bytes | None) -> dict[str, Any]:
    """A step's fields that link it to LangSmith, if its turn was traced."""
    if not start.trace:
        return {}
    return {"trace_id": _uuid(start.trace[0]), "trace_run_id": _uuid(run_id), "trace_project": start.trace[2]}


class _Builder:
    """Makes a tree's `Step`s in order, since each one's hash stands on its parents'."""

    def __init__(self, tree: RunTree) -> None:
        self.turns = {start.turn: start for turn in tree.turns for start in turn.starts}
        self.steps: dict[int, Step] = {}
        self.layers = itertools.count()
        tree.steps  # noqa: B018  Reading it numbers the steps.
        self.pauses = {index for turn in tree.turns for index in _pauses(turn)}

    def turn(self, turn: Turn, parents: tuple[str, ...]) -> tuple[str, ...]:
        """Build a turn's input step and all that follows it, and return the hashes of its last layer."""
        start = turn.start
        node = TURN_NODES[start.kind]
        routed = [call for step in turn.root.layers.get(0, {}).get(((), START), ()) for call in step.calls]
        calls = (*self._human_calls(turn), *_calls(routed, turn.index))
        action, output = _action_hash(node, calls), link(start.input_hash, *_observations(calls))
        step = Step(
            index=turn.index,
            node=node,
            path=(node,),
            kind="input" if start.kind == "continue" else start.kind,
            turn=turn.number,
            address=turn.root.address,
            layer=next(self.layers),
            parent_hashes=parents,
            action_hash=action,
            output_hash=output,
            hash=link(link(*parents), action, output),
            calls=calls,
            time=_moment(start.time),
            paused=turn.index in self.pauses,
            lazy_update=Lazy(partial(_fed, start)),
            **_trace(start, start.trace[1] if start.trace else None),
        )
        self.steps[turn.index] = step
        return self.scope(turn.root, (step.hash,))

    def scope(self, scope: Scope, parents: tuple[str, ...]) -> tuple[str, ...]:
        """Build a graph invocation's steps, and return the hashes of its last layer."""
        for layer in scope.ordered_layers():
            number, tips, linked = next(self.layers), [], link(*parents)
            for attempts in layer:
                tip = None
                for attempt, ran in enumerate(attempts):
                    if not ran.is_shown:
                        continue
                    step = self.step(ran, (tip,) if tip else parents, link(tip) if tip else linked, number, attempt)
                    # How far a step got before it was cut off is chance, so nothing stands on it.
                    tip = tip if step.status == "stopped" else step.hash
                if tip:
                    tips.append(tip)
            parents = tuple(tips) or parents
        return parents

    def step(self, ran: TreeStep, parents: tuple[str, ...], linked: str, layer: int, attempt: int) -> Step:
        """Build one step and its subgraphs. `linked` is the one hash of its `parents`."""
        start, end = ran.start, ran.end
        calls = _calls(ran.calls, ran.index)
        inner = sorted(link(*self.scope(scope, parents)) for scope in ran.scopes.values() if scope.layers)
        action = _action_hash(start.node, calls)
        wrote = (end.update_hash, end.patch_hash) if end else ()
        output = link(ran.status, *wrote, *_observations(calls), *inner)
        step = self.steps[ran.index] = Step(
            index=ran.index,
            node=start.node,
            path=ran.path,
            status=ran.status,
            turn=ran.turn.number,
            address=ran.address,
            layer=layer,
            enclosing=ran.outer.index if ran.outer else None,
            parent_hashes=parents,
            action_hash=action,
            output_hash=output,
            hash=link(linked, action, output),
            calls=calls,
            time=_moment(start.time),
            duration=end.duration if end else 0.0,
            error=failures.summary(end.error, end.status) if end else None,
            attempt=attempt,
            paused=ran.index in self.pauses,
            lazy_exception=_lazy_exception(end.error if end else (), ran.status),
            lazy_update=Lazy(partial(_update, ran)),
            lazy_patch=_lazy_plain(end.patch if end else None),
            **_trace(self.turns[start.turn], start.run_id),
        )
        return step

    def _human_calls(self, turn: Turn) -> Iterator[Call]:
        """A resume's answers, each as a call to a person."""
        for position, answer in enumerate(answers_of(turn)):
            yield Call(
                id=f"{turn.index}.{position}",
                kind="human",
                name=answer.asker.start.node,
                source=answer.source,
                step=turn.index,
                request_hash=answer.question_hash,
                response_hash=answer.answer_hash,
                time=_moment(turn.start.time),
                lazy_request=_lazy_plain(answer.question),
                lazy_response=_lazy_plain(answer.answer),
            )


def _fed(start: TurnStart) -> Any:
    """A turn's input, or an edit's values, as plain data."""
    fed = thaw(start.input)
    return plain(edited_values(fed) if start.kind == "edit" else fed)


def _update(ran: TreeStep) -> Any:
    """A step's update, or its questions, as plain data."""
    if ran.end and ran.end.questions:
        return {"__interrupt__": [plain(question[1].thaw()) for question in ran.end.questions]}
    update = plain(thaw(ran.end.update)) if ran.end else None
    return update.get("$plain", update) if isinstance(update, dict) else update


def _calls(calls: Sequence[TreeCall], index: int) -> tuple[Call, ...]:
    """A step's calls as public `Call`s. `index` is that step's."""
    ids = {call.label: f"{index}.{position}" for position, call in enumerate(calls)}
    return tuple(_call(call.entry, ids[call.label], index, ids.get(call.entry.inside)) for call in calls)


def _call(entry: CallEntry, id: str, index: int, parent: str | None) -> Call:
    return Call(
        id=id,
        kind=entry.kind,
        name=entry.name,
        source=entry.source,
        step=index,
        request_hash=entry.request_hash,
        response_hash=entry.response_hash,
        time=_moment(entry.time),
        duration=entry.duration,
        tokens=entry.tokens,
        error=failures.summary(entry.error),
        tool_call_id=entry.tool_call_id,
        parent=parent,
        stale=bool(entry.extra and entry.extra.get("stale")),
        trace_run_id=_uuid(entry.run_id),
        lazy_request=Lazy(lambda: plain_request(entry)),
        lazy_news=Lazy(lambda: plain_request(entry, only_new=True)),
        lazy_response=Lazy(lambda: (noted if entry.kind == "model" else plain)(result_of(thaw(entry.response)))),
        lazy_exception=_lazy_exception(entry.error),
    )


# Calls within a step may be concurrent, so their order is left out of both hashes.
def _action_hash(node: str, calls: Sequence[Call]) -> str:
    """The hash of what a step did: its node, its requests, and what its models answered."""
    decided = (f"{c.kind} {c.name} {c.request_hash} {c.response_hash if c.kind == 'model' else ''}" for c in calls)
    return link(node, *sorted(decided))


def _observations(calls: Sequence[Call]) -> list[str]:
    """The hashes of what a step learnt from all calls but its models'."""
    return sorted(call.request_hash + call.response_hash for call in calls if call.kind != "model")
