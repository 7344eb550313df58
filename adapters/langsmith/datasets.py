"""LangSmith datasets: a fixed run as a regression example, and a fix tried on every example."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from uuid import UUID, uuid5

from langsmith import Client, schemas
from langsmith.utils import LangSmithConflictError, LangSmithNotFoundError

from langgraph_multiverse import (
    Case,
    Judge,
    Multiverse,
    NotFoundError,
    NotRecordedError,
    Reader,
    Repair,
    Run,
    UsageError,
    Validation,
    plain,
)
from langgraph_multiverse.advice import way_out
from langgraph_multiverse.compat.langsmith import REFERENCE_FIELD, masked

from .lineup import RunRef, lineage, passing_run
from .service import connected, read_or_create
from .spans import as_fields

IDS_A_REQUEST = 50


def add_example(
    mv: Reader,
    fixed: Repair | RunRef,
    dataset: str | UUID,
    client: Client | None = None,
    *,
    reference_outputs: Any = None,
) -> UUID:
    """Add a fixed run, or a repair's, to a dataset, which is created if need be. Adding it again changes nothing.

    The example holds the input of the run that went wrong, and by default the fixed run's final state.
    """
    run = passing_run(mv, fixed) if isinstance(fixed, Repair) else mv.run(fixed)
    if run.status != "completed" and reference_outputs is None:
        raise UsageError(
            f"Run {run.thread_id!r} is {run.status}, so it is no reference. Pass " + way_out("reference_outputs") + "."
        )
    *_, original = lineage(mv, run)
    metadata = {"multiverse_thread_id": original.thread_id, "multiverse_fixed_thread_id": run.thread_id}
    with connected(client, "add the example") as client:
        found = _find(client, dataset) if _as_id(dataset) else dataset_named(client, str(dataset))
        id = uuid5(found.id, f"{original.thread_id!a} {original.root_hash}")
        withheld = mv.withholder(original, run)
        reference = run.values if reference_outputs is None else reference_outputs
        inputs, expected = masked(client, as_fields(withheld(original.inputs), "input"), as_fields(withheld(reference)))
        example = {"id": id, "inputs": inputs, REFERENCE_FIELD: expected, "metadata": metadata}
        for there in put_examples(client, found, [example]):
            if there.outputs != expected:
                client.update_example(id, outputs=expected, metadata=metadata, dataset_id=found.id)
    return id


def validate_on_dataset(
    mv: Multiverse,
    fix: Repair,
    dataset: str | UUID,
    verifier: Callable[..., Any] | Judge | str,
    client: Client | None = None,
    *,
    splits: Sequence[str] | None = None,
    **options: Any,
) -> Validation:
    """`mv.validate` with a dataset's examples as its cases. It only reads from LangSmith."""
    with connected(client, "read the dataset") as client:
        examples = list(client.list_examples(dataset_id=_find(client, dataset).id, splits=splits))
    if not examples:
        raise UsageError(f"Dataset {str(dataset)!r} has no examples{f' in {splits}' if splits else ''}.")
    cases = [
        Case(name=str(each.id), inputs=each.inputs, run=_recorded(mv, each, client), reference_outputs=each.outputs)
        for each in examples
    ]
    return mv.validate(fix, verifier, cases=cases, **options)


def dataset_named(client: Client, name: str) -> schemas.Dataset:
    """The dataset of this name, which is created if need be."""
    return read_or_create(partial(client.read_dataset, dataset_name=name), partial(client.create_dataset, name))


def put_examples(client: Client, dataset: schemas.Dataset, examples: list[dict[str, Any]]) -> list[Any]:
    """Create those that the dataset lacks, and return those that it had."""
    had = []
    for start in range(0, len(examples), IDS_A_REQUEST):
        batch = {example["id"]: example for example in examples[start : start + IDS_A_REQUEST]}
        for there in client.list_examples(dataset_id=dataset.id, example_ids=list(batch)):
            had.append(there)
            del batch[there.id]
        if batch:
            with suppress(LangSmithConflictError):
                client.create_examples(dataset_id=dataset.id, examples=list(batch.values()))
    return had


def _as_id(dataset: str | UUID) -> UUID | None:
    try:
        return UUID(str(dataset))
    except ValueError:
        return None


def _find(client: Client, dataset: str | UUID) -> schemas.Dataset:
    id = _as_id(dataset)
    try:
        found: schemas.Dataset = client.read_dataset(**{"dataset_id": id} if id else {"dataset_name": dataset})
    except LangSmithNotFoundError:
        raise NotFoundError(f"This LangSmith workspace has no dataset {str(dataset)!r}. Check its name.") from None
    return found


def _recorded(mv: Reader, example: schemas.Example, client: Client) -> Run | None:
    """The run that the example was made from, if this store has it and it began with the example's input."""
    if not (source := (example.metadata or {}).get("multiverse_thread_id") or example.source_run_id):
        return None
    with suppress(NotFoundError, NotRecordedError, UsageError):
        run = mv.run(source)
        inputs = as_fields(plain(run.inputs), "input")
        if inputs == example.inputs or masked(client, mv.withholder(run)(inputs), None)[0] == example.inputs:
            return run
    return None
