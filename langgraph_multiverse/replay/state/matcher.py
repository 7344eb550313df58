"""Which recorded call answers a request, and whether its answer can still be believed."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.edits import edited_values
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.journal.message_ids import map_updates
from langgraph_multiverse.journal.tree import TreeCall, TreeStep, Turn
from langgraph_multiverse.values.hashing import digest


class CallMatcher:
    """Pairs a replay's steps and calls with the base run's, and serves each recorded call at most once.

    Steps pair by address, which holds nothing random. Calls pair by the hash of their request, so one that has moved to
    another step is still found. An equal request does not prove an equal answer, though: `is_stale` and `same_state`
    tell whether a tool's world or its state may have changed. Callers hold the replay's lock.
    """

    def __init__(self, base_run: BaseRun, fork_point: ForkPoint) -> None:
        self.base_run = base_run
        self.fork_point = fork_point
        self.used: set[TreeCall] = set()
        self._acted_otherwise = False
        """A tool or effect was called in a way that the base run never did."""
        self._unskipped = 0
        self._writes: dict[int, dict[str, str]] = {}

    def counterpart(self, step: TreeStep) -> TreeStep | None:
        """The recorded step that a replay's step stands for."""
        return self.base_run.tree.by_address.get(step.address)

    def is_past_end(self, turn: Turn, layer: int) -> bool:
        """Whether a replay that is about to run this layer has done all that the recorded turn did."""
        return layer > turn.root.depth

    def is_kept(self, call: TreeCall) -> bool:
        """Whether a recorded call lies before the fork point, and so is served whatever has changed."""
        return self.fork_point.keeps_call(call.step.address, call.label)

    def find(self, frame: CallFrame, step: TreeStep, hint: TreeCall | None) -> TreeCall | None:
        """The unused call with this request: of this very step if there is one, else the first of the nearest."""
        if (
            hint
            and (hint.entry.name, hint.entry.request_hash) == (frame.name, frame.request_hash)
            and hint not in self.used
        ):
            return hint
        best, best_rank = None, -1
        for call in self.base_run.by_request.get((frame.name, frame.request_hash), ()):
            if call in self.used or call.entry.kind != frame.kind:
                continue
            if call.step.address == step.address:
                return call
            same_node = call.step.path == step.path
            rank = same_node * 2 + (call.step.turn.number == step.turn.number)
            if rank > best_rank and (same_node or frame.kind != "model") and not self.is_kept(call):
                best, best_rank = call, rank
        return best

    def use(self, call: TreeCall) -> None:
        self.used.add(call)

    def release(self, calls: Iterable[TreeCall]) -> None:
        """Let calls be served again, because what they were served to has been lost."""
        self.used.difference_update(calls)

    def note_other_action(self) -> None:
        """Note a tool or effect call that the base run never made. From now on any recorded result may be stale."""
        self._acted_otherwise = True

    def of_name(self, name: str) -> list[TreeCall]:
        """The recorded calls of one tool or effect, used or not."""
        return [call for call in self.base_run.actions if call.entry.name == name]

    def is_stale(self, call: TreeCall, pure: Collection[str]) -> bool:
        """Whether the world that the call saw was shaped by other actions than this replay's."""
        if self._acted_otherwise:
            return True
        actions = self.base_run.actions
        while self._unskipped < len(actions):
            action = actions[self._unskipped]
            if not (action in self.used or action.entry.error or action.entry.name in pure or self.is_kept(action)):
                return _ran_before(action.step, call.step) or (
                    action.step is call.step and action.entry.time + action.entry.duration < call.entry.time
                )
            self._unskipped += 1
        return False

    def same_state(self, step: TreeStep, recorded: TreeStep, fields: Collection[str] | None) -> bool:
        """Whether these fields, or all, were written alike up to the two steps. Reducers are deterministic."""
        if step.outer or recorded.outer:
            outers = step.outer, recorded.outer
            if step.start.scope != recorded.start.scope or not (outers[0] and outers[1]):
                return False
            made = {(call.label, call.entry.response_hash) for call in outers[0].calls}
            if not made <= {(call.label, call.entry.response_hash) for call in outers[1].calls}:
                return False
            if not self.same_state(outers[0], outers[1], None):
                return False
        was_patched = thaw(recorded.end.patch) if recorded.end else None
        if digest(_only(step.patch, fields)) != digest(_only(was_patched, fields)):
            return False
        now, then = list(_writers(step)), list(_writers(recorded))
        alike = next(
            (i for i, pair in enumerate(zip(now, then, strict=False)) if not _same(*pair)),
            min(len(now), len(then)),
        )
        return self._written(now[alike:], fields) == self._written(then[alike:], fields)

    def _written(self, writers: Iterable[Turn | TreeStep], fields: Collection[str] | None) -> dict[str, list[str]]:
        """By field, the hashes of what these turns and steps wrote, in order."""
        history: dict[str, list[str]] = {}
        for writer in writers:
            if id(writer) not in self._writes:
                self._writes[id(writer)] = _write_hashes(writer)
            for name, written in self._writes[id(writer)].items():
                if fields is None or name in fields or name == "__root__":
                    history.setdefault(name, []).append(written)
        return history


def _only(patch: Mapping[str, Any] | None, fields: Collection[str] | None) -> dict[str, Any]:
    return {name: value for name, value in (patch or {}).items() if fields is None or name in fields}


def _ran_before(one: TreeStep, other: TreeStep) -> bool:
    """Parallel steps, and a step and its own subgraph, are in no order."""
    if one.turn is not other.turn:
        return one.turn.position < other.turn.position
    ours, theirs = list(_outward(one))[::-1], list(_outward(other))[::-1]
    for a, b in zip(ours, theirs, strict=False):
        if a is not b:
            return a.scope is b.scope and a.start.superstep < b.start.superstep
    return False


def _outward(step: TreeStep | None) -> Iterator[TreeStep]:
    while step:
        yield step
        step = step.outer


def _writers(step: TreeStep) -> Iterator[Turn | TreeStep]:
    """What wrote to the step's graph before it."""
    turns: list[Turn] = []
    turn: Turn | None = None if step.outer else step.turn
    while turn:
        turns.append(turn)
        turn = turn.previous
    for owner in reversed(turns) if turns else [None]:
        if owner:
            yield owner
        scope = owner.root if owner else step.scope
        for layer in scope.ordered_layers():
            if scope is step.scope and layer[0][0].start.superstep >= step.start.superstep:
                return
            yield from (attempts[-1] for attempts in layer if attempts[-1].status == "completed")


def _same(one: Turn | TreeStep, other: Turn | TreeStep) -> bool:
    """Whether two turns or steps wrote the same, as their stored hashes tell."""
    if isinstance(one, Turn) or isinstance(other, Turn):
        return isinstance(one, Turn) and isinstance(other, Turn) and one.start.input_hash == other.start.input_hash
    sent = [
        [c.entry.response_hash for c in s.calls if c.entry.extra and "writes" in c.entry.extra] for s in (one, other)
    ]
    ends = [end and (end.update_hash, end.patch_hash) for end in (one.end, other.end)]
    return ends[0] == ends[1] and sent[0] == sent[1]


def _write_hashes(writer: Turn | TreeStep) -> dict[str, str]:
    """By field, a hash of all that a turn or a step wrote to it."""
    writes: dict[str, list[Any]] = {}

    def note(name: str, value: object) -> Any:
        writes.setdefault(name, []).append(value)
        return value

    if isinstance(writer, Turn):
        fed = thaw(writer.start.input)
        map_updates(edited_values(fed) if writer.start.kind == "edit" else fed, note)
    elif writer.end:
        for name, value in (thaw(writer.end.patch) or {}).items():
            note(name, {"set": value})
        for call in writer.calls:
            for name, value in thaw((call.entry.extra or {}).get("writes")) or ():
                note(name, value)
        update = thaw(writer.end.update)
        map_updates(update.get("$plain", update) if isinstance(update, dict) else update, note)
    return {name: digest({name: values}) for name, values in writes.items()}
