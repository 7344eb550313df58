"""Judging a stored run, outside any rollout."""

from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.plan import Meter
from langgraph_multiverse.replay.rollouts import new_runner
from langgraph_multiverse.sync_async import Work


def score_stored(
    engine: Engine, run: Run, verifier: Verifier, given: ReplayPolicy | None, meter: Meter | None = None
) -> Work[float]:
    """A stored run's score. A verifier that takes the world gets a new sandbox, brought to the run's end."""
    branch = engine.history.branch(run.branch_id).policy if run.branch_id else None
    policy = engine.policy.overridden_by(branch).overridden_by(given)
    verifier.require_sandbox(policy)
    if not verifier.wants_world:
        return (yield from verifier.score(run, None, meter))
    runner = yield from new_runner(engine, run, ReplayPolicy(sandbox=policy.sandbox))
    return (yield from runner.rehearse(verifier.score, keeps_starts=False))
