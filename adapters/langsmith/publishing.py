"""Stored runs as a LangSmith comparison. Every name and id follows from the runs, so nothing is sent twice."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import islice
from typing import Any, NamedTuple
from uuid import UUID, uuid5

from langsmith import Client, schemas
from langsmith.utils import LangSmithConflictError
from pydantic import BaseModel

from langgraph_multiverse import Judge, Reader, Run, plain
from langgraph_multiverse.compat.langsmith import REFERENCE_FIELD, masked, masked_error

from .datasets import dataset_named, put_examples
from .lineup import Column, Compared, line_up
from .service import connected, read_or_create, uploader
from .spans import Span, as_fields, spans

SPANS_A_REQUEST = 100
RESUMABLE_FOR = timedelta(hours=20)
"""LangSmith refuses timestamps that are a day old, and an experiment's spans are dated from its start."""

_UPLOADED = "multiverse_uploaded"
_COMPARED = "multiverse_comparisons"


class PublishedExperiment(BaseModel, frozen=True):
    """One column of a comparison: the base runs, or a branch's replays."""

    name: str
    """The experiment's name in LangSmith."""
    id: UUID
    """Its id there."""
    label: str
    """The column's name: `base`, or that of the branch."""
    thread_ids: tuple[str, ...]
    """The runs in it."""
    run_ids: tuple[UUID, ...]
    """The LangSmith trace of each thread."""
    scores: tuple[float | None, ...]
    """The score of each. None for a run with no outcome, or without a verifier."""


class Comparison(BaseModel, frozen=True):
    """What was published to LangSmith, with its URL."""

    id: UUID
    """The id of the comparative experiment."""
    url: str
    """The page that shows the columns side by side."""
    dataset_id: UUID
    """The dataset that was made for it."""
    example_ids: tuple[UUID, ...]
    """That dataset's examples, one for each base run."""
    experiments: tuple[PublishedExperiment, ...]
    """The columns, that of the base runs first."""

    @property
    def experiment_ids(self) -> tuple[UUID, ...]:
        """The id of each column."""
        return tuple(experiment.id for experiment in self.experiments)


class _Cell(NamedTuple):
    run: Run
    project: schemas.TracerSession
    example_id: UUID
    trace_id: UUID
    score: float | None


def publish_comparison(
    mv: Reader,
    base: Compared,
    others: Compared | None = None,
    verifier: Callable[..., Any] | Judge | str | None = None,
    client: Client | None = None,
    *,
    name: str | None = None,
    reference_outputs: Any = None,
) -> Comparison:
    """Upload stored runs side by side. No graph runs.

    `base` is a run, a list of runs, a repair or an experiment's result. `others` holds runs, branches (each stands
    for its latest replay) and repairs, or maps column names to them; by default, every replayed branch.
    `reference_outputs` is a value, or a function of the base run.
    """
    columns = line_up(mv, base, others)
    bases = [entrant.base for entrant in columns[0].entrants]
    references = {run: reference_outputs(run) if callable(reference_outputs) else reference_outputs for run in bases}
    name = name or f"multiverse {bases[0].thread_id:.60}" + (f" and {len(bases) - 1} more" if bases[1:] else "")
    with connected(client, "publish the comparison") as client:
        # Before anything is sent, so that a verifier that raises leaves nothing behind.
        scores = {
            run: mv.score(run, verifier, reference_outputs=references[base]) if verifier else None
            for column in columns
            for run, base in column.entrants
        }
        content = sorted(_hash(_identity(run), plain(reference)) for run, reference in references.items())
        dataset = dataset_named(client, f"{name} {_hash(content)}")
        examples = {run: uuid5(dataset.id, _identity(run)) for run in bases}
        put_examples(client, dataset, [_example(mv, client, run, examples[run], references[run]) for run in bases])
        table = []
        for column in columns:
            project = _experiment(client, dataset, column)
            cells = [
                _Cell(run, project, examples[base], uuid5(project.id, _identity(run)), scores[run])
                for run, base in column.entrants
            ]
            _upload(mv, client, column, cells)
            table.append(cells)
        id = _compare(client, dataset, name, [cells[0].project.id for cells in table])
        if verifier:
            _give_feedback(client, id, _key(verifier), [cell for cells in table for cell in cells])
        client.flush()
    experiments = tuple(map(_published, columns, table))
    shown = "%2C".join(str(experiment.id) for experiment in experiments)
    workspace = str(table[0][0].project.url).partition("/projects/p/")[0]
    url = f"{workspace}/datasets/{dataset.id}/compare?selectedSessions={shown}&comparativeExperiment={id}"
    return Comparison(id=id, url=url, dataset_id=dataset.id, example_ids=(*examples.values(),), experiments=experiments)


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:10]


def _identity(run: Run) -> str:
    return f"{run.thread_id!a} {run.root_hash}"


def _key(verifier: object) -> str:
    name = getattr(verifier, "__name__", "")
    return name if name.isidentifier() and not name.startswith("_") else "verifier"


def _example(mv: Reader, client: Client, run: Run, id: UUID, reference: Any) -> dict[str, Any]:
    withheld = mv.withholder(run)
    expected = None if reference is None else as_fields(withheld(reference))
    inputs, expected = masked(client, as_fields(withheld(run.inputs), "input"), expected)
    metadata = {"multiverse_thread_id": run.thread_id}
    return {"id": id, "inputs": inputs, REFERENCE_FIELD: expected, "metadata": metadata}


def _experiment(client: Client, dataset: schemas.Dataset, column: Column) -> schemas.TracerSession:
    content = sorted(_identity(entrant.run) for entrant in column.entrants)
    name = f"{column.label:.100} {_hash(dataset.id, content)}"
    facts = {f"multiverse_{key}": value for key, value in column.facts.items()}
    create = partial(client.create_project, name, reference_dataset_id=dataset.id, metadata=facts)
    project: schemas.TracerSession = read_or_create(partial(client.read_project, project_name=name), create)
    if project.metadata.get(_UPLOADED) or datetime.now(UTC) - project.start_time < RESUMABLE_FOR:
        return project
    client.delete_project(project_id=str(project.id))
    return create()


def _upload(mv: Reader, client: Client, column: Column, cells: list[_Cell]) -> None:
    project = cells[0].project
    if project.metadata.get(_UPLOADED):
        return
    waiting = (span for cell in cells for span in _safe(client, mv.withholder(cell.run), _spans(column.label, cell)))
    strict = uploader(client)
    while batch := [{**span, "session_id": project.id} for span in islice(waiting, SPANS_A_REQUEST)]:
        strict.batch_ingest_runs(create=batch)
    client.update_project(project.id, metadata={**project.metadata, _UPLOADED: True})


def _safe(client: Client, withheld: Callable[[Any], Any], given: Iterable[Span]) -> Iterator[Span]:
    for span in given:
        span.update({name: withheld(span[name]) for name in ("inputs", "outputs", "error", "extra") if name in span})
        yield {**span, "error": masked_error(client, span["error"])} if "error" in span else span


def _spans(label: str, cell: _Cell) -> Iterator[Span]:
    run = cell.run
    facts = {"thread_id": run.thread_id, "status": run.status, "base_run": run.base_thread_id, "branch": run.branch_id}
    return spans(
        run.steps,
        cell.trace_id,
        _start(cell),
        name=label,
        inputs=as_fields(plain(run.inputs), "input"),
        outputs=as_fields(plain(run.values)),
        reference_example_id=cell.example_id,
        extra={"metadata": {f"multiverse_{key}": value for key, value in facts.items() if value}},
        **({"error": run.error} if run.error else {}),
    )


def _start(cell: _Cell) -> datetime:
    return cell.project.start_time.astimezone(UTC)


def _compare(client: Client, dataset: schemas.Dataset, name: str, projects: list[UUID]) -> UUID:
    # A comparative experiment cannot be read back, so the base experiment lists those that exist.
    id = uuid5(dataset.id, _hash(sorted(projects)))
    metadata = client.read_project(project_id=str(projects[0])).metadata
    if str(id) not in (known := metadata.get(_COMPARED, [])):
        with suppress(LangSmithConflictError):
            client.create_comparative_experiment(f"{name} {id.hex[:10]}", projects, reference_dataset=dataset.id, id=id)
        client.update_project(projects[0], metadata={**metadata, _COMPARED: [*known, str(id)]})
    return id


def _give_feedback(client: Client, comparison: UUID, key: str, cells: list[_Cell]) -> None:
    strict = uploader(client)
    projects = list({cell.project.id: None for cell in cells})
    given = {feedback.id: feedback.score for id in projects for feedback in client.list_feedback(session=[id])}

    def give(cell: _Cell, id: UUID, key: str, score: float | None, **fields: Any) -> None:
        # LangSmith keeps four decimals.
        score = score and round(score, 4)
        if id not in given:
            about: dict[str, Any] = {
                "trace_id": cell.trace_id,
                "session_id": cell.project.id,
                "start_time": _start(cell),
            }
            strict.create_feedback(
                key=key, score=score, feedback_id=id, extend_trace_retention=False, **about, **fields
            )
        elif given[id] != score:
            client.update_feedback(id, score=score)

    for cell in cells:
        note = f"Undecided: the run is {cell.run.status}." if cell.score is None else None
        give(cell, uuid5(cell.trace_id, key), key, cell.score, comment=note)
    for cell, wins in _preferences(cells):
        group = uuid5(comparison, f"{cell.example_id} {key}")
        pairing = {"comparative_experiment_id": comparison, "feedback_group_id": group}
        give(cell, uuid5(group, str(cell.trace_id)), f"ranked_{key}", float(wins), **pairing)


def _preferences(cells: Iterable[_Cell]) -> Iterator[tuple[_Cell, bool]]:
    """For each run with an outcome, whether none did better on its example and some did worse."""
    rows: dict[UUID, list[tuple[_Cell, float]]] = defaultdict(list)
    for cell in cells:
        if cell.score is not None:
            rows[cell.example_id].append((cell, cell.score))
    for row in rows.values():
        scores = [score for _, score in row]
        best, worst = max(scores), min(scores)
        yield from ((cell, score == best > worst) for cell, score in row if len(row) > 1)


def _published(column: Column, cells: list[_Cell]) -> PublishedExperiment:
    return PublishedExperiment(
        name=str(cells[0].project.name),
        id=cells[0].project.id,
        label=column.label,
        thread_ids=tuple(cell.run.thread_id for cell in cells),
        run_ids=tuple(cell.trace_id for cell in cells),
        scores=tuple(cell.score for cell in cells),
    )
