"""Which of a source's steps and calls each of today's stands for, whatever it asks."""

from collections import Counter, defaultdict
from collections.abc import Collection

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.tree import TreeCall, TreeStep, Turn
from langgraph_multiverse.replay.state.matcher import CallMatcher

_TaskKey = tuple[int, TreeStep | None, str, tuple[int, ...]]


class OrderMatcher(CallMatcher):
    """Pairs by order within a turn, since a node that is added or removed shifts every address after it.

    The nth execution of a node stands for the source's nth. A call gets the first unused one of its kind from that
    step, or else from that node. It gets another node's only if that node can no longer ask for it, so that a call
    which today's code adds is refused, and does not shift each later answer to the wrong question.
    """

    def __init__(self, base_run: BaseRun, fork_point: ForkPoint, nodes: Collection[str], *, is_inferred: bool) -> None:
        """`nodes` are the names in today's graph and its subgraphs."""
        super().__init__(base_run, fork_point)
        self._nodes, self._is_inferred = nodes, is_inferred
        self._steps: dict[_TaskKey, list[TreeStep]] = defaultdict(list)
        self._calls: dict[tuple[int, str], list[TreeCall]] = defaultdict(list)
        self._executions: Counter[_TaskKey] = Counter()
        self.counterparts: dict[TreeStep, TreeStep | None] = {}
        self._today: dict[TreeStep, TreeStep] = {}
        for step in base_run.tree.steps:
            self._steps[_task(step, step.outer)].append(step)
            for call in step.calls:
                self._calls[step.turn.number, call.entry.kind].append(call)

    def counterpart(self, step: TreeStep) -> TreeStep | None:
        if step not in self.counterparts:
            found = self.counterparts.get(step.leftovers[-1]) if step.leftovers else self._next_execution(step)
            self.counterparts[step] = found
            if found:
                self._today[found] = step
        return self.counterparts[step]

    def _next_execution(self, step: TreeStep) -> TreeStep | None:
        """The source's step for the same task that no earlier step of today's stands for."""
        outer = step.outer and self.counterpart(step.outer)
        if step.outer and outer is None:
            return None
        task = _task(step, outer)
        self._executions[task] += 1
        return next(iter(self._steps[task][self._executions[task] - 1 :]), None)

    def is_past_end(self, turn: Turn, layer: int) -> bool:
        """Whether today's graph has run all of the turn's steps that it still has nodes for, and made all its calls."""
        steps = list(turn.root.walk())
        has_all_steps = all(step in self._today or step.start.node not in self._nodes for step in steps)
        return has_all_steps and all(call in self.used or call.entry.error for step in steps for call in step.calls)

    def unused(self, turn: int, kind: str) -> list[TreeCall]:
        """The source's calls of one kind, in the turn with this number, that nothing has been served yet."""
        return [call for call in self._calls[turn, kind] if call not in self.used]

    def find(self, frame: CallFrame, step: TreeStep, hint: TreeCall | None) -> TreeCall | None:
        """The unused call of this turn that fits best: by tool call id, step, request, position and then node."""
        own = self.counterpart(step)

        def is_same(call: TreeCall) -> bool:
            return call.entry.request_hash == frame.request_hash

        def has_same_id(call: TreeCall) -> bool:
            return frame.tool_call_id is not None and call.entry.tool_call_id == frame.tool_call_id

        def fits(call: TreeCall) -> bool:
            is_namesake = frame.kind == "model" or call.entry.name == frame.name
            if not is_namesake or bool(call.entry.inside) != bool(frame.inside):
                return False
            if frame.kind == "store":
                return is_same(call)  # Another key's item is no answer.
            if frame.tool_call_id and call.entry.tool_call_id:
                return has_same_id(call) or is_same(call)
            return is_same(call) or _shares_node(call.step, step) or self._is_left_over(call.step)

        def rank(call: TreeCall) -> tuple[bool, ...]:
            # The very call that stands here comes first, or parallel calls of one step would swap answers.
            return has_same_id(call), call.step is own, is_same(call), call is hint, _shares_node(call.step, step)

        return max(filter(fits, self.unused(step.turn.number, frame.kind)), key=rank, default=None)

    def _is_left_over(self, step: TreeStep) -> bool:
        """Whether a source's step can no longer ask for its calls: its node is gone, or has run without asking."""
        if step.start.node not in self._nodes:
            return True
        return not self._is_inferred and step in self._today and self._today[step].end is not None


def _task(step: TreeStep, outer: TreeStep | None) -> _TaskKey:
    """What two executions of the same task have in common: the turn, the enclosing step, the node and its indices."""
    return step.turn.number, outer, step.start.node, tuple(step.start.indices)


def _shares_node(source: TreeStep, today: TreeStep) -> bool:
    """Whether two steps are of one node. A source may know only the outer node of a subgraph that made the call."""
    return today.path[: len(source.path)] == source.path
