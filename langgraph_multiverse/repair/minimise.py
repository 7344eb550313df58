"""Delta debugging of a fix: over its interventions, then within each one. `FixEvaluator.order` says what is smaller."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from langgraph_multiverse.analysis.stats.groups import Group, shrink
from langgraph_multiverse.records.interventions import Intervention, ToolArgsPatch, ToolMask, ToolSchemaPatch
from langgraph_multiverse.repair import wording
from langgraph_multiverse.repair.changes import Fix, TextChange, reworded, texts
from langgraph_multiverse.repair.evaluator import Care, FixEvaluator
from langgraph_multiverse.sync_async import Work

MAX_WORDS = 40
"""An edit of more words than this is left at whole sentences."""
MAX_TRIES = 150
"""Smaller texts that are tried for one fix."""
RESERVE = 35
"""Rollouts' worth of the budget that shrinking text leaves for the confirmation."""

Works = Callable[[Fix, Care], Work[bool]]
Parts = tuple[int, Callable[[Group], Intervention]]
"""How many parts an intervention has, and the intervention that keeps only some."""


class Shrinker:
    """Invariant: `fix` works, and each new one is smaller than the last."""

    def __init__(self, evaluator: FixEvaluator, fix: Fix, works: Works) -> None:
        self.fix = fix
        self.finished = True
        self._evaluator = evaluator
        self._works = works
        self._tried: set[Fix] = set()

    def drop_interventions(self) -> Work[None]:
        yield from self._reduce(len(fix := self.fix), lambda kept: tuple(fix[i] for i in kept))

    def shrink_everything(self) -> Work[None]:
        last = None
        while last != self.fix:
            yield from self.drop_interventions()
            last = self.fix
            for position in range(len(last)):
                yield from self._keep_tool(position)
                # The screens of a fix that only helps are too coarse to tell what one word does.
                for split in (_fields, _sentences) if self._evaluator.hope else (_fields, _sentences, _words):
                    change = self._evaluator.changes(self.fix[position])[0]
                    for count, build in split(change):
                        yield from self._reduce(count, partial(_swapped, self.fix, position, build), optional=True)

    def _keep_tool(self, position: int) -> Work[None]:
        """A tool that misleads may do so by its description alone."""
        if isinstance(mask := self.fix[position], ToolMask):
            fix = _swapped(self.fix, position, lambda _: ToolSchemaPatch(target=mask.target, value=""), ())
            if (yield from self._is_better(fix, "fair", optional=True)):
                self.fix = fix

    def _reduce(self, count: int, build: Callable[[Group], Fix], *, optional: bool = False) -> Work[None]:
        """Halve in haste, or with care if that misled; then take away single parts until none can go."""

        def passes(kept: Group, care: Care = "fair") -> Work[bool]:
            return self._is_better(build(tuple(sorted(kept))), care, optional=optional)

        kept = everything = tuple(range(count))
        for test in (partial(passes, care="hasty"), passes) if count > 1 else ():
            if len(found := (yield from shrink(everything, test))) == count:
                break
            if (yield from passes(found)):
                kept, self.fix = found, build(tuple(sorted(found)))
                break
        for part in kept:
            if (rest := tuple(other for other in kept if other != part)) and (yield from passes(rest)):
                kept, self.fix = rest, build(tuple(sorted(rest)))

    def _is_better(self, fix: Fix, care: Care, *, optional: bool) -> Work[bool]:
        evaluator = self._evaluator
        if (
            evaluator.fitting(fix) != fix
            or evaluator.objection(fix)
            or evaluator.order(fix) >= evaluator.order(self.fix)
        ):
            return False
        if optional and fix not in self._tried:
            if len(self._tried) >= MAX_TRIES or evaluator.rollouts.meter.lacking(RESERVE * evaluator.arm(fix).price):
                self.finished = False
                return False
            self._tried.add(fix)
        return (yield from self._works(fix, care))


def _swapped(fix: Fix, position: int, build: Callable[[Group], Intervention], kept: Group) -> Fix:
    return (*fix[:position], build(kept), *fix[position + 1 :])


def _fields(change: TextChange) -> Iterator[Parts]:
    """The keys of a merge, or the operations of a patch that is not on text."""
    intervention = change.intervention
    merged = intervention.merge
    if isinstance(intervention, ToolArgsPatch) and isinstance(change.new, dict) and change.old.keys() <= {*change.new}:
        merged = change.new
    items: Sequence[Any] = list(merged.items()) if merged else () if texts(change) else intervention.ops or ()

    def build(kept: Group) -> Intervention:
        chosen = [items[i] for i in kept]
        payload: dict[str, Any] = {"merge": dict(chosen)} if merged else {"ops": chosen}
        return type(intervention)(target=intervention.target, **payload)

    yield len(items), build


def _sentences(change: TextChange) -> Iterator[Parts]:
    return _pieces(change, wording.by_sentence)


def _words(change: TextChange) -> Iterator[Parts]:
    return (parts for parts in _pieces(change, wording.by_word) if parts[0] <= MAX_WORDS)


def _pieces(change: TextChange, split: Callable[[str, str], list[wording.Piece]]) -> Iterator[Parts]:
    if both := texts(change):
        pieces = split(*both)
        changed = [position for position, piece in enumerate(pieces) if wording.differs(piece)]

        def build(kept: Group) -> Intervention:
            after = wording.assemble(pieces, {changed[i] for i in kept})
            return reworded(change, both[0], after) if after.split() != both[0].split() else change.intervention

        yield len(changed), build
