"""The scales behind the SVG charts."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

MOST_LABELS = 12


class Scale(NamedTuple):
    """An axis, from values to positions."""

    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: float) -> float:
        share = (min(max(value, self.low), self.high) - self.low) / (self.high - self.low or 1)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[float]:
        """The values that get a grid line."""
        spacing = 0.25 if self.high - self.low <= 1.25 else 0.5 * math.ceil((self.high - self.low) / 2)
        return [n * spacing for n in range(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)]


def scale_for(estimates: Iterable[Mapping[str, float] | None], start: float, end: float, reach: float = 1) -> Scale:
    """An axis that has room for these estimates.

    From 0 to `reach`, and further by quarters where an interval needs it.
    """
    ends = [estimate[key] for estimate in estimates if estimate for key in ("low", "high")]
    return Scale(math.floor(min([0, *ends]) * 4) / 4, math.ceil(max([reach, *ends]) * 4) / 4, start, end)


def labelled(points: Sequence[Mapping[str, Any]], x: Scale, first: int | None) -> list[Mapping[str, Any]]:
    """The points whose labels have room, beginning with the step that matters most."""
    room = abs(x.end - x.start) / MOST_LABELS
    chosen: list[Mapping[str, Any]] = []
    for point in sorted(points, key=lambda point: point["step"] != first):
        if all(abs(x(point["step"]) - x(other["step"])) >= room for other in chosen):
            chosen.append(point)
    return chosen


def line(points: Sequence[Mapping[str, Any]], values: Iterable[float | None], x: Scale, y: Scale) -> str:
    """The `points` of an SVG polyline through the values that are known."""
    pairs = zip(points, values, strict=True)
    return " ".join(f"{x(point['step'])},{y(value)}" for point, value in pairs if value is not None)
