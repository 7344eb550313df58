"""A run's whole report, as one page."""

from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.views import Data, diff_view, run_view
from langgraph_multiverse.records.withheld import read_runs, withheld_diff, withheld_run
from langgraph_multiverse.render.pages import document
from langgraph_multiverse.values.hashing import plain
from langgraph_multiverse.values.withholding import Redact, Withholder

MOST_COMPARISONS = 3
COMPARED_STEPS = 200


def report(reader: Reader, run: RunLike, *, redact: Redact = None) -> str:
    """The run's steps, branches, latest results and audit trail. The branches that pass are compared first.

    Secrets are replaced by stand-ins, and with `redact` what `export` would redact.
    """
    run = reader.run(run)
    findings = Findings(reader, run.thread_id, run.root_hash)
    diffs = [(name, reader.diff(run, other)) for other, name in list(findings.comparable.items())[:MOST_COMPARISONS]]
    withholder = read_runs(Withholder(redact), run, *(diff.b for _, diff in diffs))
    known = {
        "results": [found.model_dump() for found in findings.latest.values()],
        "marks": findings.marks,
        "verdicts": findings.verdicts,
        "branches": findings.branches,
        "audit": reader.audit(run),
    }
    withholder.read(known)
    comparisons = [(name, diff_view(withheld_diff(diff, withholder), limit=COMPARED_STEPS)) for name, diff in diffs]
    view: Data = run_view(withheld_run(run, withholder), whole=True) | known | {"comparisons": comparisons}
    for step, shown in zip(run.steps, view["steps"], strict=True):
        # A prebuilt agent sends each tool call, which the call's own card shows.
        if shown["look"] != "tool" and (send := reader.history.send_to(run, step)):
            shown["sent"] = plain(send.arg)
    return document("run", withholder.rewritten(view))
