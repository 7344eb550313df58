"""Two runs, aligned."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal, cast

from pydantic import Field, PlainSerializer, computed_field, field_serializer

from langgraph_multiverse.records.base import Lazy, Record, collector_paused
from langgraph_multiverse.records.changes import Change, align, brief, changes, printable
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.records.viewable import Viewable
from langgraph_multiverse.values.hashing import canonical

StepChange = Literal["same", "decision", "observation", "added", "removed"]

_LABELS = {"decision": "another decision", "observation": "same decision, another observation"}
_MARKS = {"decision": "!", "observation": "~", "added": "+", "removed": "-"}
_STEP_OUTLINE = {"index", "node", "path", "kind", "status", "turn", "action_hash", "output_hash", "hash"}


def _outline(step: Step) -> dict[str, Any]:
    """A step's place and hashes, which stand for it in a diff's JSON.

    Whole steps would repeat the conversation once for each model call.
    """
    return step.model_dump(include=_STEP_OUTLINE)


_Outlined = Annotated[Step, PlainSerializer(_outline)]


class AlignedStep(Record):
    """A step of the first run beside its counterpart in the second. Added or removed steps have none."""

    kind: StepChange
    """How they differ: in what was decided, only in what was observed, or not at all."""
    a: _Outlined | None = None
    """The first run's step."""
    b: _Outlined | None = None
    """The second run's step."""

    @property
    def step(self) -> Step:
        """`a` where there is one, else `b`."""
        return cast(Step, self.a or self.b)

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def changes(self) -> list[Change]:
        """What differs in the calls' arguments, results and answers, and then in the update. Ids are left out."""
        if self.a is None or self.b is None or self.kind == "same":
            return []
        found = [change for pair in self._call_pairs() for change in _call_changes(*pair)]
        for name in ("status", "error", "patch", "update"):
            found += changes(canonical(getattr(self.a, name)), canonical(getattr(self.b, name)), name)
        return found

    @property
    def request_changes(self) -> list[Change]:
        """What differs in what the model was sent. A step can be the same although this is not empty."""
        return [
            change
            for a, b in self._call_pairs()
            if a and b and a.kind == "model" and a.request_hash != b.request_hash
            for change in changes(canonical(a.request), canonical(b.request), "model request")
        ]

    def _call_pairs(self) -> Iterator[tuple[Call | None, Call | None]]:
        a, b = (step.calls if step else () for step in (self.a, self.b))
        return align(a, b, lambda c: (c.name, c.request_hash), lambda c: c.kind == "model" or c.name)


class Diff(Viewable):
    """Two runs, aligned. `str()` tells what changed; tokens and seconds are the second run's less the first's."""

    a: Run
    """The first run."""
    b: Run
    """The second run."""
    steps: tuple[AlignedStep, ...]
    """The steps of both, paired in order."""
    divergence: AlignedStep | None = None
    """The first place where the runs differ, in the innermost subgraph. None if their root hashes are equal."""
    first_divergence: _Outlined | None = None
    """The first run's step there. Where only the second has one, the first's next step, or else its last."""
    tokens: int = 0
    """The second run's tokens less the first's."""
    seconds: float = 0.0
    """The second run's seconds less the first's."""
    lazy_state: Lazy = Field(Lazy.of([]), exclude=True)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def identical(self) -> bool:
        """Whether both runs have one root hash and one final state."""
        return self.a.root_hash == self.b.root_hash and not self.state_changes

    @computed_field  # type: ignore[prop-decorator]
    @property
    def counts(self) -> dict[StepChange, int]:
        """How many steps there are with each kind of change."""
        return dict(Counter(step.kind for step in self.steps))

    @property
    def changed(self) -> list[AlignedStep]:
        """The steps that are not the same in both runs."""
        return [step for step in self.steps if step.kind != "same"]

    @property
    def state_changes(self) -> list[Change]:
        """From the first run's final state to the second's, with message and tool-call ids left out."""
        found: list[Change] = self.lazy_state.get()
        return found

    @computed_field  # type: ignore[prop-decorator]
    @property
    def state_patch(self) -> list[dict[str, Any]]:
        """`state_changes` as a JSON Patch (RFC 6902)."""
        return [change.as_operation() for change in self.state_changes]

    @field_serializer("a", "b")
    def _run_outline(self, run: Run) -> dict[str, Any]:
        return run.model_dump(include={"thread_id", "checkpoint_id", "status", "error", "root_hash"})

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from (("a", self.a.thread_id), ("b", self.b.thread_id))
        yield "first_divergence", self.first_divergence and self.first_divergence.index
        yield from self.counts.items()

    def _view(self, *, whole: bool) -> tuple[str, Any]:
        from langgraph_multiverse.records.views import NOTEBOOK_STEPS, diff_view
        from langgraph_multiverse.records.withheld import withheld_diff

        return "diff", diff_view(withheld_diff(self), limit=None if whole else NOTEBOOK_STEPS)

    def __str__(self) -> str:
        return self.describe()

    def describe(self, limit: int | None = 20) -> str:
        """The diff as text, with at most this many changed steps spelled out."""
        names = f"{self.a.thread_id!r} and {self.b.thread_id!r}"
        if self.first_divergence is None and self.state_changes:
            found = _at_most(10, self.state_changes)
            return "\n".join([f"Runs {names} took the same steps, but ended in different states.", *found])
        if self.first_divergence is None:
            return f"Runs {names} did the same, in {len(self.a.steps)} steps."
        counts = ", ".join(f"{count} {kind}" for kind, count in self.counts.items())
        lines = [
            f"Runs {names} first differ at step {self.first_divergence.index} ({_path(self.first_divergence)}).",
            f"Steps: {counts}. Tokens: {self.tokens:+}. Seconds: {self.seconds:+.2f}.",
        ]
        if self.a.status != self.b.status:
            lines.append(f"Status: {self.a.status}, then {self.b.status}.")
        for run, other, which in ((self.a, self.b, "first"), (self.b, self.a, "second")):
            if own := _own_actions(run, other):
                lines.append(f"Only the {which} called: {own}")
        with collector_paused():
            return "\n".join([*lines, "", *self._step_lines(limit), "", *self._state_lines()])

    def _step_lines(self, limit: int | None) -> Iterator[str]:
        shown = 0
        outer = {(step.a and step.a.enclosing, step.b and step.b.enclosing) for step in self.changed}
        for same, group in groupby(self.steps, lambda step: step.kind == "same"):
            if same:
                count = sum(1 for _ in group)
                yield f"  {count} same step{'s' * (count > 1)}"
                continue
            for step in group:
                if shown == limit:
                    yield f"  ... and {len(self.changed) - shown} more changed steps"
                    return
                shown += 1
                encloses = bool(step.a and step.b and (step.a.index, step.b.index) in outer)
                yield from _lines(step, is_first=step is self.divergence, encloses=encloses)

    def _state_lines(self) -> Iterator[str]:
        found = self.state_changes
        fields = Counter(change.path.split("/")[1] if change.path else "the value" for change in found)
        summary = ", ".join(f"{count} in {printable(name)}" for name, count in fields.most_common(10))
        yield f"Changes to the final state: {summary or 'none'}."
        # The steps above have shown how the messages changed.
        yield from _at_most(5, [change for change in found if not change.path.startswith("/messages/")])


class Sighting(Record):
    """Where a step stands in the store."""

    thread_id: str
    step: int
    output_hash: str


class UnstableAction(Record):
    """Steps that decided the same, and observed or wrote something else: a tool or a source that drifts."""

    action_hash: str
    path: tuple[str, ...]
    calls: tuple[str, ...]
    """The names of what the steps called."""
    sightings: tuple[Sighting, ...]


def _own_actions(run: Run, other: Run) -> str:
    """The tool calls that one run made and the other did not, in a line.

    Where all the wording differs, what one run did and the other did not is the gist.
    """
    spare = Counter((call.name, call.request_hash) for call in other.calls)
    by_name: dict[str, list[Call]] = {}
    for call in run.calls:
        spare[call.name, call.request_hash] -= 1
        if call.kind in ("tool", "effect") and spare[call.name, call.request_hash] < 0:
            by_name.setdefault(call.name, []).append(call)
    told = [
        f"{printable(name)} {len(calls)} times" if calls[1:] else f"{printable(name)}({brief(calls[0].request, 60)})"
        for name, calls in by_name.items()
    ]
    return ", ".join(told[:10] + ["..."] * (len(told) > 10))


def _call_changes(a: Call | None, b: Call | None) -> Iterator[Change]:
    if a and b:
        if a.kind != "model" and a.request_hash != b.request_hash:
            yield from changes(canonical(a.request), canonical(b.request), f"{a.name} arguments")
        if a.response_hash != b.response_hash:
            yield from _response_changes(a, b)
    elif a:
        yield Change(op="remove", path="", before=_gist(a), subject="call")
    elif b:
        yield Change(op="add", path="", after=_gist(b), subject="call")


def _response_changes(a: Call, b: Call) -> Iterator[Change]:
    subject = "model answer" if a.kind == "model" else f"{a.name} result"
    before, after = (call.error or canonical(call.plain_response) for call in (a, b))
    if a.kind == "model" and _tools_called(before) != _tools_called(after):
        yield Change(op="replace", path="", before=before, after=after, subject=subject)
    else:
        yield from changes(before, after, subject)


def _tools_called(answer: object) -> list[str]:
    return [call["name"] for call in answer.get("tool_calls", ())] if isinstance(answer, dict) else []


def _gist(call: Call) -> str:
    response = brief(call.error or canonical(call.plain_response), 100)
    return response if call.kind == "model" else f"{call.name}({brief(call.request, 100)}) -> {response}"


def _path(step: Step) -> str:
    return printable(" > ".join(step.path)) if step.kind == "node" else step.kind


def _lines(aligned: AlignedStep, *, is_first: bool, encloses: bool) -> Iterator[str]:
    step = aligned.step
    numbers = " ".join(f"{side.index if side else '':>3}" for side in (aligned.a, aligned.b))
    head = f"{_MARKS[aligned.kind]} {numbers}  {_path(step)}"
    if aligned.kind not in _LABELS:
        yield f"{head}: {'; '.join(map(_gist, step.calls[:3])) or _update_gist(step)}"
        return
    if encloses and not is_first:
        yield f"{head}: changed inside"
        return
    yield f"{head}: {_LABELS[aligned.kind] if step.kind == 'node' else 'changed'}"
    found = aligned.changes
    # An update mostly repeats what the calls returned.
    found = [change for change in found if change.subject != "update"] or found
    yield from _at_most(4, aligned.request_changes if is_first else [])
    yield from _at_most(4, found)


def _update_gist(step: Step) -> str:
    update = canonical(step.update)
    if isinstance(update, dict) and update.keys() == {"messages"} and isinstance(update["messages"], list):
        return "; ".join(map(brief, update["messages"][:3]))
    return brief(update)


def _at_most(limit: int, found: Sequence[Change]) -> Iterator[str]:
    yield from (f"           {line}" for change in found[:limit] for line in str(change).splitlines())
    if len(found) > limit:
        yield f"           ... and {len(found) - limit} more"
