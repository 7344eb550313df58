"""What is known of a run beyond its steps: its results, its branches, and what they say of it."""

from collections import defaultdict
from functools import cached_property
from typing import Any

from langgraph_multiverse.console.edit_tests import EditTest, edit_test
from langgraph_multiverse.history.verdicts import last_score, score_of
from langgraph_multiverse.listing import Result, results
from langgraph_multiverse.reader import Reader

_OF_A_FAILURE = {"culprit", "systematic", "diffuse", "never_likely", "shared", "fixed", "improved"}
_SHOWN_FIRST = ("repair", "validation", "attribution", "experiment", "shapley", "drift", "faithfulness")


class Findings:
    """What is stored about one run: its results, branches, replays and verdicts."""

    def __init__(self, reader: Reader, thread_id: str, root_hash: str | None) -> None:
        self.root_hash = root_hash
        self.reader = reader
        self.thread_id = thread_id

    @cached_property
    def results(self) -> list[Result]:
        """All of the run's stored results. The newest of each kind comes first in its kind."""
        newest_first = results(self.reader, self.thread_id)[::-1]
        return [found for kind in _SHOWN_FIRST for found in newest_first if found.kind == kind]

    @cached_property
    def latest(self) -> dict[str, Result]:
        """The newest of each kind. One that found nothing out does not displace an answer about the same run."""
        newest: dict[str, Result] = {}
        for found in self.results:
            known = newest.setdefault(found.kind, found)
            if _is_inconclusive(known) and not _is_inconclusive(found) and self.is_current(found):
                newest[found.kind] = found
        return newest

    def is_current(self, found: Result) -> bool:
        """Whether a result is of the run as it is now. One on its rebase counts, and says so itself."""
        return found.data.get("root_hash") in (None, self.root_hash) or found.data["thread_id"] != self.thread_id

    def edit_test(self, branch: dict[str, Any]) -> EditTest | None:
        """What the current results say of this branch's edit."""
        return edit_test(filter(self.is_current, self.results), branch)

    @cached_property
    def marks(self) -> dict[int, str]:
        """The steps that a result blames."""
        drift, attribution = (
            # A rebased run numbers its steps for itself.
            found.data if (found := self.latest.get(kind)) and found.data["thread_id"] == self.thread_id else {}
            for kind in ("drift", "attribution")
        )
        marks = {drift["lost_at"]: "lost here"} if drift.get("lost_at") is not None else {}
        marks |= {cause["input"]["step"]: "cause" for cause in attribution.get("causes", ())}
        return marks | ({attribution["culprit"]["index"]: "culprit"} if attribution.get("culprit") else {})

    @cached_property
    def verdicts(self) -> dict[str, str]:
        """`passes` or `fails`, by thread id, for this run and those of its replays that a verifier has seen."""
        verdicts = {}
        for found in reversed(self.results):
            if found.data.get("root_hash") in (None, self.root_hash) and (verdict := _verdict_on_base(found.data)):
                verdicts[self.thread_id] = verdict
            if passing := found.data.get("passing_thread_id"):
                verdicts[passing] = "passes"
        store = self.reader.history.store
        scores = [last_score(store, origin.thread_id) for origin in self.reader.history.replays(self.thread_id)]
        for score in filter(None, [*scores, score_of(store, self.thread_id, self.root_hash)]):
            verdicts[score.thread_id] = "passes" if score.passed else "fails"
        return verdicts

    @cached_property
    def replays(self) -> dict[str | None, list[dict[str, Any]]]:
        """The run's replays by branch id, oldest first, each with its verdict. None of them is loaded."""
        replays = defaultdict(list)
        for origin in self.reader.history.replays(self.thread_id):
            replays[origin.branch_id].append({**origin.model_dump(), "verdict": self.verdicts.get(origin.thread_id)})
        return dict(replays)

    @cached_property
    def branches(self) -> list[dict[str, Any]]:
        """The run's branches as plain data, each with its replays and the latest one's verdict."""
        branches = []
        for branch in self.reader.branches(self.thread_id):
            replays = self.replays.get(branch.id, [])
            verdict = replays[-1]["verdict"] if replays else None
            branches.append({**branch.model_dump(mode="json"), "replays": replays, "verdict": verdict})
        return branches

    @cached_property
    def comparable(self) -> dict[str, str]:
        """Each branch's name, by the id of its latest replay. Changes that pass come first, and then the newest."""
        replayed = [branch for branch in reversed(self.branches) if branch["replays"]]
        replayed.sort(key=lambda branch: (branch["verdict"] != "passes", not branch["interventions"]))
        return {branch["replays"][-1]["thread_id"]: branch["name"] for branch in replayed}


def _is_inconclusive(found: Result) -> bool:
    return found.data.get("verdict") == "inconclusive"


def _verdict_on_base(data: dict[str, Any]) -> str | None:
    """Whether a result implies that the run itself `passes` or `fails`."""
    if data["verdict"] == "passing" or data.get("passed") is True:
        return "passes"
    is_settled = data["verdict"] != "inconclusive"
    return "fails" if data["verdict"] in _OF_A_FAILURE or (is_settled and data.get("passed") is False) else None
