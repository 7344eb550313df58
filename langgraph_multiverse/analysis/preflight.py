"""What an analysis would lack and cost, told from the record and one replay of it. It stores nothing."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, cast

from langgraph_multiverse.advice import Advice, advice_of, way_out
from langgraph_multiverse.analysis.forecast import Forecast, forecast
from langgraph_multiverse.analysis.options import Options, Settings, checked, default_calls
from langgraph_multiverse.analysis.rollouts.budget import DEFAULT_DOLLARS, BudgetMeter
from langgraph_multiverse.analysis.rollouts.credibility import never_redone, served_whole
from langgraph_multiverse.analysis.rollouts.outcomes import count_model_calls, decisions
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.errors import SandboxError, UsageError
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.importing.rebase import OUTDATED
from langgraph_multiverse.records.analysis import Budget, Preflight
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.sandbox import Sandbox
from langgraph_multiverse.render.formats import count, money
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import require_replay
from langgraph_multiverse.replay.sandbox import OpenSandbox, SetUpError, in_sandbox
from langgraph_multiverse.sync_async import Work, blocking

NAMED = 8
"""How many tools a need names."""


def preflight(
    engine: Engine,
    given: RunLike | Iterable[RunLike],
    verifier: VerifierLike | None,
    task: str,
    options: Mapping[str, Any],
) -> Work[Preflight]:
    """What `task` would lack and cost on these runs, with these options."""
    settings = checked(cast(Options, {name: options[name] for name in options.keys() & Options.__optional_keys__}))
    failed = yield from blocking(_runs, engine, given)
    guards = yield from blocking(_runs, engine, options.get("guard") or ())
    if not failed or (failed[1:] and task != "repair"):
        raise UsageError(f"{task} takes one run, and got {len(failed)}.")
    policy = engine.policy.overridden_by(settings.policy)
    is_judged, needs = _verifier_needs(engine, verifier, settings, policy)
    is_whole = options.get("step") is None
    meter = BudgetMeter.for_given(settings.budget)
    for run in (*failed, *guards):
        needs += yield from _needs(engine, run, settings, policy, is_whole=is_whole)
        try:
            meter.expect_calls_of(run)
        except UsageError as error:
            needs.append(advice_of(error))
    user = policy.user or engine.assistant.given
    pays_user = user is not None and user != "recorded" and (isinstance(user, str) or hasattr(user, "invoke"))
    extras = {"is_judged": is_judged, "pays_user": pays_user}
    parts = [forecast(run, task, options, **extras) for run in failed]
    parts += [forecast(run, "guard", options, **extras) for run in guards]
    calls = sum(part.calls for part in parts)
    dollars = None if any(part.dollars is None for part in parts) else sum(part.dollars or 0 for part in parts)
    likely = Forecast(calls, sum(part.tokens for part in parts), dollars)
    allowed = default_calls(sum(map(count_model_calls, (*failed, *guards))))
    defaults = {"calls": allowed * (2 if task == "repair" else 1)} if settings.budget.calls is None else {}
    capped = {"dollars": DEFAULT_DOLLARS} if meter.is_capped and dollars else {}
    return _result(failed[0], task, needs, likely, settings.budget.model_copy(update=defaults | capped))


def _runs(engine: Engine, given: Any) -> list[Run]:
    several = isinstance(given, Iterable) and not isinstance(given, str | Run | Mapping)
    return [engine.history.run(each) for each in (given if several else [given])]


def _verifier_needs(
    engine: Engine, given: VerifierLike | None, settings: Settings, policy: ReplayPolicy
) -> tuple[bool, list[str]]:
    """Whether a model judges, and what it lacks. It is never called: a function may ask a model too."""
    if given is None:
        return False, []
    try:
        verifier = Verifier(given, settings.reference_outputs, settings.threshold, assistant=engine.assistant)
        verifier.require_sandbox(policy)
    except UsageError as error:
        return not callable(given), [advice_of(error)]
    return verifier.is_judge, []


def _needs(engine: Engine, run: Run, settings: Settings, policy: ReplayPolicy, *, is_whole: bool) -> Work[list[str]]:
    """What one run lacks for a verdict. Without `is_whole`, its rollouts would redo only one decision."""
    needs: list[str] = []
    if is_whole and run.status not in ("completed", "failed"):
        needs.append(f"Run {run.thread_id!r} is {run.status}, so it has no outcome yet. Resume it first.")
    if not decisions(run):
        needs.append(f"Run {run.thread_id!r} called no model, so no step of it can come out differently.")
    try:
        served = yield from require_replay(engine, run, settings.policy)
        needs += map(served_whole, never_redone(run, served))
    except (SetUpError, SandboxError) as error:
        needs.append(advice_of(error))
    except OUTDATED as error:
        why = str(error).splitlines()[0]
        needs.append(
            f"Today's code does not replay run {run.thread_id!r}, so it needs a rebase, which an analysis tries by "
            f"itself and for free. {why}"
        )
    if is_whole:
        with suppress(SetUpError, SandboxError):  # The replay has said so.
            sandbox = yield from in_sandbox(policy.sandbox, run, _given)
            needs += _unanswered(engine, run, policy, sandbox or Sandbox())
        needs += _unspoken(engine, run, policy)
    return needs


def _given(sandbox: OpenSandbox | None) -> Work[Sandbox | None]:
    yield from ()
    return sandbox.given if sandbox else None


def _unanswered(engine: Engine, run: Run, policy: ReplayPolicy, sandbox: Sandbox) -> list[str]:
    """The need for a sandbox or stubs, if some tool has neither.

    A rollout will probably call the run's tools with other arguments. If the run called none, the fault may be just
    that, so all of the graph's tools count.
    """
    if policy.simulator is not None or not (redone := decisions(run)):
        return []
    steps = [
        step for step in run.steps[redone[0].index :] if sandbox.nodes.isdisjoint((*step.path, "/".join(step.path)))
    ]
    hosts = {step.enclosing for step in run.steps}
    # A tool that runs a sub-agent is entered, and only the calls inside it need an answer.
    calls = [call for step in steps if step.index not in hosts for call in step.calls if call.parent is None]
    names = [call.name for call in calls if call.kind in ("tool", "effect")]
    if not any(call.kind in ("tool", "effect") for call in run.calls) and not sandbox.nodes:
        names = [name for node in engine.graph.nodes.values() for name in getattr(node.bound, "tools_by_name", ())]
    answered = {*policy.stubs, *policy.live_tools, *sandbox.tools}
    if not (missing := [name for name in dict.fromkeys(names) if name not in answered]):
        return []
    listed = ", ".join(map(repr, missing[:NAMED])) + (f" and {len(missing) - NAMED} more" if missing[NAMED:] else "")
    return [
        Advice(
            f"Rollouts will probably call {listed} in ways that are not on record, and be blocked. Give a ",
            way_out("sandbox"),
            ", answer each with a stub as in ",
            way_out("stub", name=missing[0]),
            ", or allow it by name ",
            way_out("in_live_lists"),
            ".",
            code="blocked",
        )
    ]


def _unspoken(engine: Engine, run: Run, policy: ReplayPolicy) -> list[str]:
    """The need for a user, if the conversation goes on after the first decision and nobody can play one."""
    first = next((step.index for step in decisions(run)), len(run.steps))
    later = sum(step.kind == "input" for step in run.steps[first:])
    if not later or policy.user is not None or engine.assistant:
        return []
    return [
        Advice(
            f"Run {run.thread_id!r} goes on for {count(later, 'turn')} after its first reply, and nobody can answer a "
            "new reply as the user. Give ",
            way_out("user"),
            " or ",
            way_out("assistant"),
            "; or ",
            way_out("recorded_user"),
            " if the later turns do not depend on the replies.",
            code="lacks_user",
        )
    ]


def _result(run: Run, task: str, needs: list[str], likely: Forecast, budget: Budget) -> Preflight:
    """The `Preflight` for a forecast, scaled down to the limit of the budget that it would reach first."""
    limits = (likely.calls, budget.calls), (likely.tokens, budget.tokens), (likely.dollars, budget.dollars)
    share = min([1.0, *(most / wanted for wanted, most in limits if wanted and most is not None)])
    calls, dollars = round(likely.calls * share), likely.dollars and likely.dollars * share
    summary = f"It will probably take about {_priced(likely.calls, likely.dollars)}."
    if share < 1:
        summary += f" The budget would stop it at about {_priced(calls, dollars)}."
    summary += " The model has no known price." if dollars is None else " Cached prompts may make that less."
    summary += "" if needs else " Nothing seems to be missing."
    found = {"needs": tuple(dict.fromkeys(needs)), "calls": calls, "dollars": dollars, "budget": budget}
    return Preflight.model_validate({"thread_id": run.thread_id, "task": task, "summary": summary, **found})


def _priced(calls: float, dollars: float | None) -> str:
    return count(round(calls), "live call") + ("" if dollars is None else f" and {money(dollars)}")
