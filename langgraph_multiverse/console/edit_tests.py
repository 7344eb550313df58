"""What a run's stored results say of one branch's edit: how many rollouts passed with it, and how many without."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from langgraph_multiverse.listing import Result
from langgraph_multiverse.records.analysis import Tally


class EditTest(NamedTuple):
    """The rollouts of one edit and of its control, and the stored result that drew them."""

    result_id: str
    verdict: str
    patched: Tally
    control: Tally


def edit_test(results: Iterable[Result], branch: dict[str, Any]) -> EditTest | None:
    """The first result that tried this branch's interventions from its step, in whole rollouts."""
    for found in results:
        data = found.data
        if data.get("step") is not None:
            continue
        if found.kind == "repair" and data["branch"] and data["branch"]["id"] == branch["id"] and data["trials"]:
            trial = data["trials"][0]
            return EditTest(found.id, data["verdict"], Tally(**trial["patched"]), Tally(**trial["control"]))
        for hypothesis in data["hypotheses"] if found.kind == "experiment" else ():
            run, *others = hypothesis["runs"]
            is_same = (hypothesis["interventions"], run["step"]) == (branch["interventions"], branch["step"])
            if is_same and not others:
                tallies = (Tally(**run[side]["tally"]) for side in ("patched", "control"))
                return EditTest(found.id, hypothesis["verdict"], *tallies)
    return None
