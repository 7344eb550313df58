"""One analysis, repair or validation, from its flags to its report."""

from collections.abc import Callable
from typing import Any, TypeVar

from langgraph_multiverse.cli import resolve, values
from langgraph_multiverse.cli.options import AnalysisFlags
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views import finding_views, progress
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run

F = TypeVar("F", bound=finding_views.Finding)


class Analyst:
    def __init__(self, terminal: Terminal, study: AnalysisFlags, policy: ReplayPolicy | None = None) -> None:
        """`policy` stands between the graph's and the flags'."""
        self.terminal = terminal
        self.mv = resolve.open_multiverse(terminal, study.program)
        self._judge = study.judge
        self._options = values.study(study, self.mv.engine.policy.overridden_by(policy))

    @property
    def verifier(self) -> Any:
        return values.verifier(self._judge)

    def run(self, name: str) -> Run:
        return resolve.find_run(self.mv, name)

    def tell(self, task: str, analysis: Callable[..., F], *arguments: Any, **own: Any) -> F:
        with progress.spending(self.terminal, task) as report:
            found = analysis(*arguments, progress=report, **self._options, **values.stated(**own))
        self.terminal.document(found)
        finding_views.finding(self.terminal, found)
        return found
