"""Runs and diffs as they are shown to others: the same steps and hashes, with stand-ins for secrets."""

from collections.abc import Iterator
from typing import Any, TypeVar

from langgraph_multiverse.records.base import Lazy, collector_paused
from langgraph_multiverse.records.changes import changes
from langgraph_multiverse.records.diff import AlignedStep, Diff
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.values.hashing import canonical, plain
from langgraph_multiverse.values.withholding import Withholder

Part = TypeVar("Part", Run, Step, Call)


def read_runs(withholder: Withholder, *runs: Run) -> Withholder:
    """Have a withholder learn the secrets of these runs, and the names in them that must stay."""
    for run in runs:
        withholder.kept.update(step.node for step in run.steps)
        withholder.kept.update(call.name for call in run.calls)
        withholder.kept.update(() if withholder.redacts else [run.thread_id])
    with collector_paused():
        for run in runs:
            for value in _contents(run):
                withholder.read(value)
    return withholder


def withheld_run(run: Run, withholder: Withholder | None = None) -> Run:
    """A run with stand-ins for its secrets. It is only for showing: its values are plain data.

    A withholder that is given must have read the run.
    """
    withhold = (withholder or read_runs(Withholder(), run)).rewritten

    def rewritten(part: Part, **changes: Any) -> Part:
        def later(lazy: Lazy) -> Lazy:
            return Lazy(lambda: withhold(plain(lazy.peek())))

        lazy = {name: later(value) for name, value in vars(part).items() if isinstance(value, Lazy)}
        return part.model_copy(update={**lazy, "error": withhold(part.error), **changes})

    steps = tuple(rewritten(step, calls=tuple(map(rewritten, step.calls))) for step in run.steps)
    differences = tuple(each.model_validate(withhold(each.model_dump())) for each in run.differences)
    return rewritten(run, steps=steps, differences=differences, rebased_from=withhold(run.rebased_from))


def withheld_diff(diff: Diff, withholder: Withholder | None = None) -> Diff:
    """A diff with stand-ins for the secrets of both its runs."""
    withholder = withholder or read_runs(Withholder(), diff.a, diff.b)
    a, b = withheld_run(diff.a, withholder), withheld_run(diff.b, withholder)

    def moved(pair: AlignedStep) -> AlignedStep:
        return pair.model_copy(update={"a": pair.a and a.steps[pair.a.index], "b": pair.b and b.steps[pair.b.index]})

    steps = {id(pair): moved(pair) for pair in diff.steps}
    return diff.model_copy(
        update={
            "a": a,
            "b": b,
            "steps": tuple(steps.values()),
            "divergence": diff.divergence and (steps.get(id(diff.divergence)) or moved(diff.divergence)),
            "first_divergence": diff.first_divergence and a.steps[diff.first_divergence.index],
            "lazy_state": Lazy(lambda: list(changes(canonical(a.values), canonical(b.values)))),
        }
    )


def _contents(run: Run) -> Iterator[Any]:
    for turn in run.tree.turns if run.tree else ():
        yield turn.start.settings and turn.start.settings.thaw()
    earlier: dict[str, Any] = {}
    for step in run.steps:
        yield step.lazy_update.peek(), step.patch, step.error, step.exception
        for call in step.calls:
            request = (news := call.lazy_news.peek()) or call.request
            if news and call.kind == "model":  # Most of its request is the tools of the one before.
                request, earlier = {key: each for key, each in news.items() if each != earlier.get(key)}, news
            yield request, call.lazy_response.peek(), call.error, call.exception
    yield run.inputs, run.values, plain(run.values), run.error, [each.detail for each in run.differences]
