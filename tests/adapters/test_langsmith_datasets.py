import json

import pytest
from agentevals.trajectory.match import create_trajectory_match_evaluator
from langchain_core.runnables import RunnableLambda
from langgraph_multiverse.adapters.langsmith import LangSmithError, add_example, as_verifier, validate_on_dataset
from langsmith.anonymizer import create_anonymizer
from langsmith.evaluation import EvaluationResult, RunEvaluator, run_evaluator
from openevals.llm import create_llm_as_judge

from langgraph_multiverse import Case, ContextMask, NotFoundError, ToolMask, UsageError, demo
from tests.support.models import ScriptedModel


@pytest.fixture(scope="module")
def shop():
    mv = demo.graph(seed=demo.SEED)
    *passing, failed = demo.handle_tickets(mv)
    # The scripted model has one die, so concurrent rollouts would get its throws in any order.
    return mv, passing[0], failed, mv.repair(failed, demo.verifier, seed=0, concurrency=1)


def refunds(outputs, reference_outputs):
    return f"${reference_outputs['amount']} " in outputs["messages"][-1].text


def tickets(client, count):
    orders = (list(demo.ORDERS.items()) * count)[:count]
    examples = [
        {"inputs": {"messages": [["user", f"Order {id} is broken."]]}, "reference_outputs": {"amount": order.paid}}
        for id, order in orders
    ]
    client.create_examples(dataset_id=client.create_dataset("tickets").id, examples=examples)


def test_a_fix_is_validated_on_a_dataset_with_no_side_effect(smith, shop):
    mv, _, _, fix = shop
    tickets(smith.client(), 4)
    paid, threads = list(demo.refunds), mv.saver.store.count_threads()
    smith.requests.clear()
    found = validate_on_dataset(mv, fix, "tickets", refunds, smith.client(), repeats=8)
    assert (found.verdict, found.rate.value, found.broken) == ("better", 1, ())
    assert found.control_rate.value < 0.9
    assert (demo.refunds, mv.saver.store.count_threads()) == (paid, threads)
    assert {request.split()[0] for request in smith.requests} == {"GET"}


def test_every_page_of_a_dataset_is_read(smith, shop):
    mv, _, _, fix = shop
    tickets(smith.client(), 205)
    found = validate_on_dataset(mv, fix, "tickets", refunds, smith.client(), budget=0)
    assert [(case.name, case.change) for case in found.cases] == [(id, "undecided") for id in smith.examples]
    assert (found.verdict, "budget" in found.needs[0]) == ("inconclusive", True)


def test_a_fix_that_breaks_a_dataset_is_called_worse(smith, shop):
    mv, _, _, fix = shop
    tickets(smith.client(), 2)
    harmful = fix.model_copy(update={"interventions": (ToolMask(tool="issue_refund"),)})
    found = validate_on_dataset(
        mv, harmful, "tickets", lambda outputs: "Refunded" in outputs["messages"][-1].text, smith.client()
    )
    assert (found.verdict, found.broken) == ("worse", tuple(smith.examples))


def test_new_inputs_run_no_tool_that_the_policy_does_not_allow(smith, shop):
    mv, _, _, fix = shop
    tickets(smith.client(), 2)
    paid = list(demo.refunds)
    found = validate_on_dataset(mv, fix, "tickets", refunds, smith.client(), policy={"stubs": {}})
    assert (found.verdict, demo.refunds) == ("inconclusive", paid)
    assert "issue_refund" in found.needs[0]


async def test_a_validation_that_runs_out_of_budget_goes_on_where_it_stopped(shop):
    mv, passing, failed, fix = shop
    cases = [Case(name="good", run=passing), Case(name="bad", run=failed.thread_id)]

    def verifier(outputs):
        return bool(outputs["messages"])

    cut = await mv.avalidate(fix, verifier, cases, repeats=10, budget=60, seed=7)
    whole = await mv.avalidate(fix, verifier, cases, repeats=10, seed=7)
    assert (cut.verdict, cut.cost.model_calls <= 60, whole.rate.value) == ("inconclusive", True, 1)
    assert whole.reused == cut.cost.rollouts > 0


def test_a_run_in_which_the_fix_matches_nothing_is_left_out(shop):
    mv, passing, failed, fix = shop
    narrow = fix.model_copy(update={"interventions": (ContextMask(text="list price $350"),)})
    cases = [Case(name="other", run=passing), Case(name="own", run=failed)]
    found = mv.validate(narrow, demo.verifier, cases, repeats=1)
    assert [(case.change == "unmatched", case.patched.total) for case in found.cases] == [(True, 0), (False, 1)]
    with pytest.raises(UsageError, match="matches nothing"):
        mv.validate(narrow, demo.verifier, cases[:1])


def test_a_new_input_replaces_a_whole_conversation(shop):
    mv, _, _, fix = shop
    for text in ("Order A-1041 broke.", "Thanks."):
        mv.graph.invoke({"messages": text}, {"configurable": {"thread_id": "long"}})
    fix, said = fix.model_copy(update={"thread_id": "long"}), set()

    def verifier(outputs):
        said.add(tuple(message.text for message in outputs["messages"] if message.type == "human"))
        return True

    mv.validate(fix, verifier, [Case(name="new", inputs={"messages": "Order A-1044 broke."})], repeats=1)
    assert {texts for texts in said if "A-1044" in texts[0]} == {("Order A-1044 broke.",)}


def test_a_fixed_run_becomes_one_regression_example_that_is_redone_from_its_record(smith, shop):
    mv, _, failed, fix = shop
    id = add_example(mv, fix, "regressions", smith.client())
    example = smith.examples[str(id)]
    assert example["inputs"] == {"messages": [["user", failed.values["messages"][0].text]]}
    assert example["outputs"]["messages"][-1]["content"] == fix.passing.values["messages"][-1].text
    assert add_example(mv, fix.passing, example["dataset_id"], smith.client(), reference_outputs={"amount": 210}) == id
    assert (len(smith.examples), example["outputs"]) == (1, {"amount": 210})
    found = validate_on_dataset(mv, fix, "regressions", refunds, smith.client(), policy={"live_tools": []})
    assert found.cases[0].patched.passes == 5


def test_an_example_is_masked_as_the_client_masks_runs_and_is_still_redone_from_its_record(smith, shop):
    mv, _, _, fix = shop
    client = smith.client(anonymizer=create_anonymizer([{"pattern": r"A-\d+", "replace": "<order>"}]))
    example = smith.examples[str(add_example(mv, fix, "regressions", client))]
    sent = json.dumps([example["inputs"], example["outputs"]])
    assert "<order>" in sent and "A-10" not in sent
    assert validate_on_dataset(mv, fix, "regressions", demo.verifier, client, repeats=2).rate.value == 1


def test_what_cannot_be_validated_is_refused(smith, shop):
    mv, _, _, fix = shop
    client = smith.client()
    with pytest.raises(NotFoundError, match="no dataset 'tickets'"):
        validate_on_dataset(mv, fix, "tickets", refunds, client)
    tickets(client, 1)
    with pytest.raises(UsageError, match="no examples"):
        validate_on_dataset(mv, fix, "tickets", refunds, client, splits=["test"])
    with pytest.raises(UsageError, match="one run only"):
        validate_on_dataset(mv, fix.model_copy(update={"scope": "run"}), "tickets", refunds, client)
    with pytest.raises(UsageError, match="takes reference_outputs"):
        mv.validate(fix, refunds, [Case(name="bare", inputs={"messages": "Order A-1041"})])
    smith.fail(429, "GET /examples")
    with pytest.raises(LangSmithError, match="429"):
        validate_on_dataset(mv, fix, "tickets", refunds, client)


def keyword_style(inputs, outputs, reference_outputs):
    order = next(order for id, order in demo.ORDERS.items() if id in inputs["messages"][0][1])
    return {"key": "paid", "score": refunds(outputs, {"amount": order.paid + reference_outputs["extra"]})}


def by_run_and_example(run, example):
    [refund] = [call for step in run.child_runs for call in step.child_runs if call.name == "issue_refund"]
    return {"score": refund.inputs["amount"] == demo.ORDERS[refund.inputs["order_id"]].paid + example.outputs["extra"]}


async def awaited(run, example):
    return by_run_and_example(run, example)


class Classy(RunEvaluator):
    def evaluate_run(self, run, example=None, evaluator_run_id=None):
        return EvaluationResult(key="paid", score=demo.verifier(run.outputs))


def by_a_scripted_judge():
    class Judge(ScriptedModel):
        def with_structured_output(self, schema, **options):
            return self | RunnableLambda(lambda answer: json.loads(answer.text))

    def script(request):
        right = any(f"Refunded ${order.paid} on order {id}" in request.text for id, order in demo.ORDERS.items())
        return json.dumps({"reasoning": "Compared with what was paid.", "score": right})

    return create_llm_as_judge(prompt="Is this refund right? {outputs}", judge=Judge(script))


@pytest.mark.parametrize(
    "verifier",
    [
        keyword_style,
        as_verifier(by_run_and_example),
        as_verifier(run_evaluator(by_run_and_example)),
        as_verifier(awaited),
        as_verifier(Classy()),
        by_a_scripted_judge(),
    ],
    ids=["keywords", "run and example", "decorated", "async", "class", "openevals"],
)
def test_an_evaluator_scores_runs_and_rollouts(shop, verifier):
    mv, passing, failed, fix = shop
    assert [mv.score(run, verifier, reference_outputs={"extra": 0}) for run in (passing, failed)] == [1, 0]
    assert (
        mv.validate(fix, verifier, [Case(name="it", run=failed)], reference_outputs={"extra": 0}, repeats=2).rate.value
        == 1
    )


def test_an_agentevals_trajectory_match_is_a_verifier(shop):
    mv, _, failed, fix = shop
    match = create_trajectory_match_evaluator(trajectory_match_mode="unordered")
    assert mv.score(failed, match, reference_outputs=fix.passing.values) == 0
    case = Case(name="it", run=failed, reference_outputs=fix.passing.values)
    assert mv.validate(fix, match, [case], repeats=2).rate.value == 1


def test_an_unwrapped_evaluator_of_run_and_example_is_pointed_to_the_adapter(shop):
    mv, _, failed, _ = shop
    with pytest.raises(UsageError, match="as_verifier"):
        mv.score(failed, by_run_and_example)
    with pytest.raises(UsageError, match="LangSmith evaluator"):
        as_verifier(lambda a, b, c: True)
