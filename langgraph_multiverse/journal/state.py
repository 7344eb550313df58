"""A checkpoint's state, with or without the graph that wrote it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Overwrite

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot, TranscriptRef
from langgraph_multiverse.compat.graphs import END, restore_channels, storable_values
from langgraph_multiverse.errors import MultiverseError, UsageError
from langgraph_multiverse.values.hashing import as_message


@dataclass(frozen=True, kw_only=True)
class UnknownValue:
    """Stands for the value of a `DeltaChannel` whose reducer is not at hand. It has what that would be given."""

    unknown: str = "Only the graph's reducer can make this DeltaChannel's value of its snapshot and writes."
    snapshot: Any
    writes: list[Any]

    def __getitem__(self, key: Any) -> NoReturn:
        raise UsageError(f"{self.unknown} Read the run with its graph: Multiverse(graph), or --graph.")


def address(thread_id: str, checkpoint_id: str | None = None, ns: str = "") -> RunnableConfig:
    place = {"thread_id": thread_id, "checkpoint_ns": ns}
    return {"configurable": {**place, "checkpoint_id": checkpoint_id} if checkpoint_id else place}


def is_field(channel: str) -> bool:
    """Whether a channel is part of the state, rather than LangGraph's means of scheduling."""
    return channel in ("__root__", END) or not channel.startswith(("__", "branch:", "join:", "start:"))


def self_contained_values(
    saver: BaseCheckpointSaver[Any], saved: CheckpointTuple, specs: Mapping[str, Any] | None, *, guess: bool = True
) -> dict[str, Any]:
    """Channel values that need no earlier checkpoint: deltas are summed and transcripts spelled out.

    Without `specs` a delta's sum is a `guess`, which must never be shown as the state.
    """
    if specs is not None:
        try:
            return storable_values(restore_channels(specs, saved, saver), saved.checkpoint["channel_versions"])
        except MultiverseError:
            raise
        except Exception as error:
            raise UsageError(
                f"This graph's channels cannot read checkpoint {saved.checkpoint['id']} ({error!r:.200}). "
                "Use the code that made the run, or read it without a graph: Reader.open(database)."
            ) from error
    values = dict(saved.checkpoint["channel_values"])
    for name, value in values.items():
        if isinstance(value, TranscriptRef):
            values[name] = [entry.value for entry in saver.get_transcript(config=saved.config, ref=value).entries]
    deltas = saved.metadata.get("counters_since_delta_snapshot", {}).keys() - values.keys()
    written = sorted(deltas & saved.checkpoint["channel_versions"].keys())
    for name, history in saver.get_delta_channel_history(config=saved.config, channels=written).items():
        seed, writes = bare(history.get("seed")), [write[2] for write in history["writes"]]
        unknown = UnknownValue(snapshot=seed, writes=writes)
        is_known = not writes or isinstance(writes[-1], Overwrite)
        values[name] = DeltaSnapshot(_sum(seed, writes) if guess or is_known else unknown)
    return values


def state_of(
    saver: BaseCheckpointSaver[Any], saved: CheckpointTuple, specs: Mapping[str, Any] | None, *, guess: bool = False
) -> Any:
    values = self_contained_values(saver, saved, specs, guess=guess)
    fields = {name: bare(value) for name, value in values.items() if is_field(name)}
    return fields.get("__root__", fields.get(END, fields))


def snapshot_of(graph: Any, thread_id: str, checkpoint_id: str | None = None) -> Any:
    """`get_state`, which would fail as the run did if a reducer refused the last writes."""
    try:
        return graph.get_state(address(thread_id, checkpoint_id))
    except MultiverseError:
        raise
    except Exception:
        # Given a checkpoint's id, LangGraph leaves its pending writes unapplied.
        if checkpoint_id or (saved := graph.checkpointer.get_tuple(address(thread_id))) is None:
            raise
        return graph.get_state(saved.config)


def bare(value: Any) -> Any:
    return value.value if isinstance(value, DeltaSnapshot) else value


def _sum(value: Any, writes: Iterable[Any]) -> Any:
    """A `DeltaChannel`'s reducer is in the graph. Without it, assume the usual one for the type written."""
    pending: list[Any] = []
    for write in writes:
        items = write if isinstance(write, list) else [write]
        if isinstance(write, Overwrite):
            value, pending = write.value, []
        elif items and all(as_message(item) is not None for item in items):
            pending.extend(items)
        elif isinstance(write, dict):
            value = {key: item for key, item in {**(value or {}), **write}.items() if item is not None}
        else:
            value = [*(value or ()), *items]
    if not pending:
        return value
    from langgraph.graph.message import add_messages  # Late: it loads the whole runtime.

    return add_messages(value or [], pending)
