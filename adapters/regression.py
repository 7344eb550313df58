"""An export as a regression test: does today's code still do what the recorded run did?"""

import copy
import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

from langgraph.checkpoint.serde.event_hooks import SerdeEvent, register_serde_event_listener
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langsmith import tracing_context

from langgraph_multiverse import (
    Branch,
    Multiverse,
    MultiverseError,
    MultiverseSaver,
    NotFoundError,
    ReplayError,
    ReplayPolicy,
    Run,
    UsageError,
)

GraphSource: TypeAlias = (
    "Pregel[Any, Any, Any, Any] | StateGraph[Any, Any, Any, Any] | Multiverse | Callable[[], object] | str"
)


class Regression(MultiverseError, AssertionError):
    """Today's code does not do what the export recorded, or the verifier rejects the result."""


def check(
    graph: GraphSource,
    path: str | os.PathLike[str],
    *,
    branch: str | None = None,
    replay: str | None = None,
    fixed: bool = False,
    rebase: bool = False,
    verifier: Callable[..., object] | None = None,
    reference_outputs: Any = None,
    threshold: float = 0.5,
    policy: ReplayPolicy | Mapping[str, Any] | None = None,
    context: Any = None,
    trusted: bool = False,
) -> Run:
    """Replay the file's run in memory, with no live call, and return the replay if it is faithful.

    `graph` is a compiled graph, a `StateGraph`, a `Multiverse`, a function that gives one, or `"module:name"`.
    `branch` replays that branch's latest stored replay, and `replay` the one with that thread id. With `fixed`, the
    branch's interventions are left out, so the test passes only once today's code sends the patched requests itself.
    With `rebase`, requests may be worded otherwise: the tool calls and the outcome must be as recorded.
    """
    stated = dict(policy or {}) if not isinstance(policy, ReplayPolicy) else _stated(policy)
    with tracing_context(enabled=False), _telling_of_unbuilt_classes():
        mv = _in_memory(graph, context)
        recorded = _chosen(mv, mv.load(Path(path), trusted=trusted), branch, replay)
        if fixed and (isinstance(recorded, Branch) or recorded.branch_id is None):
            raise UsageError("fixed=True needs a stored replay of a branch. Name it with branch= or replay=.")
        if isinstance(recorded, Branch) and verifier is None:
            raise UsageError(f"Branch {recorded.name!r} has no stored replay to compare with, so give a verifier.")
        if rebase and (isinstance(recorded, Branch) or recorded.branch_id):
            raise UsageError("rebase=True takes the file's own run. A branch's interventions were aimed at other code.")
        if rebase and isinstance(recorded, Run):
            recorded = _rebased(mv, recorded, path)
        try:
            subject = recorded.model_copy(update={"branch_id": None}) if fixed else recorded
            replayed = mv.replay(subject, policy={**stated, "models": "recorded"})
        except ReplayError as error:
            raise Regression(f"{path} does not replay with today's code.\n{_cause(error)}") from None
        if isinstance(recorded, Run):
            _compare(mv, recorded, replayed, path)
    if verifier is not None and replayed.status != "completed":
        raise Regression(f"The replay of {path} is {replayed.status}, so it cannot pass. {replayed.error or ''}")
    if verifier is not None:
        score = mv.score(replayed, verifier, reference_outputs=reference_outputs) or 0.0
        if score < threshold:
            raise Regression(f"{path} replays, but the verifier gives it {score:g}, below {threshold:g}.")
    return replayed


@contextmanager
def _telling_of_unbuilt_classes() -> Iterator[None]:
    events: list[SerdeEvent] = []
    unregister = register_serde_event_listener(events.append)
    try:
        yield
    except Regression as error:
        if names := sorted({f"{e['module']}.{e['name']}" for e in events if e["kind"] == "msgpack_blocked"}):
            raise Regression(
                f"{error}\nThe file holds {', '.join(names)}, which no schema of the graph names, so the graph got "
                "plain fields instead. If you made the file yourself, pass trusted=True."
            ) from None
        raise
    finally:
        unregister()


def _stated(policy: ReplayPolicy) -> dict[str, Any]:
    return {name: getattr(policy, name) for name in policy.model_fields_set}


def _in_memory(given: GraphSource, context: Any) -> Multiverse:
    """The graph's own database is never opened, and a `Multiverse`'s policy, which may allow live calls, is left."""
    found: object = pkgutil.resolve_name(given) if isinstance(given, str) else given
    if callable(found) and not isinstance(found, Pregel):
        found = found()
    settings = {"context": context}
    if isinstance(found, Multiverse):
        settings = {"context": found.engine.context if context is None else context}
        settings |= {"virtual_time": found.engine.virtual_time, "factory": found.engine.factory}
        found = found.engine.graph
    graph = found.compile() if isinstance(found, StateGraph) else found
    if not isinstance(graph, Pregel):
        raise UsageError(f"Expected a graph, a Multiverse or a function that gives one, not {type(graph).__name__}.")
    graph = copy.copy(graph)  # `Pregel.copy` forgets which classes a strict serializer may build.
    graph.checkpointer = MultiverseSaver(":memory:", serde=getattr(graph.checkpointer, "serde", None))
    return Multiverse(graph, **settings)


def _chosen(mv: Multiverse, run: Run, branch: str | None, replay: str | None) -> Run | Branch:
    if branch is None:
        return run if replay is None else mv.run(replay)
    found = mv.branch(branch)
    stored = [each.thread_id for each in mv.replays(found)]
    if replay is not None and replay not in stored:
        raise NotFoundError(f"Branch {found.name!r} has no replay {replay!r}. It has: {', '.join(stored) or 'none'}.")
    return mv.run(replay or stored[-1]) if stored else found


def _cause(error: ReplayError) -> str:
    """The error less its advice on allowing live calls, which a test never makes."""
    told = error.advice.facts.get("problem", str(error))
    return f"{told}\nIf the change is meant, record the run again and export it to this file."


def _rebased(mv: Multiverse, recorded: Run, path: object) -> Run:
    try:
        run = mv.rebase(recorded)
    except ReplayError as error:
        raise Regression(f"{path} does not fit today's code.\n{_cause(error)}") from None
    then, now = _conduct(recorded), _conduct(run)
    new = (each for each in run.differences if each not in recorded.differences)
    changed = [name for name in then if then[name] != now[name]]
    if changed := changed + ["final state"] * any(each.kind == "state" for each in new):
        told = "\n".join(map(str, run.differences))
        raise Regression(f"Today's code does not keep the {' and the '.join(changed)} of {path}.\n{told}")
    return run


def _conduct(run: Run) -> dict[str, Any]:
    """What a rebase must keep. Calls that ran side by side are in no order."""
    layers: dict[int, list[tuple[str, str]]] = {}
    for call in run.calls:
        if call.kind in ("tool", "effect") or (call.kind == "store" and call.name in ("put", "delete")):
            layers.setdefault(run.steps[call.step].layer, []).append((call.name, call.request_hash))
    return {"tool calls": [sorted(calls) for calls in layers.values()], "outcome": (run.status, run.error)}


def _compare(mv: Multiverse, recorded: Run, replayed: Run, path: object) -> None:
    trust = replayed.trust
    if trust is None or trust.faithful:
        return
    if not (diff := mv.diff(recorded, replayed)).identical:
        raise Regression(f"{path} replays differently with today's code.\n{diff}")
    why = f"{trust.escaped[0]} escaped the record" if trust.escaped else f"call {', '.join(trust.live)} ran live"
    raise Regression(f"The replay of {path} proves nothing: {why}.")
