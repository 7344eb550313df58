"""From options to the things that they name: the database, the graph on it, and runs."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_multiverse import listing
from langgraph_multiverse.cli.options import GraphFlags
from langgraph_multiverse.cli.running import load_quickly
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views.wording import command_line
from langgraph_multiverse.errors import NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.interventions.binding import step_index
from langgraph_multiverse.journal.state import address
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.advised import restored
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.targets import Targetable
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import InertSerializer
from langgraph_multiverse.values.hashing import plain

if TYPE_CHECKING:
    from langgraph_multiverse.multiverse import Multiverse
    from langgraph_multiverse.records.repair import Repair

KEY_SETTING = "LANGGRAPH_AES_KEY"


def required_db(db: str | None) -> str:
    """The database's location. It raises if none was given."""
    if not db:
        raise UsageError("Name the database with --db PATH, or set MULTIVERSE_DB.")
    return db


def with_encryption(serde: SerializerProtocol | None) -> SerializerProtocol | None:
    """The serializer, encrypted if LangGraph's key is set."""
    if not os.environ.get(KEY_SETTING) or isinstance(serde, EncryptedSerializer):
        return serde
    try:
        return EncryptedSerializer.from_pycryptodome_aes(serde=serde or JsonPlusSerializer())
    except (ImportError, ValueError) as error:
        raise UsageError(f"{KEY_SETTING} is set, but cannot be used: {error}") from error


def hold_open(terminal: Terminal, saver: MultiverseSaver, db: str | None) -> MultiverseSaver:
    """Keep a saver open until the command ends, and have suggested commands name its database."""
    terminal.db_flag = () if db and db == os.environ.get("MULTIVERSE_DB") else ("--db", saver.store.location)
    return terminal.cleanup.enter_context(saver)


def open_reader(terminal: Terminal, db: str | None, *, create: bool = False) -> Reader:
    """The database of `--db`, with no graph."""
    reader = Reader.open(required_db(db), serde=with_encryption(InertSerializer()), create=create)
    hold_open(terminal, reader.saver, db)
    return reader


def open_multiverse(
    terminal: Terminal, program: GraphFlags, *, commit: str | None = None, create: bool = False
) -> "Multiverse":
    """The user's graph on the saver of --db. Without --db, on its own saver if that is one of ours.

    With `commit`, it is the graph as it was at that git reference.
    """
    load_quickly("langgraph_multiverse.multiverse")
    from langgraph_multiverse.cli.graphs import NamedGraph
    from langgraph_multiverse.cli.parsing import stored_model, value_or_object
    from langgraph_multiverse.compat.graphs import copy_graph
    from langgraph_multiverse.multiverse import Multiverse

    if program.server and not program.server.lower().startswith(("http://", "https://")):
        raise UsageError(f"--server takes a URL, such as http://127.0.0.1:2024, not {program.server!r}.")
    named = NamedGraph(program.graph, terminal.cleanup, commit)
    # A project's env file is read only with its graph.
    db = program.db or os.environ.get("MULTIVERSE_DB")
    if create and db and named.takes_config:
        open_reader(terminal, db, create=True)
    found: Any = named.build({"configurable": _latest_configurable(db) if db and named.takes_config else {}})
    settings: dict[str, Any] = {}
    if isinstance(found, Multiverse):
        found, settings = found.engine.graph, found.engine.settings()
    if program.context is not None:
        settings["context"] = value_or_object(program.context, "--context")
    if program.assistant:
        settings["assistant"] = stored_model(program.assistant, "--assistant")
    saver = found.checkpointer
    if db or not isinstance(saver, MultiverseSaver) or saver.store.location == ":memory:":
        saver = MultiverseSaver(required_db(db), serde=with_encryption(getattr(saver, "serde", None)), create=create)
    hold_open(terminal, saver, program.db)

    def on_saver(built: Any) -> Any:
        graph = built.engine.graph if isinstance(built, Multiverse) else built
        if program.server or (named.is_served and not graph.checkpointer):
            from langgraph_multiverse.adapters.server import local

            return local(graph, saver, program.server)
        return copy_graph(graph, checkpointer=saver)

    if named.takes_config:
        settings["factory"] = lambda config: on_saver(named.build(config))
    return Multiverse(on_saver(found), **settings)


def _latest_configurable(db: str) -> dict[str, Any]:
    """The latest run's `configurable`.

    A factory must be called once before any run is chosen, and may insist on its settings.
    """
    reader = Reader.open(db, serde=with_encryption(InertSerializer()))
    with reader.saver, suppress(NotRecordedError, NotFoundError):
        for thread in reader.saver.store.threads(roots_only=True, limit=1):
            return reader.run(thread.thread_id).configurable
    return {}


def open_either(terminal: Terminal, program: GraphFlags) -> Reader:
    """A `Multiverse` if `--graph` is given, and otherwise a `Reader`, which imports none of the user's code."""
    return open_multiverse(terminal, program) if program.graph else open_reader(terminal, program.db)


def run_or_branch(reader: Reader, name: str) -> Run | Branch:
    """A thread, a branch's id or name, `THREAD@CHECKPOINT`, or a trace: the first of these that exists."""
    store = reader.saver.store
    if store.thread(name):
        return reader.run(name)
    try:
        return reader.branch(name)
    except NotFoundError:
        thread_id, _, checkpoint_id = name.rpartition("@")
    return reader.run(address(thread_id, checkpoint_id) if checkpoint_id and store.thread(thread_id) else name)


def find_run(reader: Reader, name: str) -> Run:
    """The run that an argument names. A branch stands for its latest replay."""
    if isinstance(found := run_or_branch(reader, name), Run):
        return found
    if not (replays := reader.history.replays(found)):
        raise NotFoundError(
            f"Branch {found.name!r} has no run yet. Make one with `{command_line('replay', found.id)}`."
        )
    return reader.run(replays[-1].thread_id)


def base_of(reader: Reader, replay: Run) -> Run:
    """The run that a replay was made from, as it was then."""
    origin = reader.history.replay_of(replay.thread_id)
    assert origin is not None
    return reader.history.run(address(origin.base_thread_id, origin.base_checkpoint_id), origin.base_turn)


def find_step(run: Run, name: str | int) -> Step:
    """The step that an index or a hash names."""
    return run.steps[step_index(run, name)]


def find_inputs(run: Run, words: str) -> list[Targetable]:
    """The inputs that can be masked and hold these words, or have this id."""
    from langgraph_multiverse.analysis.inputs import maskable

    inputs = (each.target for each in maskable(run))
    if not (found := [each for each in inputs if words == each.id or words.casefold() in each.text.casefold()]):
        raise NotFoundError(f"No input of {run.thread_id!r} holds {words!r}. `multiverse targets` lists them.")
    return found


def find_fix(reader: Reader, run: Run) -> "Repair":
    """The latest fix that a repair of the run has stored."""
    from langgraph_multiverse.records.repair import Repair

    fixes = [found.data for found in listing.results(reader, run, "repair") if found.data["interventions"]]
    if not fixes:
        raise NotFoundError(
            f"No fix for {run.thread_id!r} is stored. Look for one with `{command_line('repair', run.thread_id)}`."
        )
    return Repair.model_validate(restored(fixes[-1]))


def state(reader: Reader, run: Run, step: Step, after: bool = False) -> Any:
    """The state before or after a step, as plain data. None where no checkpoint holds it."""
    try:
        return plain(reader.state(run, step, after=after))
    except NotRecordedError:
        return None
