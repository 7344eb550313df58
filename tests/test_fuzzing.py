"""Whatever one change is made to something valid, our readers take it or raise an error of ours."""

import copy
import json
import random
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, SystemMessage

from langgraph_multiverse import FixFile, ModelRequest, MultiverseError, MultiverseSaver
from langgraph_multiverse.exports import bundle, file_format
from tests.released.shop import shop
from tests.support.mutation import mutate, mutate_export
from tests.support.travel import PROMPT, Travel
from tests.support.written import EXPERIMENT, FIX, INTERVENTIONS

EXPORT = Path(__file__).parent / "released" / "0.1.0" / "export.json"


def seeded(count):
    """Hypothesis draws from the constants of whichever modules are loaded, so only a closed range is repeatable."""
    return lambda test: settings(max_examples=count)(given(chance=st.integers(0, count - 1).map(random.Random))(test))


def mutated(data, chance):
    mutate(data := copy.deepcopy(data), chance)
    return data


def reads_of(mv, run):
    yield from (run.model_dump_json, run.targets, run.to_html)
    yield lambda: [mv.state(run, step, after=True) for step in run.steps]
    yield lambda: list(mv.saver.list(None))
    yield lambda: bundle.dumps(mv.history, run)
    yield lambda: [(str(mv.diff(run, other)), other.model_dump_json(), other.targets()) for other in mv.replays(run)]
    yield lambda: [mv.replay(each) for each in (run, *mv.branches(run))]


@seeded(100)
def test_an_edited_export_with_a_right_checksum_is_refused_whole_or_can_be_read(chance):
    mutate_export(content := file_format.decode(EXPORT.read_bytes()), chance)
    with MultiverseSaver(":memory:") as saver:
        mv = shop(saver)
        try:
            run = bundle.loads(mv.history, file_format.encode(content, {}))
        except MultiverseError:
            assert saver.store.threads() == mv.audit() == []
            return
        for read in reads_of(mv, run):
            with suppress(MultiverseError):
                read()
        assert saver.store.verify().ok


@pytest.fixture(scope="module")
def travel():
    travel = Travel()
    travel.run = travel.say("Refund Paris")
    travel.mv.snapshot(travel.run, at=3, name="before the refund")
    return travel


def test_what_the_fuzzing_starts_from_is_valid(travel, tmp_path):
    (tmp_path / "fix.json").write_text(json.dumps(FIX))
    assert FixFile.read(tmp_path / "fix.json").interventions
    assert len(travel.mv.experiment(EXPERIMENT, lambda outputs: True).hypotheses) == 2
    assert not any(travel.mv.replay(travel.mv.fork(travel.run, each)).trust.unfired for each in INTERVENTIONS)


@seeded(200)
def test_an_intervention_is_refused_or_stored_and_replayed(travel, chance):
    try:
        branch = travel.mv.fork(travel.run, mutated(chance.choice(INTERVENTIONS), chance))
    except MultiverseError:
        return
    assert travel.mv.branch(branch.id).interventions == branch.interventions
    with suppress(MultiverseError):
        assert not travel.mv.replay(branch).gaps


@seeded(40)
def test_an_experiment_is_refused_or_run(travel, tmp_path_factory, chance):
    (path := tmp_path_factory.mktemp("spec") / "spec.json").write_text(json.dumps(mutated(EXPERIMENT, chance)))
    with suppress(MultiverseError):
        assert travel.mv.experiment(path, lambda outputs: True).hypotheses


@seeded(60)
def test_a_fix_file_is_refused_or_applied(travel, tmp_path_factory, chance):
    (path := tmp_path_factory.mktemp("fix") / "fix.json").write_text(json.dumps(mutated(FIX, chance)))
    with suppress(MultiverseError):
        assert FixFile.read(path).apply(ModelRequest([SystemMessage(PROMPT), HumanMessage("hi")], travel.tools))


@pytest.mark.parametrize(
    "given",
    [
        {"kind": "message_patch", "role": "assistant", "merge": {"tool_calls": 1.5}},
        {"kind": "message_patch", "role": "tool", "merge": {"content": "", "status": []}},
        {"kind": "model_response_substitution", "value": {"tool_calls": [{"name": {}}]}},
        {"kind": "policy_override", "merge": {"self": 1}},
        {"kind": "policy_override", "merge": {"max_steps": 10**30}},
        {"kind": "policy_override", "value": {1: 2}},
        {"kind": "tool_mask", "tool": "refund", "self": 1},
        {"kind": "prompt_patch", "value": "\ud800"},
        {"kind": "prompt_patch", "value": "", "step": "9" * 5000},
        {"kind": "prompt_patch", "value": "", "call": "9" * 5000},
        {"kind": "state_mask", "node": "model", "pointer": "/messages/" + "9" * 5000},
    ],
    ids=range(11),
)
def test_what_longer_fuzzing_found_is_refused(travel, given):
    with pytest.raises(MultiverseError):
        travel.mv.fork(travel.run, given)


@pytest.mark.parametrize("field", ["budget", "replayPolicy"])
def test_a_key_that_is_a_number_is_an_unknown_key(travel, field):
    with pytest.raises(MultiverseError, match="unknown key"):
        travel.mv.experiment({**EXPERIMENT, field: {1: 2}}, lambda outputs: True)
