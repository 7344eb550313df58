"""Carrying out an analysis of one run, on its rebase if today's code does not replay it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from langgraph_multiverse.analysis.options import Options, refuse_unknown
from langgraph_multiverse.analysis.rollouts.rebasing import require_same_numbers
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.importing.rebase import OUTDATED
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.sync_async import Work, blocking

T = TypeVar("T")


def analyse(
    engine: Engine,
    analysis: Callable[..., Work[T]],
    run: RunLike,
    verifier: VerifierLike,
    options: Mapping[str, Any],
    known: Iterable[str],
) -> Work[T]:
    """Carry out `analysis(rollouts, run, **own options)`, with the options that all analyses take in `rollouts`."""
    refuse_unknown(options, known)
    shared = {name: value for name, value in options.items() if name in {*Options.__optional_keys__, "answer"}}
    # An analysis may start over, and an iterator would then be empty.
    own = {name: list(v) if isinstance(v, Iterator) else v for name, v in options.items() if name not in shared}
    rollouts = Rollouts(engine, verifier, task=analysis.__name__, **shared)
    recorded = yield from blocking(engine.history.run, run)
    # An analysis refuses bad options before it checks the run, since a judge is paid for that.
    with suppress(*OUTDATED):
        return (yield from rollouts.conduct(partial(analysis, rollouts, recorded, **own)))
    current = yield from rollouts.on_todays_code(recorded)
    if own.get("forced"):
        require_same_numbers(recorded, current, "forced")
    return (yield from rollouts.conduct(partial(analysis, rollouts, current, **own)))
