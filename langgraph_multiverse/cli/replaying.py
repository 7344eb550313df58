"""One replay, as `multiverse replay` and the shell make it."""

from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.cli import exits, parsing, resolve
from langgraph_multiverse.cli.options import PolicyFlags, VerifierFlags
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.user_code import users_code
from langgraph_multiverse.cli.views import documents, progress, run_views
from langgraph_multiverse.errors import ReplayError
from langgraph_multiverse.multiverse import Multiverse
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.withheld import withheld_diff


def standing_policy(reader: Reader, of: Run | Branch | None = None) -> ReplayPolicy:
    """The policy that holds before any flag."""
    graphs = reader.engine.policy if isinstance(reader, Multiverse) else ReplayPolicy()
    return graphs.overridden_by(of.policy if isinstance(of, Branch) else None)


def replay(terminal: Terminal, mv: Multiverse, of: Run | Branch, flags: PolicyFlags, judge: VerifierFlags) -> int:
    """Replay a run or a branch, judge it if there is a verifier, and print it. Returns the exit code."""
    verifier = judge.verifier and Verifier(
        parsing.verifier(judge), **parsing.judging(judge), assistant=mv.engine.assistant
    )
    policy = parsing.policy(flags, standing_policy(mv, of))
    try:
        with progress.bar(terminal, "replaying"):
            run = mv.replay(of, policy=policy)
    except ReplayError as error:
        if error.run is not None and terminal.as_json:
            terminal.document({**documents.run_document(error.run), "replay_error": str(error)})
        raise
    passed = None
    if verifier:
        with users_code("The verifier"):
            score = mv.score(run, verifier.function, reference_outputs=verifier.reference_outputs, policy=policy)
        passed = None if score is None else score >= verifier.threshold
    if terminal.as_json:
        terminal.document({**documents.run_document(run), "passed": passed})
    else:
        shown = withheld_diff(mv.diff(resolve.base_of(mv, run), run))
        run_views.replay(terminal, shown.b, shown, of, passed)
    must_match = isinstance(of, Run) and (flags.models is None or policy.models == "recorded")
    diverged = must_match and not (run.trust and run.trust.faithful)
    if diverged or passed is False:
        return exits.NO
    return exits.INCONCLUSIVE if verifier and passed is None else exits.DONE
