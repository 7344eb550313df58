"""One version of the graph, which goes through recorded runs and rolls them out, all in memory."""

import secrets
from typing import Any, Unpack

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_multiverse.analysis.options import longest_rollout
from langgraph_multiverse.analysis.rollouts.scoring import Rolled, Scorer, roll
from langgraph_multiverse.compat.graphs import copy_graph
from langgraph_multiverse.errors import ReplayError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.importer import record_anew
from langgraph_multiverse.importing.rebase import RecordedRun
from langgraph_multiverse.records.policy import PolicyKeys, ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.plan import Meter
from langgraph_multiverse.replay.rollouts import RolloutRunner, just_the_run, new_runner
from langgraph_multiverse.replay.sandbox import OpenSandbox, in_sandbox
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work


class Version:
    """A graph on a scratch database, with today's policy, context and assistant."""

    def __init__(
        self,
        graph: "Pregel[Any, Any, Any, Any] | StateGraph[Any, Any, Any, Any]",
        settings: dict[str, Any],
        scratch: MultiverseSaver,
        originals: dict[str, Run],
    ) -> None:
        """`originals` has the recorded run behind each scratch thread. The user's sandbox is shown that one."""
        self._originals = originals
        if sandbox := settings["policy"].sandbox:
            shown = ReplayPolicy(sandbox=lambda run: sandbox(originals.get(run.thread_id, run)))
            settings = settings | {"policy": settings["policy"].overridden_by(shown)}
        graph = graph.compile() if isinstance(graph, StateGraph) else graph
        if not isinstance(graph, Pregel):
            raise UsageError(f"The baseline is the graph as it was, compiled, and not {type(graph).__name__}.")
        self.engine = Engine(copy_graph(graph, checkpointer=scratch), **settings)

    def rebase(self, run: Run, history: History) -> Work[Run]:
        """The run as this version makes it from the recorded answers. `history` holds the run."""
        thread_id = secrets.token_hex(8)
        self._originals[thread_id] = self._originals.get(run.thread_id, run)

        def record(sandbox: OpenSandbox | None) -> Work[Run]:
            source = RecordedRun(run).read(history)
            return record_anew(self.engine, source, thread_id, sandbox and sandbox.given.context)

        return in_sandbox(self.engine.policy.sandbox, run, record)

    def follows_until(self, run: Run) -> Work[int]:
        """The first step of the other version's run that this one does not make, or the number of steps."""
        runner = yield from new_runner(self.engine, run)
        try:
            yield from runner.rehearse(just_the_run)
        except ReplayError as error:
            made = {step.hash for step in error.run.steps} if error.run else set()
            return next((step.index for step in run.steps if step.hash not in made), len(run.steps))
        return len(run.steps)

    def roll_out(
        self, run: Run, at: int, meter: Meter, scorer: Scorer | None = None, **policy: Unpack[PolicyKeys]
    ) -> Work[Rolled]:
        """Run this version from a step of the run. From this step on, every model call is live."""
        runner: RolloutRunner = yield from new_runner(self.engine, run)
        yield from runner.start_from_input()
        limit = self.engine.policy.max_model_calls or longest_rollout(len(run.calls))
        stated = ReplayPolicy(models="resample", max_model_calls=limit).overridden_by(ReplayPolicy(**policy))
        return (yield from roll(runner, scorer, meter, at=at, policy=stated))
