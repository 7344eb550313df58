import subprocess
import sys
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage

from langgraph_multiverse import MultiverseSaver, PromptClauseMask
from langgraph_multiverse.analysis.rollouts import cache
from tests.support.models import ScriptedModel
from tests.support.worlds import Chain, Slip, is_right, recorded


def agent_behind(served):
    """Its provider answers by `served`, which no fingerprint reads."""

    def script(request):
        return AIMessage(served["answer"](request), response_metadata={"model_name": served.get("name")})

    saver = MultiverseSaver(":memory:")
    agent = create_agent(ScriptedModel(script), system_prompt="Be kind. Guess.", checkpointer=saver)
    return recorded(agent, {"messages": "Well?"})


class Served(dict):
    def answers(self, answer):
        self["answer"] = lambda request: answer
        return self


def test_a_second_analysis_pays_for_only_a_few_rollouts():
    chain = Chain(Slip(3, 1, again=0), repeats=False).record()
    first = chain.mv.drift(chain.run, chain.verifier(), repeats=37)
    second = chain.mv.drift(chain.run, chain.verifier(), repeats=37)
    assert second.points == first.points and (second.cost.rollouts, second.reused) == (4 * 6, 4 * 31)
    assert chain.mv.attribute(chain.run, chain.verifier()).reused > 0


def test_the_passing_rollout_is_kept_once():
    chain = Chain(Slip(6, 2, again=0)).record()
    first, second = (chain.mv.attribute(chain.run, chain.verifier()) for _ in range(2))
    assert (second.culprit, second.passing) == (first.culprit, first.passing)


@pytest.mark.parametrize("change", [{"reuse": False}, {"seed": 1}, {"threshold": 0.9}])
def test_other_settings_draw_other_rollouts(change):
    chain = Chain(Slip(3, 1, again=0)).record()
    chain.mv.attribute(chain.run, chain.verifier())
    assert chain.mv.attribute(chain.run, chain.verifier(), **change).reused == 0


def test_rollouts_that_another_verifier_judged_are_not_reused():
    def ends_with(word):
        return lambda outputs: outputs["notes"][1] == word

    chain = Chain(Slip(3, 1, again=0)).record()
    assert chain.mv.attribute(chain.run, ends_with("fine")).verdict == "culprit"
    assert chain.mv.attribute(chain.run, ends_with("grand")).verdict == "systematic"


@pytest.mark.parametrize(
    ("before", "after", "verdicts"),
    [("wrong", "right", ["systematic", "culprit"]), ("right", "wrong", ["culprit", "systematic"])],
)
def test_a_new_model_behind_the_same_name_gets_its_own_verdict(before, after, verdicts):
    mv, run = agent_behind(served := Served().answers("wrong"))
    found = []
    for answer in (before, after):
        served.answers(answer)
        found.append(mv.attribute(run, is_right, search_inputs=False))
    assert [each.verdict for each in found] == verdicts and found[1].reused == 0


def test_a_change_to_a_file_that_the_verifier_reads_is_noticed(tmp_path):
    chain, expected = Chain(Slip(3, 1, again=0)).record(), tmp_path / "expected"
    verdicts = []
    for word in ("grand", "fine", "grand"):
        expected.write_text(word)
        verdicts.append(chain.mv.attribute(chain.run, lambda out: out["notes"][1] == expected.read_text()).verdict)
    assert verdicts == ["systematic", "culprit", "systematic"]


def test_a_change_that_shows_late_takes_back_what_was_reused():
    mv, run = agent_behind(served := Served().answers("wrong"))
    spec = {"base_run_id": run, "hypotheses": [PromptClauseMask(text="Guess.")], "repetitions": 20}
    mv.experiment(spec, is_right)
    answers = iter(["wrong"] * 4)
    served["answer"] = lambda request: next(answers, "right")
    found = mv.experiment(spec, is_right, concurrency=1)
    [result] = found.hypotheses
    assert (found.reused, found.cost.rollouts, result.patched.tally.passes + result.control.tally.passes) == (0, 40, 36)
    assert mv.experiment(spec, is_right, concurrency=1).hypotheses[0].patched.tally.fails <= 2


def test_a_provider_that_names_another_model_is_believed_even_if_the_answers_agree():
    mv, run = agent_behind(served := Served(name="small-2026-01").answers("wrong"))
    reused = []
    for name in ("small-2026-01", "small-2026-01", "small-2026-09", "small-2026-09"):
        served["name"] = name
        reused.append(bool(mv.attribute(run, is_right, search_inputs=False).reused))
    assert reused == [False, True, False, True]


def test_what_reuse_false_replaced_does_not_come_back():
    chain = Chain(Slip(2, 1, again=1), repeats=False).record()
    chain.mv.drift(chain.run, chain.verifier(), repeats=30)
    chain.mv.drift(chain.run, chain.verifier(), repeats=4, reuse=False)
    assert chain.mv.drift(chain.run, chain.verifier(), repeats=30).reused == 3 * 4


def test_old_rollouts_expire(monkeypatch):
    chain = Chain(Slip(3, 1, again=0)).record()
    chain.mv.attribute(chain.run, chain.verifier())
    monkeypatch.setattr(cache, "LIFETIME_SECONDS", -1)
    assert chain.mv.attribute(chain.run, chain.verifier()).reused == 0


def test_a_fix_is_confirmed_on_new_rollouts_alone():
    served = Served(answer=lambda request: "wrong" if "Guess." in request.system else "right")
    mv, run = agent_behind(served)
    first, second = (mv.repair(run, is_right) for _ in range(2))
    assert second.reused and second.interventions == first.interventions
    assert second.cost.rollouts >= second.trials[0].patched.total + second.trials[0].control.total > 21


def test_systematic_rests_on_new_rollouts_alone():
    mv, run = agent_behind(Served().answers("wrong"))
    first, second = (mv.attribute(run, is_right, search_inputs=False) for _ in range(2))
    assert second.verdict == "systematic" and second.cost.rollouts >= first.cost.rollouts


@pytest.mark.parametrize(("method", "finding"), [("attribute", "causes"), ("repair", "interventions")])
@pytest.mark.parametrize("clause", ["Be kind.", "Guess."])
def test_a_mask_that_helps_only_the_new_model_is_found(method, finding, clause):
    mv, run = agent_behind(served := Served().answers("wrong"))
    assert not getattr(getattr(mv, method)(run, is_right), finding)
    served["answer"] = lambda request: "right" if request.system and clause not in request.system else "wrong"
    assert getattr(getattr(mv, method)(run, is_right), finding)


def test_an_interrupted_analysis_stops_at_once_and_continues_later():
    def interrupt(progress):
        if progress.cost.rollouts == 20:
            raise KeyboardInterrupt

    chain = Chain(Slip(4, 2, again=0), repeats=False).record()
    with pytest.raises(KeyboardInterrupt):
        chain.mv.drift(chain.run, chain.verifier(), progress=interrupt)
    paid = chain.model.live_calls
    found = chain.mv.drift(chain.run, chain.verifier())
    assert (found.lost_at, found.reused, found.cost.rollouts) == (3, 20, 40)
    assert chain.model.live_calls == paid + found.cost.model_calls


def test_rollouts_outlive_the_process_that_drew_them(tmp_path):
    program = """
from langchain.agents import create_agent
from langgraph_multiverse import Multiverse, MultiverseSaver
from tests.support.models import ScriptedModel

def add(a: int) -> int:
    "Add."

agent = create_agent(ScriptedModel(lambda request: "no"), [add], checkpointer=MultiverseSaver(sys.argv[1]))
mv = Multiverse(agent)
if not agent.get_state(config := {"configurable": {"thread_id": "t"}}).values:
    mv.graph.invoke({"messages": "Well?"}, config)
print(mv.drift("t", lambda outputs: outputs["messages"][-1].text == "yes").reused)
"""
    command = [sys.executable, "-c", f"import sys{program}", str(tmp_path / "runs.db")]
    first, second = (int(subprocess.check_output(command, cwd=Path(__file__).parents[2])) for _ in range(2))
    assert first == 0 < second
