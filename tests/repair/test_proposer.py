import asyncio
import json
import re

import pytest

from langgraph_multiverse import PromptPatch, UsageError
from tests.repair.test_repair import RIGHT_AMOUNT, add, failed, says_yes, talker
from tests.support.faults import booked_right
from tests.support.models import ScriptedModel, call
from tests.support.providers import Provider


def proposing(kind, where, text):
    return call("Proposals", proposals=[{"kind": kind, "where": where, "text": text}])


def needs_euros(prompt="Be kind."):
    return talker(lambda request: "yes" if "euros" in request.system else "no", prompt, t="Price?")


def test_a_model_sees_what_failed_and_tries_again_but_never_sees_the_reference():
    def script(request):
        return proposing("add_clause", "", "Quote euros" if "Quote yen" in request.text else "Quote yen")

    def verifier(outputs, reference_outputs):
        return {"score": says_yes(outputs), "comment": f"expected {reference_outputs}"}

    proposer = ScriptedModel(script)
    fix = needs_euros().repair("t", verifier, proposer=proposer, reference_outputs="SECRET")
    assert [(attempt.origin, attempt.result) for attempt in fix.attempts] == [
        ("proposer", "weak"),
        ("proposer", "fixed"),
    ]
    assert fix.edits[0].after == "Be kind.\neuros"
    assert proposer.live_calls == 2
    assert "Task: Price?" in proposer.requests[0].text
    assert not any("SECRET" in request.text for request in proposer.requests)


def test_a_model_corrects_tool_arguments_and_its_calls_are_paid_from_the_budget():
    def script(request):
        price, where = re.search(r"-> (\d+) EUR", request.text)[1], re.search(r"Call (\S+): book", request.text)[1]
        return proposing("tool_arguments", where, json.dumps({"amount": int(price)}))

    world, run = failed("missing", clauses=2)
    proposer = ScriptedModel(script)
    fix = world.mv.repair(run, booked_right, proposer=proposer)
    assert fix.interventions[0].merge == RIGHT_AMOUNT.merge
    assert fix.cost.model_calls == world.model.live_calls + proposer.live_calls


def test_a_model_corrects_a_tool_s_description():
    world, run = failed("missing", clauses=2)
    proposer = ScriptedModel(lambda request: proposing("tool_description", "book", world.missing))
    fix = world.mv.repair(run, booked_right, proposer=proposer)
    assert (fix.scope, fix.interventions[0].kind) == ("agent", "tool_schema_patch")
    assert world.descriptions["book"] in fix.edits[0].after


def test_a_real_client_s_structured_output_is_read():
    with Provider(lambda request: proposing("replace_clause", "dollars", "euros")) as provider:
        fix = needs_euros("Quote in dollars please.").repair("t", says_yes, proposer=provider.anthropic())
    assert fix.diff.splitlines()[1:] == ["- Quote in dollars please.", "+ Quote in euros please."]


def test_a_function_may_be_async():
    world, run = failed("missing", clauses=2)

    async def proposer(evidence):
        assert evidence.run == run
        return add(world, f"Smile. {world.missing} Wave.").to_mapping()

    fix = asyncio.run(world.mv.arepair(run, booked_right, proposer=proposer))
    assert [line for line in fix.diff.splitlines() if line[0] in "+-"] == [f"+ {world.missing}"]


@pytest.mark.parametrize(
    "answer",
    [
        "__import__('os').getcwd()",
        {"kind": "policy_override", "target": {}, "merge": {"live_tools": ["book"]}},
        {"kind": "model_config_patch", "target": {}, "value": "openai:other"},
        {"kind": "model_config_patch", "target": {}, "merge": {"extra_headers": {}}},
        {"kind": "human_decision_substitution", "target": {}, "value": "yes"},
        {"kind": "prompt_patch", "target": {}, "value": print},
        PromptPatch(value="euros " * 5_000),
    ],
    ids=lambda answer: str(answer)[:60],
)
def test_a_proposal_is_data_and_cannot_reach_past_the_run(answer):
    fix = needs_euros().repair("t", says_yes, proposer=lambda evidence: answer, rounds=1)
    assert (fix.verdict, [attempt.result for attempt in fix.attempts]) == ("no_fix", ["invalid"])


def test_a_model_that_answers_nonsense_is_asked_again():
    answers = iter(["Hm.", call("Proposals", proposals=3), proposing("add_clause", "", "euros")])
    fix = needs_euros().repair("t", says_yes, proposer=ScriptedModel(lambda request: next(answers)))
    assert [attempt.result for attempt in fix.attempts] == ["invalid", "invalid", "fixed"]


def test_a_proposer_that_raises_is_named():
    def broken(given):
        raise ConnectionError("down")

    fix = needs_euros().repair("t", says_yes, proposer=ScriptedModel(broken))
    assert (fix.verdict, fix.needs) == ("inconclusive", ("The proposer raised ConnectionError: down",))
    with pytest.raises(UsageError, match="proposer raised ConnectionError"):
        needs_euros().repair("t", says_yes, proposer=broken)
