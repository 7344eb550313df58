"""One analysis, repair or validation, from its flags to its report."""

from collections.abc import Callable
from typing import Any, TypeVar

from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.cli import exits, parsing, resolve
from langgraph_multiverse.cli.options import AnalysisFlags, FilterFlags
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views import finding_views, progress
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.finding import find
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run

T = TypeVar("T")
F = TypeVar("F", bound=finding_views.Finding)


class AnalysisCommand:
    """The graph, verifier and options that a command's flags name, and the running of an analysis with them."""

    def __init__(self, terminal: Terminal, flags: AnalysisFlags, policy: ReplayPolicy | None = None) -> None:
        """`policy` stands between the graph's and the flags'."""
        self.terminal = terminal
        self.mv = resolve.open_multiverse(terminal, flags.program)
        self._judge = flags.judge
        self._options = parsing.analysis_options(flags, self.mv.engine.policy.overridden_by(policy))

    @property
    def verifier(self) -> VerifierLike:
        """What `--verifier` names. It raises if there is none."""
        return parsing.verifier(self._judge)

    @property
    def optional_verifier(self) -> VerifierLike | None:
        """What `--verifier` names, for a command that can do without."""
        return self.verifier if self._judge.verifier else None

    def find_run(self, name: str) -> Run:
        """The run that an argument names."""
        return resolve.find_run(self.mv, name)

    def find_runs(self, names: list[str] | None, filters: FilterFlags) -> list[str]:
        """The thread ids of the runs that are named, or else of all that match."""
        if names and filters != FilterFlags():
            raise UsageError("Name the runs or give filters, not both.")
        return names or [run.thread_id for run in find(self.mv.history, parsing.query(filters))]

    def run(self, task: str, work: Callable[..., T], *arguments: Any, **own: Any) -> T:
        """Call an analysis with the flags' options and a progress bar. Under --json, print its result."""
        with progress.spending(self.terminal, task) as report:
            found = work(*arguments, progress=report, **self._options, **parsing.stated(**own))
        self.terminal.document(found)
        return found

    def preflight(self, task: str, run: Run | list[Run], **own: Any) -> int:
        """Print what the analysis would cost and lack, for `--dry-run`. Returns the exit code."""
        options = self._options | parsing.stated(**own)
        found = self.mv.preflight(run, self.optional_verifier, task=task, **options)
        self.terminal.document(found)
        finding_views.preflight(self.terminal, found)
        return exits.INCONCLUSIVE if found.needs else exits.DONE

    def run_and_print(self, task: str, analysis: Callable[..., F], *arguments: Any, **own: Any) -> F:
        """`run`, and print the result as text too."""
        finding_views.finding(self.terminal, found := self.run(task, analysis, *arguments, **own))
        return found
