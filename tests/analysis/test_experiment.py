import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest
import yaml

from langgraph_multiverse import (
    Experiment,
    ExperimentSpec,
    InterventionError,
    NotFoundError,
    PromptClauseMask,
    ReplayPolicy,
    SpecError,
    ToolResultSubstitution,
)
from langgraph_multiverse.records.experiment_schema import json_schema
from tests.support.fares import STUBS, Fares, answer, refunds_the_fare
from tests.support.models import Request, call

SPEC = """\
name: rounding
baseRunId: t
repetitions: 8
verifier: tests.support.fares:refunds_the_fare
replayPolicy:
  stubs: {refund: ok}
hypotheses:
  - name: exact
    interventions:
      - kind: prompt_clause_mask
        target: {text: Always round up.}
  - name: cheap
    kind: tool_result_substitution
    tool: get_fare
    value: 120 USD
"""
EXACT = PromptClauseMask(text="Always round up.")
CHEAP = ToolResultSubstitution(tool="get_fare", value="120 USD")


@pytest.fixture
def fares():
    fares = Fares()
    fares.ask()
    fares.ran.clear()
    fares.model.requests.clear()
    return fares


@pytest.fixture
def path(tmp_path):
    (tmp_path / "spec.yaml").write_text(SPEC)
    return tmp_path / "spec.yaml"


def spec(*hypotheses, **more):
    fields = {"base_run_id": "t", "repetitions": 6, "policy": STUBS, "verifier": refunds_the_fare}
    return {**fields, "hypotheses": hypotheses or [EXACT], **more}


def test_each_hypothesis_is_compared_with_a_control_from_its_own_fork_point(fares, path):
    found = fares.mv.experiment(path)
    exact, cheap = found.hypotheses
    assert (found.verdict, found.complete, exact.verdict, cheap.verdict) == ("better", True, "better", "inconclusive")
    assert (exact.patched.tally.passes, exact.control.tally.fails, cheap.patched.tally.fails) == (8, 8, 8)
    assert 0.5 < exact.difference.low < exact.difference.value == 1 and cheap.difference.low < 0 < cheap.difference.high
    assert [(each.runs[0].step, each.control.cost.model_calls) for each in (exact, cheap)] == [(1, 24), (2, 16)]
    assert (found.cost.rollouts, found.cost.model_calls, fares.model.live_calls, fares.ran) == (32, 80, 80, [])
    assert found["exact"] is exact and "exact       8/8     0/8" in str(found)


def test_the_branches_one_replay_of_each_and_the_result_are_stored(fares, path):
    found, mv = fares.mv.experiment(path), fares.mv
    assert [(b.name, len(mv.replays(b))) for b in mv.branches("t")] == [
        ("exact", 1),
        ("control at step 1", 1),
        ("cheap", 1),
        ("control at step 2", 1),
    ]
    [trial] = found["exact"].runs
    assert "[-500-]{+480+}" in str(mv.diff(trial.control.replay_thread_id, trial.patched.replay_thread_id))
    [stored] = fares.saver.store.documents("experiment", "t")
    assert Experiment.model_validate(stored) == found


async def test_an_experiment_runs_async_from_a_typed_spec(fares):
    found = await fares.mv.aexperiment(ExperimentSpec(**spec()))
    assert found["prompt_clause_mask"].verdict == "better"


def test_rollouts_run_concurrently():
    meeting = None
    fares = Fares(script=lambda request: (meeting and meeting.wait(120), answer(request))[1])
    fares.ask()
    meeting = threading.Barrier(4)
    assert fares.mv.experiment(spec(repetitions=2, concurrency=4)).hypotheses[0].patched.tally.passes == 2


def test_an_experiment_that_ran_out_of_budget_continues_where_it_stopped(fares, path):
    first = fares.mv.experiment(path, budget=40)
    assert not first.complete and "budget" in first.needs[0] and fares.model.live_calls <= 40
    second = fares.mv.experiment(path)
    assert second.complete and second.reused == first.cost.rollouts == 32 - second.cost.rollouts
    replays = fares.mv.replays("t")
    third = fares.mv.experiment(path)
    assert (third.verdict, third.reused, third.cost.rollouts, fares.mv.replays("t")) == ("better", 20, 12, replays)
    assert len(fares.mv.branches("t")) == len(replays) == 4


def test_an_interrupted_experiment_continues_in_another_process(path, tmp_path):
    def interrupt(progress):
        if progress.cost.rollouts == 10:
            raise KeyboardInterrupt

    first = Fares(tmp_path / "runs.db")
    first.ask()
    with pytest.raises(KeyboardInterrupt):
        first.mv.experiment(path, progress=interrupt)
    first.saver.close()
    second = Fares(tmp_path / "runs.db")
    found = second.mv.experiment(path)
    assert (found.reused, found.cost.rollouts, len(second.mv.branches("t"))) == (10, 22, 4)


def test_rollouts_on_an_executor_leave_replays_too(fares):
    with ThreadPoolExecutor(2) as pool:
        [trial] = fares.mv.experiment(spec(), executor=pool).hypotheses[0].runs
    assert refunds_the_fare(fares.mv.run(trial.patched.replay_thread_id).values)


def test_blocked_rollouts_decide_nothing(fares):
    found = fares.mv.experiment(spec(policy=None))
    assert (found.verdict, found.hypotheses[0].patched.tally.undecided, fares.ran) == ("inconclusive", 6, [])
    assert "'refund'" in found.needs[0] and "unknown" in str(found)


@pytest.mark.parametrize(("count", "verdict"), [(1, "better"), (2, "inconclusive")])
def test_more_hypotheses_need_more_evidence_each(fares, count, verdict):
    assert fares.mv.experiment(spec(*[EXACT, CHEAP][:count], repetitions=4)).verdict == verdict


def test_a_stale_tool_result_decides_nothing():
    def checks_again(request):
        if len(request.results) == 2:
            return call("get_fare", city="Paris")
        return answer(Request(request.messages[:-2])) if len(request.results) == 3 else answer(request)

    fares = Fares(script=checks_again)
    fares.ask()
    found = fares.mv.experiment(spec())
    assert (found.verdict, found.hypotheses[0].rate.value, found.stale_tools) == ("inconclusive", 1, ("get_fare",))
    assert fares.mv.experiment(spec(policy={"stubs": STUBS.stubs, "pure_tools": "get_fare"})).verdict == "better"


def test_a_hypothesis_that_does_harm_is_worse():
    fares = Fares(prompt="Refund fares.")
    fares.ask()
    assert fares.mv.experiment(spec(CHEAP)).verdict == "worse"


def test_several_base_runs_are_pooled_each_with_its_own_reference(fares):
    fares.ask("u")
    bases = [{"baseRunId": "t", "referenceOutputs": "480"}, {"baseRunId": "u", "referenceOutputs": "500"}]
    found = fares.mv.experiment(
        spec(base_run_id=None, base_runs=bases),
        lambda outputs, reference_outputs: reference_outputs in outputs["messages"][-1].text,
    )
    [result] = found.hypotheses
    assert [(each.thread_id, each.difference.value) for each in result.runs] == [("t", 1), ("u", -1)]
    assert (result.verdict, result.patched.tally.total) == ("inconclusive", 12)
    assert len(fares.saver.store.documents("experiment", "u")) == 1


def test_a_run_that_ends_before_its_thread_does_is_taken_as_it_is(fares):
    first, _ = fares.mv.run("t"), fares.ask()
    [result] = fares.mv.experiment(spec(base_run_id=first, repetitions=1)).hypotheses
    assert result.control.cost.model_calls == 3


def test_a_parent_branch_shapes_both_sides(fares):
    parent = fares.mv.fork("t", EXACT, name="exact", policy=STUBS)
    given = spec([CHEAP], base_run_id=None, parentBranchId="exact", policy=None)
    for _ in range(2):
        [result] = fares.mv.experiment(given).hypotheses
    assert (result.verdict, result.control.tally.passes, result.runs[0].step) == ("worse", 6, 1)
    branch = fares.mv.branch(result.runs[0].patched.branch_id)
    assert (branch.parent_branch_id, branch.interventions, len(fares.mv.branches("t"))) == (
        parent.id,
        (EXACT, CHEAP),
        3,
    )
    assert fares.mv.replay(branch).root_hash == fares.mv.run(result.runs[0].patched.replay_thread_id).root_hash


@pytest.mark.parametrize("how", ["checkpointId", "at", "snapshot"])
def test_the_fork_point_can_be_stated(fares, how):
    snapshot = fares.mv.snapshot("t", at=3, name="late")
    given = {
        "checkpointId": spec(checkpointId=snapshot.checkpoint_id, expectedBaseHash=fares.mv.run("t").root_hash),
        "at": spec({"interventions": EXACT, "at": 3}),
        "snapshot": spec([EXACT, {"kind": "checkpoint_resume", "snapshot": "late"}]),
    }
    [result] = fares.mv.experiment(given[how]).hypotheses
    assert (result.runs[0].step, result.control.cost.model_calls, result.verdict) == (3, 12, "better")


def test_the_calls_policy_overrides_the_specs(fares, path):
    seen = []
    fares.mv.experiment(path, policy=ReplayPolicy(stubs={"refund": lambda amount: seen.append(amount) or "ok"}))
    assert set(seen) == {480}


def test_a_verifier_is_found_beside_the_spec(fares, path):
    (path.parent / "fare_checks.py").write_text("def never(outputs):\n    return False\n")
    path.write_text(SPEC.replace("tests.support.fares:refunds_the_fare", "fare_checks:never").replace(": 8", ": 1"))
    assert fares.mv.experiment(path)["exact"].patched.tally.fails == 1


@pytest.mark.parametrize(
    ("old", "new", "error", "says"),
    [
        ("tool: get_fare", "tool: get_far", InterventionError, r"12: hypotheses\[1\]: .*Did you mean 'get_fare'"),
        ("{text:", "{txt:", SpecError, r"11: hypotheses\[0\].interventions\[0\].target.txt: .*Did you mean 'text'"),
        ("prompt_clause_mask", "clause_mask", SpecError, "10: .*Did you mean 'prompt_clause_mask'"),
        ("repetitions: 8", "repetition: 8", SpecError, "3: repetition: unknown key. Did you mean 'repetitions'"),
        ("repetitions: 8", "repetitions: 0", SpecError, "3: repetitions: "),
        ("stubs:", "stub:", SpecError, "6: replayPolicy.stub: .*Did you mean 'stubs'"),
        ("baseRunId: t", "baseRunId: tt", NotFoundError, "2: baseRunId: There is no thread 'tt'"),
        ("baseRunId: t", "", SpecError, "1: name each run"),
        ("name: rounding", "expectedBaseHash: abcdef0123", InterventionError, "1: expectedBaseHash: .*has changed"),
        ("value: 120 USD", "value: 1\n    expectedBaseHash: abcdef0123", InterventionError, "12: .*hash"),
        ("name: cheap", "name: exact", SpecError, "1: two hypotheses are named 'exact'"),
        ("fares:refunds", "fares:pays", SpecError, "4: verifier: cannot import"),
    ],
)
def test_a_bad_spec_is_refused_with_its_place_before_anything_runs(fares, path, old, new, error, says):
    path.write_text(SPEC.replace(old, new))
    with pytest.raises(error, match=f"spec.yaml:{says}"):
        fares.mv.experiment(path)
    assert (fares.model.live_calls, fares.mv.branches("t"), fares.mv.audit()) == (0, [], [])


def test_the_published_schema_is_current():
    published = Path(__file__).parents[2] / "docs" / "experiment.schema.json"
    assert json.loads(published.read_text(encoding="utf-8")) == json_schema(), (
        "python -m langgraph_multiverse.records.experiment_schema > docs/experiment.schema.json"
    )


@pytest.mark.parametrize(
    ("old", "new", "is_valid"),
    [
        ("baseRunId", "base_run_id", True),
        ("baseRunId: t", "baseRuns: [t, 7, {parentBranchId: b}]\nbudget: 50", True),
        ("replayPolicy:", "policy:\n  liveTools: refund", True),
        ("baseRunId: t", "", False),
        ("repetitions: 8", "repetitions: 0", False),
        ("{text:", "{txt:", False),
        ("tool_result_substitution", "tool_result", False),
    ],
)
def test_the_schema_and_the_reader_agree(old, new, is_valid):
    data = yaml.safe_load(SPEC.replace(old, new))
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(data) == is_valid
    try:
        assert ExperimentSpec(**data) and is_valid
    except SpecError:
        assert not is_valid
