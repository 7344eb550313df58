"""LangSmith's `(run, example)` evaluators as verifiers."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any
from uuid import UUID, uuid4

from langsmith import schemas
from langsmith.evaluation import RunEvaluator, run_evaluator

from langgraph_multiverse import Step, UsageError

from .spans import as_fields, spans


def as_verifier(evaluator: Callable[..., Any] | RunEvaluator) -> Callable[..., Any]:
    """Wrap anything that `langsmith.evaluate` takes as an evaluator, sync or async.

    `run.outputs` is the final state and `run.child_runs` the steps with their calls. `example.outputs` is the
    analysis's `reference_outputs`.
    """
    try:
        judge = evaluator if isinstance(evaluator, RunEvaluator) else run_evaluator(evaluator)
    except (TypeError, ValueError) as error:
        raise UsageError(f"as_verifier takes a LangSmith evaluator, such as f(run, example). {error}") from None

    def verifier(inputs: Any, outputs: Any, steps: Sequence[Step], reference_outputs: Any = None) -> Any:
        given = as_fields(inputs, "input")
        run = _tree(steps, name="run", inputs=given, outputs=as_fields(outputs))
        reference = None if reference_outputs is None else as_fields(reference_outputs)
        return judge.evaluate_run(run, schemas.Example(id=uuid4(), inputs=given, outputs=reference))

    verifier.__name__ = getattr(evaluator, "__name__", type(evaluator).__name__)
    return verifier


def _tree(steps: Sequence[Step], **root_fields: Any) -> schemas.Run:
    runs: dict[UUID, Any] = {}
    for span in spans(steps, root := uuid4(), datetime.now(UTC), **root_fields):
        run = runs[span["id"]] = schemas.Run(**span, child_runs=[])
        if run.parent_run_id:
            runs[run.parent_run_id].child_runs.append(run)
    tree: schemas.Run = runs[root]
    return tree
