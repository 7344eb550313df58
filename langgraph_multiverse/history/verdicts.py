"""The verdicts that are kept with a run: a person's label, and a verifier's latest score."""

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.summary import Label, Score
from langgraph_multiverse.store import Store


def put_label(store: Store, thread_id: str, passed: bool, note: str | None) -> Label:
    """Store a person's verdict on a run, in place of any earlier one."""
    if not isinstance(passed, bool) or not isinstance(note, str | None):
        raise UsageError(f"A label is True or False, with a text as its note, not {passed!r:.40} and {note!r:.40}.")
    label = Label(thread_id=thread_id, passed=passed, note=(note or "").strip() or None)
    store.put_document("label", thread_id, thread_id, label.model_dump(), touch=False)
    return label


def label_of(store: Store, thread_id: str) -> Label | None:
    return Label(**data) if (data := store.document("label", thread_id)) else None


def labels(store: Store) -> dict[str, Label]:
    """All labels, by thread id."""
    return {data["thread_id"]: Label(**data) for data in store.documents("label")}


def put_score(store: Store, run: Run, value: float, threshold: float, verifier: str) -> Score:
    """Store a verifier's score of a run as it is now, in place of any earlier one."""
    score = Score(
        thread_id=run.thread_id, root_hash=run.root_hash, value=value, passed=value >= threshold, verifier=verifier
    )
    store.put_document("score", run.thread_id, run.thread_id, score.model_dump(), touch=False)
    return score


def score_of(store: Store, thread_id: str, root_hash: str | None) -> Score | None:
    """The stored score of the run with this root hash. None too if its thread has gone on since it was judged."""
    score = last_score(store, thread_id)
    return score if score and score.root_hash == root_hash else None


def last_score(store: Store, thread_id: str) -> Score | None:
    """A thread's stored score, unchecked. It is for a replay, whose root hash only loading it would tell."""
    return Score(**data) if (data := store.document("score", thread_id)) else None
