"""Reading runs, branches and snapshots from a store. None of it needs the graph."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Send, StateSnapshot

from langgraph_multiverse.compat.graphs import SENDS
from langgraph_multiverse.errors import NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.interventions.binding import step_index
from langgraph_multiverse.journal import tracing
from langgraph_multiverse.journal.entries import CallEntry, Entry, TurnStart
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.state import address, snapshot_of, state_of
from langgraph_multiverse.journal.timeline import Timeline
from langgraph_multiverse.journal.tree import Checkpoints, RunTree, TreeStep, Turn
from langgraph_multiverse.journal.under_way import UNDER_WAY, as_running
from langgraph_multiverse.records.base import Record, nearest
from langgraph_multiverse.records.branch import Branch, Snapshot
from langgraph_multiverse.records.origin import Origin
from langgraph_multiverse.records.run import Run, Status, Step, Trust
from langgraph_multiverse.records.summary import RunSummary
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.values.hashing import add_aliases

if TYPE_CHECKING:  # Reading a database has no use for the graph runtime.
    from langgraph.pregel import Pregel

REPLAY_MARK = "~"
"""Stands in a replay's thread id, between its real run's and a random part."""
ALIASES = "aliases"
"""The kind of document that says which hashes those of a loaded thread stand for."""
ORIGIN = "origin"
REBASE = "rebase"
"""The kinds of document that say what a thread was made from, and which threads were rebased from it."""
RunLike = Run | RunSummary | str | int | UUID | Mapping[str, Any] | StateSnapshot
"""The ways in which a caller may name a run."""
HOW_TO_RECORD = (
    "Run the graph through mv.graph, or pass {'callbacks': [MultiverseCallbackHandler(saver)]} in its config."
)
NO_SUCH_TRACE = (
    " Nor is it the LangSmith trace of a turn recorded here. Give the id or URL of the whole trace, "
    "or a step's URL that has the trace's id in it."
)


class ReplayOf(Record):
    """What a replay's thread is a replay of."""

    thread_id: str
    base_thread_id: str
    base_checkpoint_id: str | None
    base_turn: str
    branch_id: str | None = None
    inherited: int = 0
    """How many of the base run's entries it begins with. They are referred to, not copied."""
    trust: Trust | None = None
    status: Status | None = None
    """These two are set when it ends. Release 0.1.0 stored no status."""


def last_turn(run: Run) -> str:
    """The token of a run's last invocation. With its checkpoint, it pins the run as it is now."""
    token: bytes = run.tree.turns[-1].starts[-1].turn
    return token.hex()


def as_recorded(entry: Entry) -> Entry:
    """An entry as it stands in a replay that did not have to make it again."""
    if type(entry) is CallEntry and entry.source != "recorded":
        return entry._replace(source="recorded")
    if type(entry) is TurnStart and entry.answers:
        return entry._replace(answers=[[*answer[:3], "recorded"] for answer in entry.answers])
    return entry


class History:
    """The runs of one store. Given their graph, it reads states with that graph's own channels and reducers.

    A thread goes on growing and may fork by time travel, so a run is a thread up to one checkpoint and turn. Each read
    builds it anew from the journal. A replay's thread holds only the entries that it made itself, and the earlier ones
    are read from its base run.
    """

    def __init__(self, saver: MultiverseSaver, graph: "Pregel[Any] | None" = None) -> None:
        self.graph = graph
        self.schema = getattr(getattr(graph, "builder", None), "state_schema", None)
        self.saver = saver
        self.store = saver.store
        self.in_process: dict[str, Branch] = {}
        """Branches that hold functions or models, which the store has only the names of."""

    def specs_at(self, path: tuple[str, ...]) -> Mapping[str, Any] | None:
        """The channels of the graph or subgraph that these nodes lead to, where they are known."""
        graph: object = self.graph
        for name in path:
            subgraphs = getattr(getattr(graph, "nodes", {}).get(name), "subgraphs", [])
            graph = subgraphs[0] if len(subgraphs) == 1 else None
        channels: Mapping[str, Any] | None = getattr(graph, "channels", None)
        return channels

    def run(self, given: RunLike, turn: str | None = None) -> Run:
        """The run that a caller names, up to `turn` if that is given.

        One that is under way has the status `running`.
        """
        if isinstance(given, Run):
            return given if given.tree is not None else self.run(address(given.thread_id, given.checkpoint_id))
        thread_id, checkpoint_id = _coordinates(given)
        run = self.stored_run(thread_id, checkpoint_id, turn)
        if checkpoint_id or turn or run.status == "completed" or run.thread_id != thread_id:
            return run
        if not self.store.is_running(thread_id):
            if run.tree.turns[-1].end:
                return run
            # What looks like a crash may be a turn that has ended since it was read.
            run = self.stored_run(thread_id)
            if run.tree.turns[-1].end or not self.store.is_running(thread_id):
                return run
        return as_running(run, self.store.document(UNDER_WAY, thread_id))

    def stored_run(self, thread_id: str, checkpoint_id: str | None = None, turn: str | None = None) -> Run:
        """A run as the store has it, where one that is under way looks like one that crashed."""
        timeline = Timeline(self.saver, thread_id, checkpoint_id)
        origin = self.replay_of(thread_id)
        add_aliases(self.aliases(thread_id))
        checkpoints: Checkpoints = {}
        entries = self._entries(timeline, origin, turn, checkpoints)
        if not entries and not timeline.chain:
            if traced := self.traced(thread_id):
                return traced[0]
            recent = [thread.thread_id for thread in self.store.threads(limit=200)]
            raise NotFoundError(
                f"There is no thread {thread_id!r} in {self.store.location}. {nearest(thread_id, recent)} "
                f"`multiverse runs` lists them all.{NO_SUCH_TRACE if tracing.ids_in(thread_id) else ''}"
            )
        if not entries:
            raise NotRecordedError(
                f"Thread {thread_id!r} has checkpoints, but no recorded steps or calls. {HOW_TO_RECORD}"
            )
        tree = RunTree(entries)
        tree.gaps.extend(timeline.gaps)
        tree.checkpoints = checkpoints
        # Only without an id does LangGraph apply the writes of a superstep that did not finish.
        latest = next((header.id for header in reversed(timeline.headers) if not header.ns), None)
        values = self.final_values(thread_id, None if turn and checkpoint_id == latest else checkpoint_id)
        lineage = origin.model_dump(include={"base_thread_id", "branch_id"}) if origin else {}
        run = build_run(tree, thread_id, lambda: values, checkpoint_id=timeline.checkpoint_id, **lineage)
        return run.with_trust(origin.trust) if origin else run.with_origin(self.origin(thread_id))

    def traced(self, reference: str) -> tuple[Run, Step | None] | None:
        """The run and step behind a LangSmith trace's id or URL."""
        ids = tracing.ids_in(reference)
        thread_id = tracing.thread_of(self.store, ids)
        if thread_id is None or not self.store.lineage(thread_id):
            return None
        run = self.run(thread_id)
        if tracing.step_of(run, ids) is None and (end := tracing.end_of(self.store, thread_id, ids)):
            run = self.run(address(thread_id, end[0]), end[1])  # Time travel has left that turn behind.
        step = tracing.step_of(run, ids)
        return (run, step) if step or thread_id in ids else None

    def _entries(
        self, timeline: Timeline, origin: ReplayOf | None, turn: str | None, checkpoints: Checkpoints
    ) -> list[Entry]:
        """The entries on a timeline, after those that a replay inherits. It fills in `checkpoints` on the way."""
        own = timeline.entries(turn)
        timeline.add_checkpoints(checkpoints)
        if origin is None or not origin.inherited:
            return own
        base = Timeline(self.saver, origin.base_thread_id, origin.base_checkpoint_id)
        inherited = self._entries(base, self.replay_of(base.thread_id), origin.base_turn, checkpoints)
        return [*map(as_recorded, inherited[: origin.inherited]), *own]

    def final_values(self, thread_id: str, checkpoint_id: str | None) -> Any:
        """The state at a checkpoint, or at the thread's end."""
        if self.graph is not None:
            return snapshot_of(self.graph, thread_id, checkpoint_id).values
        saved = self.saver.get_tuple(address(thread_id, checkpoint_id))
        return state_of(self.saver, saved, None) if saved else {}

    def aliases(self, thread_id: str) -> dict[str, str]:
        """What a thread's hashes stand for, if it or the run that it replays came from an export with stand-ins."""
        kept = (self.store.document(ALIASES, thread) for thread in self.ancestry(thread_id))
        return {new: old for aliases in kept if aliases for new, old in aliases.items()}

    def replay_of(self, thread_id: str) -> ReplayOf | None:
        """What a thread is a replay of. None for a real one."""
        found = self.store.document("replay", thread_id) if REPLAY_MARK in thread_id else None
        return ReplayOf.model_validate(found) if found else None

    def origin(self, thread_id: str) -> Origin | None:
        """What a thread was imported or rebased from, if it was."""
        found = self.store.document(ORIGIN, thread_id)
        return Origin.model_validate(found) if found else None

    def ancestry(self, thread_id: str) -> list[str]:
        """The thread, the one it is a replay of, and so on back to a real one."""
        threads = [thread_id]
        while (origin := self.replay_of(threads[-1])) and origin.base_thread_id not in threads:
            threads.append(origin.base_thread_id)
        return threads

    def checkpoint(self, run: Run, checkpoint_id: str) -> CheckpointTuple | None:
        """A checkpoint of the run's thread, or of one that it is a replay of."""
        found = (self.saver.get_tuple(address(thread, checkpoint_id)) for thread in self.ancestry(run.thread_id))
        return next(filter(None, found), None)

    def checkpoints(self, run: Run) -> Checkpoints:
        """Where each of a run's checkpoints is stored, by its id and by its namespace and superstep."""
        tree: RunTree = run.tree
        if tree.checkpoints is None:  # A replay that has just ended was not read from the store.
            is_stored = run.checkpoint_id is not None
            tree.checkpoints = self.run(address(run.thread_id, run.checkpoint_id)).tree.checkpoints if is_stored else {}
        return tree.checkpoints or {}

    def locate(self, run: Run, part: Turn | TreeStep) -> tuple[str, str, str] | None:
        """The thread, checkpoint id and namespace of the state before a step, if a checkpoint holds it."""
        places = self.checkpoints(run)
        if isinstance(part, Turn):
            return places.get(part.start.checkpoint_id)
        return places.get((part.start.ns, part.start.superstep - 1))

    def state_before(self, run: Run, part: Turn | TreeStep, *, guess: bool = False) -> Any:
        """The state that a step or turn began with. None where no checkpoint holds it, as under `durability="exit"`."""
        if isinstance(part, Turn) and part.start.checkpoint_id is None:
            return {}
        return self._state_at(self.locate(run, part), () if isinstance(part, Turn) else part.path[:-1], guess)

    def state_after(self, run: Run, part: Turn | TreeStep) -> Any:
        """The state once the step, and those parallel to it, have written."""
        if isinstance(part, TreeStep) and part.status != "completed":
            return self.state_before(run, part)
        if isinstance(part, TreeStep):
            return self._state_at(self.checkpoints(run).get((part.start.ns, part.start.superstep)), part.path[:-1])
        turns = run.tree.turns
        following = next((step for step in part.root.walk() if step.is_shown), None)
        if following is None and part is turns[-1]:
            return run.values
        return self.state_before(run, following or turns[part.position + 1])

    def _state_at(self, place: tuple[str, str, str] | None, path: tuple[str, ...], guess: bool = False) -> Any:
        saved = self.saver.get_tuple(address(*place)) if place else None
        return state_of(self.saver, saved, self.specs_at(path), guess=guess) if saved else None

    def send_to(self, run: Run, step: Step) -> Send | None:
        """The `Send` that began a step, if one did and a checkpoint holds it. Its `arg` is the step's input."""
        part = self.part(run, step)
        if isinstance(part, Turn) or part.is_task or not part.start.indices or not (place := self.locate(run, part)):
            return None
        saved, position = self.saver.get_tuple(address(*place)), part.start.indices[0]
        sends = saved.checkpoint["channel_values"].get(SENDS, ()) if saved else ()
        return next((send for send in sends[position : position + 1] if getattr(send, "node", None) == step.node), None)

    def part(self, run: Run, step: Step | int | str) -> Turn | TreeStep:
        """The tree's node for one of a run's steps. An input, a resume or an edit is a turn."""
        index = step.index if isinstance(step, Step) else step_index(run, step)
        tree: RunTree = run.tree
        return tree.by_index.get(index) or tree.turn_at(index)

    def branch(self, given: Branch | str, thread_id: str | None = None) -> Branch:
        """A branch by its id, or by its name."""
        if isinstance(given, Branch):
            return given
        if found := self.store.document("branch", given):
            return self._branch(found)
        stored = self.store.documents("branch", thread_id)
        named = [data for data in stored if data["name"] == given]
        if len(named) > 1:
            raise UsageError(
                f"{len(named)} branches are named {given!r}. Give an id: {', '.join(d['id'] for d in named[:5])}."
            )
        if not named:
            raise NotFoundError(f"There is no branch {given!r}. {nearest(given, [data['name'] for data in stored])}")
        return self._branch(named[0])

    def branches(self, run: RunLike) -> list[Branch]:
        """The branches of a run."""
        return [self._branch(data) for data in self.store.documents("branch", self.thread_id_of(run))]

    def _branch(self, data: dict[str, Any]) -> Branch:
        return self.in_process.get(data["id"]) or Branch.model_validate(data)

    def replays(self, of: Branch | RunLike) -> list[ReplayOf]:
        """The replays of a branch; or of a run, its branches' included."""
        if isinstance(of, Branch):
            base = of.resumes.thread_id if of.resumes else of.base_run_id
            return [origin for origin in self.replays(base) if origin.branch_id == of.id]
        threads = sorted(self.store.threads(owner=self.thread_id_of(of), limit=None), key=lambda t: t.created)
        return [origin for thread in threads if (origin := self.replay_of(thread.thread_id))]

    def thread_id_of(self, run: RunLike) -> str:
        """The thread that a caller names. The run is read only if the name is no thread's, but may be a trace's."""
        thread_id = run.thread_id if isinstance(run, Run) else _coordinates(run)[0]
        return thread_id if self.store.thread(thread_id) else self.run(thread_id).thread_id

    def base_of(self, branch: Branch) -> Run:
        """The run that a branch goes on from, as it was when the branch was made."""
        point = branch.resumes or branch
        thread_id = branch.resumes.thread_id if branch.resumes else branch.base_run_id
        return self.run(address(thread_id, point.base_checkpoint_id), point.base_turn)

    def find_snapshot(self, name: str, thread_id: str) -> Snapshot:
        """The snapshot with this name: the given thread's if it has one, or else the only one."""
        stored = [Snapshot.model_validate(data) for data in self.store.documents("snapshot")]
        named = [snapshot for snapshot in stored if snapshot.name == name]
        chosen = [snapshot for snapshot in named if snapshot.thread_id == thread_id] or named
        if not chosen:
            raise NotFoundError(f"There is no snapshot {name!r}. {nearest(name, [s.name for s in stored])}")
        if len(chosen) > 1:
            threads = ", ".join(snapshot.thread_id for snapshot in chosen[:5])
            raise UsageError(f"Several runs have a snapshot {name!r} ({threads}). Give the one you mean its own name.")
        return chosen[0]


def _coordinates(given: RunLike) -> tuple[str, str | None]:
    """The thread id, and the checkpoint id if there is one, in what a caller gave."""
    if isinstance(given, StateSnapshot):
        given = given.config
    if isinstance(given, RunSummary):
        given = given.thread_id
    if isinstance(given, str | int | UUID):
        return str(given), None
    place = given.get("configurable", given) if isinstance(given, Mapping) else {}
    if place.get("thread_id") is None:
        raise UsageError(
            f"Expected a Run, a thread id or a config with configurable.thread_id, and got {type(given).__name__}."
        )
    return str(place["thread_id"]), place.get("checkpoint_id")
