"""A thread of any checkpointer as a source. Its answers and results are the messages among each task's writes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple, empty_checkpoint
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME, TASKS
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from langgraph_multiverse.capture.live import settings_of
from langgraph_multiverse.compat.graphs import NULL_TASK_ID, START, copy_graph, task_indices
from langgraph_multiverse.errors import NotFoundError, NotRecordedError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.messages import MessageCalls, Messages
from langgraph_multiverse.importing.source import UNKNOWN_NODE, RecordWriter, Source, SourceRecord, described_error
from langgraph_multiverse.journal.edits import read_edit
from langgraph_multiverse.journal.message_ids import map_messages
from langgraph_multiverse.journal.state import address, is_field, snapshot_of
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.records.origin import Difference

_OWN_METADATA = frozenset({"source", "step", "parents", "writes", "counters_since_delta_snapshot"})
"""The keys of a checkpoint's metadata that are LangGraph's. The others came from the caller's config."""
_GOTO = "branch:to:"
"""How the name of the channel begins that makes a node run."""


@dataclass
class _Task:
    """What one task left among a checkpoint's pending writes."""

    id: str
    node: str = UNKNOWN_NODE
    indices: tuple[int, ...] = ()
    writes: list[tuple[str, Any]] = field(default_factory=list)
    questions: dict[str, Any] = field(default_factory=dict)
    """The last that it asked, by interrupt id."""
    answers: list[Any] = field(default_factory=list)
    error: Any = None

    @property
    def update(self) -> Any:
        """What it wrote to the state."""
        fields = {name: value for name, value in self.writes if is_field(name)}
        return fields.get("__root__", fields)


class Checkpoints(Source):
    """The history that leads to a thread's latest checkpoint. The saver is only read."""

    def __init__(self, saver: BaseCheckpointSaver[Any], thread_id: str) -> None:
        self._saver, self._thread_id = saver, thread_id

    def read(self, history: History) -> SourceRecord:
        thread_id, name = self._thread_id, f"thread {self._thread_id!r}"
        assert history.graph is not None
        reader = _ThreadReader(self._saver, thread_id, history.graph)
        if not (chain := reader.chain("")):
            raise NotFoundError(f"There is no thread {thread_id!r} in this {type(self._saver).__name__}.")
        state = snapshot_of(reader.graph, thread_id)
        steps = [saved.metadata["step"] for saved in chain]
        if chain[0].metadata["source"] in ("input", "update") and steps[-1] - steps[0] < len(steps):
            reader.write_turns(chain, state)
            return reader.writer.record(history, "checkpoints", name, thread_id, state.values)
        why = f"The checkpoints of {name} were pruned, or written with durability='exit'"
        if not (isinstance(state.values, dict) and state.values.get("messages")):
            raise NotRecordedError(f"{why}, so they hold neither its inputs nor its answers.")
        record = Messages(state.values["messages"], name, thread_id).read(history)
        note = Difference(kind="lacking", summary=f"{why}, so only its final messages were read.")
        return replace(record, notes=(*record.notes, note))


class _ThreadReader:
    """Writes a thread's checkpoints down as turns, steps and calls.

    A checkpoint says what its tasks wrote, but not which nodes they were, or where an invocation began and ended. The
    first is read from the versions that the next checkpoint has seen, or from today's graph. The second is read from
    each checkpoint's `source`, and from the commands and answers among its writes.
    """

    def __init__(self, saver: BaseCheckpointSaver[Any], thread_id: str, graph: Pregel[Any]) -> None:
        self.graph = copy_graph(graph, checkpointer=saver)
        self.writer = RecordWriter()
        self._saver, self._calls = saver, MessageCalls()
        self._spaces: dict[str, dict[str, CheckpointTuple]] = defaultdict(dict)
        self._children: Counter[str | None] = Counter()
        self._seen: set[str] = set()
        for saved in saver.list({"configurable": {"thread_id": thread_id}}):
            self._spaces[saved.config["configurable"]["checkpoint_ns"]][saved.checkpoint["id"]] = saved
            self._children[_parent_id(saved)] += 1
        self._inner: dict[str, list[str]] = defaultdict(list)
        """The namespaces of the subgraphs that each task invoked, by its id."""
        for ns in sorted(self._spaces, key=lambda ns: min(self._spaces[ns])):
            owners = [part for part in ns.split("|") if not part.isdecimal()]
            self._inner[owners[-1].partition(":")[2] if owners else ""].append(ns)

    def chain(self, ns: str) -> list[CheckpointTuple]:
        """A namespace's checkpoints, oldest first, without what time travel has left behind."""
        space = self._spaces.get(ns, {})
        found = [space[max(space)]] if space else []
        while found and (parent := space.get(_parent_id(found[-1]) or "")) and len(found) < len(space):
            found.append(parent)
        return found[::-1]

    def write_turns(self, chain: list[CheckpointTuple], state: StateSnapshot) -> None:
        """Write the top-level graph's checkpoints as turns. The last stays open if `state` has work left."""
        writer, is_open = self.writer, False
        for before, saved, after in zip([None, *chain], chain, [*chain[1:], None], strict=False):
            kind, at = saved.metadata["source"], datetime.fromisoformat(saved.checkpoint["ts"]).timestamp()
            extras = {key: value for key, value in saved.metadata.items() if key not in _OWN_METADATA}
            turn: dict[str, Any] = {"at": at, "settings": settings_of({"configurable": extras})}
            if is_open and kind in ("input", "update"):
                assert before is not None
                writer.end_turn("interrupted" if _has_work(before) else "completed")
            if kind == "input":
                writer.turn("input", saved.checkpoint["channel_values"].get(START), **turn)
                is_open = True
            elif kind == "update":
                empty = CheckpointTuple(saved.config, empty_checkpoint(), {"step": -1})
                edit = read_edit(self._saver, before or empty, saved)
                self._new_messages([change[1] for change in edit["values"].values()])
                writer.turn("edit", edit, at=at)
                writer.end_turn()
                is_open = False
            tasks = self._tasks(saved, after)
            if command := _command(saved):
                if is_open and not any(task.answers for task in tasks):
                    writer.end_turn()
                self._new_messages([command.update])
                if not any(task.answers for task in tasks):
                    writer.turn("resume", command, **turn)
                    is_open, command = True, None
            if tasks and not is_open:
                writer.turn("continue", None, **turn)
                is_open = True
            if tasks:
                is_open = self._write_superstep(saved, tasks, command, turn)
        if is_open and not state.next:
            writer.end_turn()

    def _write_superstep(
        self, saved: CheckpointTuple, tasks: list[_Task], command: Command[Any] | None, turn: dict[str, Any]
    ) -> bool:
        """Write one superstep's tasks, with the resumes that they waited for. False if that ended the turn."""
        writer, superstep = self.writer, saved.metadata["step"] + 1
        resumes = {task.id: list(self._resumes(task)) for task in tasks}
        for round in itertools.count():
            answers = {}
            for task in (task for task in tasks if round <= len(resumes[task.id])):
                if round == len(resumes[task.id]):
                    self._write_step(task, superstep, None, 0)
                    continue
                id, question, answers[id] = resumes[task.id][round]
                step = writer.step(task.node, superstep=superstep, indices=task.indices)
                writer.end_step(step, None, questions={id: question})
            if not answers:
                break
            writer.end_turn("interrupted")
            writer.turn("resume", (command if round == 0 else None) or Command(), answers=answers, **turn)  # type: ignore[arg-type]
        unfinished = [task for task in tasks if not task.writes]
        if failed := next((task for task in unfinished if task.error), None):
            writer.end_turn("failed", _error(failed))
        elif unfinished:
            writer.end_turn("interrupted")
        return not unfinished

    def _resumes(self, task: _Task) -> Iterator[tuple[str, Any, Any]]:
        """An interrupt's id, question and answer. Only a task's last question is kept, so earlier ones are None."""
        inner = [
            resume
            for ns in self._inner.get(task.id, ())
            for saved in self.chain(ns)
            for each in _tasks_of(saved)
            for resume in self._resumes(each)
        ]
        yield from inner
        id, question = next(iter(task.questions.items()), (task.id, None))
        for position, answer in enumerate(() if inner else task.answers, 1):
            yield id, question if position == len(task.answers) and task.writes else None, answer

    def _write_step(self, task: _Task, superstep: int, outer: TreeStep | None, invocation: int) -> None:
        """Write one task as a step, with its subgraphs' steps and with its new messages as calls."""
        if task.node == START:
            self._new_messages([value for _, value in task.writes])
            return
        writer, place = self.writer, {"outer": outer, "invocation": invocation}
        step = writer.step(task.node, superstep=superstep, indices=task.indices, **place)  # type: ignore[arg-type]
        runs_tools = self._runs_tools(step.path)
        for number, ns in enumerate(() if runs_tools else self._inner.get(task.id, ())):
            chain = self.chain(ns)
            for saved, after in zip(chain, [*chain[1:], None], strict=True):
                for each in self._tasks(saved, after):
                    self._write_step(each, saved.metadata["step"] + 1, step, number)
        messages = self._new_messages([value for name, value in task.writes if is_field(name)])
        # A `ToolNode` writes nothing of its own, so what it wrote beside one message is that tool's command.
        is_command = runs_tools and len(messages) == 1 and isinstance(task.update, dict) and len(task.update) > 1
        result: Any = Command(update=task.update) if is_command and isinstance(messages[0], ToolMessage) else None
        self._calls.write(writer, step, messages, result=result)
        if task.writes:
            writer.end_step(step, task.update)
        else:
            writer.end_step(step, None, error=_error(task), questions=None if task.error else task.questions)

    def _runs_tools(self, path: tuple[str, ...]) -> bool:
        """Whether the node at this path is a `ToolNode` in today's graph."""
        graph, node = self.graph, None
        for name in path:
            node = getattr(graph, "nodes", {}).get(name)
            graph = next(iter(getattr(node, "subgraphs", ())), None)
        return isinstance(getattr(node, "bound", None), ToolNode)

    def _new_messages(self, values: list[Any]) -> list[BaseMessage]:
        """The messages in these values that have not been met before."""
        found: list[BaseMessage] = []

        def note(message: BaseMessage) -> BaseMessage:
            if message.id not in self._seen:
                found.append(message)
            self._calls.note(message)
            self._seen.update([message.id] if message.id else ())
            return message

        for value in values:
            for part in value.values() if isinstance(value, dict) and "content" not in value else [value]:
                map_messages(part, note, loose=False)
        return found

    def _tasks(self, saved: CheckpointTuple, after: CheckpointTuple | None) -> list[_Task]:
        """The tasks that ran from a checkpoint, with their nodes' names, which writes do not carry."""
        is_abandoned = after and after.metadata["source"] != "loop" and self._children[saved.checkpoint["id"]] > 1
        tasks = [] if is_abandoned else _tasks_of(saved)
        if after and after.metadata["source"] != "loop":
            tasks = [task for task in tasks if task.writes or task.error or task.questions]
        ran = _nodes_run(saved, after) if after and after.metadata["source"] == "loop" else []
        if len(tasks) == len(ran) == 1:
            tasks[0].node, tasks[0].indices = ran[0]
        elif tasks:
            self._name_by_todays_graph(saved, tasks)
        return sorted(tasks, key=lambda task: (task.indices, task.node))

    def _name_by_todays_graph(self, saved: CheckpointTuple, tasks: list[_Task]) -> None:
        """Name tasks by their ids, which today's graph works out again if it still has their nodes."""
        place = saved.config["configurable"]
        try:
            config = address(place["thread_id"], place["checkpoint_id"], place["checkpoint_ns"])
            known = {each.id: each for each in self.graph.get_state(config).tasks}
        except ValueError:  # A subgraph that today's graph does not show.
            known = {}
        for task in tasks:
            if found := known.get(task.id):
                task.node, task.indices = found.name, tuple(task_indices(found.path))
        if sum(task.node == UNKNOWN_NODE and _has_reply(task) for task in tasks) > 1:
            raise NotRecordedError(
                f"Parallel tasks of superstep {saved.metadata['step'] + 1} wrote answers, and today's graph has no "
                "such nodes, so it is not known whose each is. Import the thread with the code that made it."
            )


def _parent_id(saved: CheckpointTuple) -> str | None:
    return saved.parent_config["configurable"]["checkpoint_id"] if saved.parent_config else None


def _tasks_of(saved: CheckpointTuple) -> list[_Task]:
    """A checkpoint's pending writes, gathered by task. Their nodes are not known yet."""
    tasks: dict[str, _Task] = {}
    for id, channel, value in saved.pending_writes or ():
        task = tasks.setdefault(id, _Task(id))
        if channel == INTERRUPT:
            task.questions = {each.id: each.value for each in (value if isinstance(value, list | tuple) else [value])}
        elif channel == RESUME:
            task.answers = value if isinstance(value, list) else [value]
        elif channel == ERROR:
            task.error = value
        else:
            task.writes.append((channel, value))
    return [task for id, task in tasks.items() if id != NULL_TASK_ID]


def _command(saved: CheckpointTuple) -> Command[Any] | None:
    """The update and the route of a `Command` that was given as input here."""
    writes = [(channel, value) for id, channel, value in saved.pending_writes or () if id == NULL_TASK_ID]
    update = {channel: value for channel, value in writes if is_field(channel)}
    goto = [v if c == TASKS else c.removeprefix(_GOTO) for c, v in writes if c == TASKS or c.startswith(_GOTO)]
    return Command(update=update or None, goto=goto or ()) if update or goto else None


def _nodes_run(saved: CheckpointTuple, after: CheckpointTuple) -> list[tuple[str, tuple[int, ...]]]:
    """The node and indices of each task that ran between two checkpoints."""
    then, now = saved.checkpoint["versions_seen"], after.checkpoint["versions_seen"]
    pulled = [node for node in now if node != INTERRUPT and now[node] and now[node] != then.get(node)]
    sent = saved.checkpoint["channel_values"].get(TASKS) or ()
    return [*((node, ()) for node in pulled), *((send.node, (n,)) for n, send in enumerate(sent))]


def _has_work(saved: CheckpointTuple) -> bool:
    """Whether a node was due to run from this checkpoint."""
    return any(
        name.startswith(_GOTO) or (name == TASKS and due) for name, due in saved.checkpoint["channel_values"].items()
    )


def _has_reply(task: _Task) -> bool:
    """Whether the task wrote an assistant's message."""
    written = (item for _, value in task.writes for item in (value if isinstance(value, list) else [value]))
    return any(getattr(item, "type", None) == "ai" for item in written)


def _error(task: _Task) -> list[Any]:
    return described_error(task.error if isinstance(task.error, str) else repr(task.error)) if task.error else []
