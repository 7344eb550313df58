"""A run's whole report, as one page."""

from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.views import diff_view, run_view
from langgraph_multiverse.render.pages import document

MOST_COMPARISONS = 3
COMPARED_STEPS = 200


def report(reader: Reader, run: RunLike) -> str:
    """The run's steps, branches, latest results and audit trail. The branches that pass are compared first."""
    run = reader.run(run)
    findings = Findings(reader, run.thread_id, run.root_hash)
    comparisons = [
        (name, diff_view(reader.diff(run, thread_id), limit=COMPARED_STEPS))
        for thread_id, name in list(findings.comparable.items())[:MOST_COMPARISONS]
    ]
    known = {
        "results": [found.model_dump() for found in findings.latest.values()],
        "marks": findings.marks,
        "verdicts": findings.verdicts,
        "branches": findings.branches,
        "comparisons": comparisons,
        "audit": reader.audit(run),
    }
    return document("run", run_view(run, whole=True) | known)
