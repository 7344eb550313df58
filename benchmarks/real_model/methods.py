"""The ways of mending the agent. Each is told only whether a run passed, and gives the agent to ship, if any."""

import tempfile
from functools import partial
from pathlib import Path

import gepa
from gepa.strategies.instruction_proposal import InstructionProposalSignature
from langgraph_multiverse.adapters.middleware import FixMiddleware

from benchmarks.real_model.shop import Order, attempt, build, is_right
from langgraph_multiverse import Multiverse, MultiverseSaver, PromptPatch, ReplayPolicy

SEEN = [Order(number) for number in range(101, 109)]
"""The orders that a method may try. None is among those that it is scored on."""
REPAIR_CALLS = 400
"""The recording of those orders included."""
GEPA_RUNS = 400
"""Two model calls each, and its reflections on top."""
RETRIES = 5
WRITING_TOKENS = 400
"""The longest answer of the model where it proposes a change, for either search."""


def writer(model):
    return model.model_copy(update={"max_tokens": WRITING_TOKENS})


def retrying(model, texts):
    """It needs the verifier in production, and mends no later run."""
    graph = build(model, texts)

    class Retrying:
        def invoke(self, inputs, config=None):
            states = (graph.invoke(inputs, config) for _ in range(RETRIES))
            return next((state for state in states if is_right(state)), {"messages": []})

    return Retrying(), f"Up to {RETRIES} tries."


def repair(model, texts, proposer=writer):
    """The tools only read and format, so they may run in a rollout. By default the model itself is the proposer."""
    policy = ReplayPolicy(live_tools=["get_order", "refund"], pure_tools=["get_order", "refund"])
    mv = Multiverse(build(model, texts, checkpointer=MultiverseSaver(":memory:")), policy=policy)
    spent, said = 0, "No order went wrong."
    for order in SEEN:
        state = attempt(mv.graph, order, {"configurable": {"thread_id": order.id}})
        spent += mv.run(order.id).cost.model_calls
        if not is_right(state) and (left := REPAIR_CALLS - spent) > 0:
            fix = mv.repair(order.id, is_right, scope="agent", proposer=proposer(model), budget=left, concurrency=1)
            spent, said = spent + fix.cost.model_calls, fix.summary
            if fix.interventions or spent > REPAIR_CALLS - 10:
                break
    else:
        return None, said
    if not fix.interventions:
        return None, said
    with tempfile.TemporaryDirectory() as folder:
        middleware = FixMiddleware(mv.save_fix(fix, Path(folder) / "fix.yaml"))
    return build(model, texts, middleware=[middleware]), f"{fix.summary}\n{fix.diff}"


def shown(state):
    """A conversation and its verdict, for `gepa`'s reflection."""
    calls = ((each, getattr(each, "tool_calls", ())) for each in state["messages"])
    lines = [f"{each.type}: {each.text or [(c['name'], c['args']) for c in made]}" for each, made in calls]
    return {"Conversation": "\n".join(lines), "Feedback": "Passed." if is_right(state) else "Failed."}


def reflecting(model):
    """A proposer for `repair` that has `gepa`'s reflection rewrite the prompt, twice a round."""

    def proposer(evidence):
        given = {
            "current_instruction_doc": evidence.run.targets("prompt")[0].text,
            "dataset_with_feedback": [shown(run.values) for run in (evidence.run, evidence.passing) if run],
        }
        answers = (
            InstructionProposalSignature.run(lambda text: writer(model).invoke(text).text, given) for _ in range(2)
        )
        return [PromptPatch(value=answer["new_instruction"]) for answer in answers]

    return proposer


class GepaAdapter:
    """Runs the agent for `gepa`, and shows its reflection each conversation and whether it passed."""

    propose_new_texts = None

    def __init__(self, model):
        self.model = model

    def evaluate(self, batch, candidate, capture_traces=False):
        states = [attempt(build(self.model, candidate), order) for order in batch]
        return gepa.EvaluationBatch(states, [float(is_right(state)) for state in states], states)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {name: [*map(shown, eval_batch.trajectories)] for name in components_to_update}


def with_gepa(model, texts):
    result = gepa.optimize(
        texts,
        SEEN,
        adapter=GepaAdapter(model),
        reflection_lm=lambda prompt: writer(model).invoke(prompt).text,
        max_metric_calls=GEPA_RUNS,
    )
    best = result.best_candidate
    return (None, "Its best was the original.") if best == texts else (build(model, best), repr(best))


METHODS = {
    "retrying": retrying,
    "repair": repair,
    "repair-gepa": partial(repair, proposer=reflecting),
    "gepa": with_gepa,
}
