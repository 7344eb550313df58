"""`update_state` fires no callback. An edit is read from the two checkpoints around it, and can be made again."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any
from uuid import uuid4

from langchain_core.messages import BaseMessage, RemoveMessage
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, copy_checkpoint, empty_checkpoint
from langgraph.checkpoint.base.id import uuid6

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.journal.state import bare, is_field, merge_messages, self_contained_values
from langgraph_multiverse.values.hashing import digest, in_edition

Saver = BaseCheckpointSaver[Any]


def read_edit(saver: Saver, before: CheckpointTuple, after: CheckpointTuple) -> dict[str, Any]:
    """What an `update_state` changed, in a form that also fits a state which has since diverged.

    `values` maps a field to `[how, what]`, `control` holds scheduling channels, and `seen` the pending tasks that the
    edit cleared.
    """
    old, new = (self_contained_values(saver, saved, None) for saved in (before, after))
    versions, earlier = after.checkpoint["channel_versions"], before.checkpoint["channel_versions"]
    changed = [name for name in versions if versions[name] != earlier.get(name)]
    values: dict[str, list[Any]] = {}
    for name in filter(is_field, changed):
        if isinstance(new.get(name), DeltaSnapshot) and name not in after.checkpoint["channel_values"]:
            then, now = (_delta_writes(saver, saved, name) for saved in (before, after))
            values[name] = [
                "writes",
                now if name in before.checkpoint["channel_values"] else now[len(then) :],
            ]
        else:
            values[name] = _change(bare(old.get(name)), bare(new[name])) if name in new else ["clear", None]
    seen_before = before.checkpoint["versions_seen"]
    return {
        "ns": after.config["configurable"]["checkpoint_ns"],
        "values": values,
        "deltas": [name for name in values if isinstance(new.get(name), DeltaSnapshot)],
        "control": {name: [new[name]] if name in new else [] for name in changed if not is_field(name)},
        "seen": [
            [node, name]
            for node, seen in after.checkpoint["versions_seen"].items()
            for name, version in seen.items()
            if version != seen_before.get(node, {}).get(name) and not node.startswith("__interrupt")
        ],
    }


def edited_values(edit: Mapping[str, Any]) -> dict[str, Any]:
    """For each field that an edit changed, what it wrote."""
    return {name: change[1] for name, change in edit["values"].items()}


def edit_hash(edit: Mapping[str, Any]) -> str:
    """The hash of what an edit wrote and scheduled."""
    scheduled = {name: value for name, value in edit["control"].items() if value}
    with in_edition(0):  # It is worked out on reading, so later rules would change a stored run's hash.
        return digest([edited_values(edit), scheduled])


def make_edit(saver: Saver, config: RunnableConfig, edit: Mapping[str, Any], specs: Mapping[str, Any] | None) -> None:
    """Write the checkpoint that the edit makes of a thread's latest."""
    saved = saver.get_tuple(config) or CheckpointTuple(config, empty_checkpoint(), {"step": -1})
    current = self_contained_values(saver, saved, specs)
    checkpoint = copy_checkpoint(saved.checkpoint)
    values, versions = checkpoint["channel_values"], checkpoint["channel_versions"]
    for node, name in edit["seen"]:
        if name in versions:
            checkpoint["versions_seen"].setdefault(node, {})[name] = versions[name]
    for name, (how, what) in edit["values"].items():
        values.pop(name, None)
        if how == "writes":
            saver.put_writes(saved.config, [(name, write) for write in what], str(uuid4()), "~edit")
        elif how != "clear":
            value = _changed(bare(current.get(name)), how, what)
            values[name] = DeltaSnapshot(value) if name in edit["deltas"] else value
    for name, present in edit["control"].items():
        values.pop(name, None)
        if present:
            values[name] = present[0]
    version = saver.get_next_version(max(versions.values(), default=None), None)
    bumped = dict.fromkeys([*edit["values"], *edit["control"]], version)
    versions.update(bumped)
    step = saved.metadata["step"] + 1
    checkpoint.update({"id": str(uuid6(clock_seq=step)), "ts": datetime.now(UTC).isoformat(), "updated_channels": None})
    counters = {name: (1, 1) for name in edit["deltas"] if name not in values}
    metadata = {**saved.metadata, "source": "update", "step": step}
    metadata["counters_since_delta_snapshot"] = {
        **counters,
        **saved.metadata.get("counters_since_delta_snapshot", {}),
    }
    saver.put(saved.config, checkpoint, metadata, bumped)  # type: ignore[arg-type]


def _delta_writes(saver: Saver, saved: CheckpointTuple, name: str) -> list[Any]:
    """The writes to a `DeltaChannel` since its last snapshot before this checkpoint."""
    history = saver.get_delta_channel_history(config=saved.config, channels=[name])
    return [write[2] for write in history[name]["writes"]]


def _change(old: object, new: object) -> list[Any]:
    """`[how, what]` turns the old value into the new: by messages, by appending, by merging or by setting it."""
    if isinstance(old, list) and isinstance(new, list):
        if old and all(isinstance(message, BaseMessage) and message.id for message in (*old, *new)):
            known, kept = {message.id: message for message in old}, {message.id for message in new}
            removed = [RemoveMessage(id=id) for id in known if id not in kept]
            updates = [*removed, *(message for message in new if known.get(message.id) != message)]
            if merge_messages(old, updates) == new:
                return ["messages", updates]
        if new[: len(old)] == old and old:
            return ["append", new[len(old) :]]
    if isinstance(old, dict) and isinstance(new, dict) and old and old.keys() <= new.keys():
        return ["merge", {key: value for key, value in new.items() if key not in old or old[key] != value}]
    return ["set", new]


def _changed(value: Any, how: str, what: Any) -> Any:
    """A value after a change that `_change` described."""
    if how == "messages":
        present = {message.id for message in value or ()}
        return merge_messages(value or [], [m for m in what if m.id in present or not isinstance(m, RemoveMessage)])
    if how == "append":
        return [*(value or ()), *what]
    return {**(value or {}), **what} if how == "merge" else what
