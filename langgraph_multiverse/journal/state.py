"""A checkpoint's state, with or without the graph that wrote it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.types import Overwrite, StateSnapshot

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot, TranscriptRef
from langgraph_multiverse.compat.graphs import END, restore_channels, storable_values
from langgraph_multiverse.errors import MultiverseError, UsageError
from langgraph_multiverse.values.hashing import as_message

if TYPE_CHECKING:
    from langgraph.pregel import Pregel


@dataclass(frozen=True, kw_only=True)
class UnknownValue:
    """Stands for the value of a `DeltaChannel` whose reducer is not at hand. It has what that would be given."""

    unknown: str = "Only the graph's reducer can make this DeltaChannel's value of its snapshot and writes."
    snapshot: Any
    writes: list[Any]

    def __getitem__(self, key: object) -> NoReturn:
        raise UsageError(f"{self.unknown} Read the run with its graph: Multiverse(graph), or --graph.")


def address(thread_id: str, checkpoint_id: str | None = None, ns: str = "") -> RunnableConfig:
    """The config that names a checkpoint, or a thread's latest."""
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
    """A checkpoint's state as a node would see it. `specs` are the graph's channels, if it is at hand."""
    values = self_contained_values(saver, saved, specs, guess=guess)
    fields = {name: bare(value) for name, value in values.items() if is_field(name)}
    return fields.get("__root__", fields.get(END, fields))


def snapshot_of(graph: "Pregel[Any]", thread_id: str, checkpoint_id: str | None = None) -> StateSnapshot:
    """A graph's `get_state`. If a reducer refuses the last writes, as it did in the run, the state before them."""
    try:
        return graph.get_state(address(thread_id, checkpoint_id))
    except MultiverseError:
        raise
    except Exception:
        # Given a checkpoint's id, LangGraph leaves its pending writes unapplied.
        saver = graph.checkpointer
        if (
            checkpoint_id
            or not isinstance(saver, BaseCheckpointSaver)
            or not (saved := saver.get_tuple(address(thread_id)))
        ):
            raise
        return graph.get_state(saved.config)


def bare(value: object) -> Any:
    """A channel's value without the wrapping of a `DeltaChannel`'s snapshot."""
    return value.value if isinstance(value, DeltaSnapshot) else value


def merge_messages(old: list[Any], updates: list[Any]) -> object:
    """What LangGraph's `add_messages` makes of them."""
    from langgraph.graph.message import add_messages  # Late: it loads the whole runtime, which few reads need.

    return add_messages(old, updates)


def _sum(value: Any, writes: Iterable[Any]) -> Any:
    """A guess at a `DeltaChannel`'s value without its reducer: the usual one for the type written is assumed."""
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
    return merge_messages(value or [], pending) if pending else value
