"""The checkpointers that a replay's graph runs on."""

from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.journal.sinks import Held


class Redirected(BaseCheckpointSaver[Any]):
    """Stores one thread under another id.

    The graph's code may put its thread id in a prompt or a store namespace, so a replay shows it the base run's.
    """

    def __init__(self, inner: BaseCheckpointSaver[Any], shown: str, real: str, saved: Callable[[str], None]) -> None:
        super().__init__(serde=inner.serde)
        self.inner = inner
        self.shown = shown
        self.real = real
        self.saved = saved

    def _to(self, thread_id: str, config: RunnableConfig | None) -> Any:
        return config and {**config, "configurable": {**config["configurable"], "thread_id": thread_id}}

    def _in(self, config: RunnableConfig | None) -> Any:
        """A config for the real saver. Whatever thread the graph names, a replay writes to its own."""
        return self._to(self.real, config)

    def _out(self, saved: CheckpointTuple | None) -> Any:
        """A checkpoint for the graph, under the thread id that it is shown."""
        return saved and saved._replace(
            config=self._to(self.shown, saved.config), parent_config=self._to(self.shown, saved.parent_config)
        )

    def _written(self, config: RunnableConfig) -> Any:
        """The config of a checkpoint that was just put, for the graph. A top-level one is reported to `saved`."""
        if not config["configurable"]["checkpoint_ns"]:
            self.saved(config["configurable"]["checkpoint_id"])
        return self._to(self.shown, config)

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> "Redirected":
        return Redirected(self.inner.with_allowlist(extra_allowlist), self.shown, self.real, self.saved)

    def get_next_version(self, current: object, channel: None) -> Any:
        return self.inner.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> Any:
        return self._out(self.inner.get_tuple(self._in(config)))

    async def aget_tuple(self, config: RunnableConfig) -> Any:
        return self._out(await self.inner.aget_tuple(self._in(config)))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return map(self._out, self.inner.list(self._in(config), **options))

    async def alist(self, config: RunnableConfig | None, **options: Any) -> AsyncIterator[CheckpointTuple]:
        async for saved in self.inner.alist(self._in(config), **options):
            yield self._out(saved)

    def put(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        return self._written(self.inner.put(self._in(config), *args, **kwargs))

    async def aput(self, config: RunnableConfig, *args: Any, **kwargs: Any) -> Any:
        return self._written(await self.inner.aput(self._in(config), *args, **kwargs))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        self.inner.put_writes(self._in(config), writes, task_id, task_path)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.inner.aput_writes(self._in(config), writes, task_id, task_path)

    def get_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return self.inner.get_transcript(config=self._in(config), ref=ref)

    async def aget_transcript(self, *, config: RunnableConfig, ref: Any) -> Any:
        return await self.inner.aget_transcript(config=self._in(config), ref=ref)

    def get_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return self.inner.get_delta_channel_history(config=self._in(config), channels=channels)

    async def aget_delta_channel_history(self, *, config: RunnableConfig, channels: Sequence[str]) -> Any:
        return await self.inner.aget_delta_channel_history(config=self._in(config), channels=channels)


class _KeepingHeld:
    """Passes on `Held` values as copies. In mid-turn, the base run's state had not been through a serializer."""

    def __init__(self, inner: SerializerProtocol) -> None:
        self.inner = inner

    def dumps_typed(self, obj: object) -> tuple[str, Any]:
        return ("held", obj) if isinstance(obj, Held) else self.inner.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, Any]) -> Any:
        return data[1].thaw() if data[0] == "held" else self.inner.loads_typed(data)


class Scratch(InMemorySaver):
    """A rollout's checkpoints, in memory, with the versions of the real saver."""

    def __init__(self, real: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=_KeepingHeld(getattr(real.serde, "serde", real.serde)))
        self.real = real

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> "Scratch":
        return self

    def get_next_version(self, current: object, channel: None) -> Any:
        return self.real.get_next_version(current, channel)

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        # Like the real saver, it keeps what nodes edited in place, which has no new version.
        versions = checkpoint["channel_versions"]
        held = {name: versions[name] for name in checkpoint["channel_values"] if name in versions}
        return super().put(config, checkpoint, metadata, held | new_versions)
