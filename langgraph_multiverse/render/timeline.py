"""The geometry of a timeline: a row for each step and branch, and the rails that join them.

Time runs down. Parallel steps fan out into lanes of their own, and a subgraph's steps run beside their parent's.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

ROW = 48
"""The style sheet gives rows this height too."""
LANE = 14
MARGIN = 20
MOST_PARALLEL = 4
MOST_LANES = 9
MOST_BRANCHES = 4
"""At one step. The others are counted in the last row."""

Data = Mapping[str, Any]


class TimelineRow(NamedTuple):
    """Where one step is drawn."""

    x: int
    y: int
    step: Data | None = None
    branch: Data | None = None
    more: int = 0
    parallel: int = 1


class TimelineLayout(NamedTuple):
    """Where all the steps of a run, and the lines between them, are drawn."""

    rows: list[TimelineRow]
    rails: str
    inner_rails: str
    forks: str
    width: int
    height: int


def lay_out(steps: Sequence[Data], branches: Sequence[Data] = ()) -> TimelineLayout:
    """Place steps and branches in rows and lanes.

    `steps` is any stretch of a run's, in order. Each branch leaves just before its `step`.
    """
    return _Layout(steps, branches).timeline()


def _x(lane: int) -> int:
    return MARGIN + LANE * min(lane, MOST_LANES)


def _bend(x: int, y: int, to_x: int, to_y: int) -> str:
    middle = (y + to_y) // 2
    return f"C{x} {middle} {to_x} {middle} {to_x} {to_y}"


class _Layout:
    """Works out a timeline: rows get their heights in order, and then each graph places its steps in lanes."""

    def __init__(self, steps: Sequence[Data], branches: Sequence[Data]) -> None:
        self.steps = steps
        self.forks: dict[int, list[Data]] = defaultdict(list)
        for branch in branches:
            self.forks[branch["step"]].append(branch)
        self.inside: dict[int | None, list[Data]] = defaultdict(list)
        self.y: dict[int, int] = {}
        self.height = 0
        for step in steps:
            self.height += ROW * (min(len(self.forks[step["index"]]), MOST_BRANCHES) + 1)
            self.y[step["index"]] = self.height - ROW // 2
            self.inside[step["enclosing"] if step["enclosing"] in self.y else None].append(step)
        self.placed: dict[int, TimelineRow] = {}
        self.trunk_x: dict[int, int] = {}
        self.paths: dict[bool, list[str]] = {False: [], True: []}

    def timeline(self) -> TimelineLayout:
        if self.steps:
            self.graph(None, 0, self.y[self.steps[0]["index"]])
        fork_x = max((row.x for row in self.placed.values()), default=MARGIN) + LANE + 4
        rows, forks = [], []
        for step in self.steps:
            index = step["index"]
            rows += self.branch_rows(index, fork_x, self.y[index] - ROW)
            rows.append(self.placed[index])
        if self.steps:
            end = self.steps[-1]["index"] + 1
            self.height += ROW * min(len(self.forks[end]), MOST_BRANCHES)
            rows += self.branch_rows(end, fork_x, self.height - ROW // 2)
        for row in rows:
            if row.branch:
                x, top = self.trunk_x.get(row.branch["step"], MARGIN), row.y - ROW // 2
                forks.append(f"M{x} {top}{_bend(x, top, row.x, row.y)}")
        width = max((row.x for row in rows), default=0) + MARGIN - 4
        return TimelineLayout(
            rows, "".join(self.paths[False]), "".join(self.paths[True]), "".join(forks), width, self.height
        )

    def branch_rows(self, index: int, x: int, last_y: int) -> list[TimelineRow]:
        shown = self.forks[index][-MOST_BRANCHES:]
        left_out = len(self.forks[index]) - len(shown)
        return [
            TimelineRow(
                x, last_y - ROW * (len(shown) - 1 - position), branch=branch, more=left_out * (branch is shown[-1])
            )
            for position, branch in enumerate(shown)
        ]

    def graph(self, outer: int | None, lane: int, start: int) -> int:
        """Place the steps of one graph, and return where its last row ends."""
        paths, trunk, bottom = self.paths[outer is not None], _x(lane), start
        layers = [list(layer) for _, layer in groupby(self.inside[outer], lambda step: step["layer"])]
        for layer in layers:
            # The attempts of a step that was retried share its task, and so its lane.
            tasks = {task: at for at, task in enumerate(dict.fromkeys(step["task"] for step in layer if step["task"]))}
            width, top = min(len(tasks) or 1, MOST_PARALLEL), self.y[layer[0]["index"]] - ROW // 2
            paths.append(f"M{trunk} {bottom}V{max(top, bottom)}")
            for step in layer:
                index, x = step["index"], _x(lane + min(tasks.get(step["task"], 0), width - 1))
                self.placed[index] = TimelineRow(x, self.y[index], step, parallel=len(tasks))
                self.trunk_x[index] = trunk
                bottom = self.y[index] + ROW // 2
                if self.inside[index]:
                    self.paths[True].append(f"M{x} {self.y[index]}{_bend(x, self.y[index], _x(lane + width), bottom)}")
                    bottom = self.graph(index, lane + width, bottom)
            last = layer is layers[-1] and width == 1
            paths.append(f"M{trunk} {max(top, start)}V{self.y[layer[-1]['index']] if last else bottom}")
            for x in sorted({_x(lane + other) for other in range(1, width)}):
                out, back = top + ROW // 2, bottom - ROW // 2
                paths.append(f"M{trunk} {top}{_bend(trunk, top, x, out)}V{back}{_bend(x, back, trunk, bottom)}")
        return bottom
