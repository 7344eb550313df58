"""A run travels to any other store with its branches and replays, and replays there."""

import codecs
import json

import pytest

from langgraph_multiverse import (
    CheckpointResume,
    CorruptionError,
    FormatVersionError,
    Multiverse,
    MultiverseSaver,
    NotFoundError,
    PromptClauseMask,
    Reader,
    ToolResultSubstitution,
    UsageError,
    plain,
)
from tests.support.fares import STUBS, Fares
from tests.support.savers import encrypted, location  # noqa: F401
from tests.support.shapes import SHAPES, World, assert_reproduces, record_shape

CHEAP = ToolResultSubstitution(tool="get_fare", value="120 USD")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def family(mv, run):
    return mv.branches(run), [(r, r.branch_id, r.trust, r.values) for r in mv.replays(run)]


@pytest.mark.parametrize("name", SHAPES)
def test_a_run_of_any_shape_replays_in_another_store(name, path):
    _, mv, run = record_shape(name)
    # These two keep a class in a field that no schema describes.
    untyped = name in ("effects", "direct_calls_in_nodes_and_routers")
    world = World()
    other = Multiverse(SHAPES[name](world)[0])
    loaded = other.load(mv.export(run, path), trusted=untyped)
    assert (loaded, plain(loaded.values)) == (run, plain(run.values))
    world.live.clear()
    assert_reproduces(other.replay(loaded), run)
    assert world.live == []


@pytest.mark.parametrize("keys", [(None, b"b" * 16), (b"a" * 16, None)])
def test_branches_snapshots_and_replays_travel_between_any_stores(location, keys, path, tmp_path):  # noqa: F811
    serdes = [key and encrypted(key) for key in keys]
    places = [location, tmp_path / "other.db"][:: 1 if keys[0] else -1]
    source, target = (Fares(place, serde=serde) for place, serde in zip(places, serdes, strict=True))
    run = source.ask()
    branch = source.mv.fork(run, CHEAP, name="cheap", policy=STUBS)
    child = source.mv.fork(branch, PromptClauseMask(text="Always round up."), name="exact")
    deepest = source.mv.replay(source.mv.replay(child))
    source.mv.snapshot(run, at=3, name="before refund")

    loaded = target.mv.load(source.mv.export(run, path))

    assert family(target.mv, loaded) == family(source.mv, run)
    assert target.mv.run(deepest.thread_id) == deepest
    assert target.mv.replay(target.mv.branch("exact")).values["messages"][-1].text == "Refunded 120 USD."
    assert target.mv.fork(loaded, CheckpointResume(snapshot="before refund")).step == 3
    assert (target.ran, target.saver.store.verify().problems) == ([], [])
    assert "load" in [entry["action"] for entry in target.mv.audit(loaded)]
    assert len(target.ask().steps) == 2 * len(run.steps)
    target.saver.delete_thread("t")
    assert target.saver.store.threads() == []
    assert target.mv.load(path) == run


def test_an_agents_response_format_is_one_of_its_schemas(path):
    _, mv, run = record_shape("structured_output")
    loaded = Multiverse(SHAPES["structured_output"](World())[0]).load(mv.export(run, path))
    assert loaded.values["structured_response"] == run.values["structured_response"]


def test_a_replay_is_exported_with_the_runs_that_it_stands_on(path):
    fares = Fares()
    run, other = fares.ask("t"), fares.ask("other")
    fares.ask("unrelated")
    fares.mv.snapshot(other, at=3, name="elsewhere")
    replay = fares.mv.replay(fares.mv.fork(run, CheckpointResume(snapshot="elsewhere")))
    for exported in (replay, run):
        target = Fares()
        assert target.mv.load(fares.mv.export(exported, path)) == exported
        assert {thread.thread_id for thread in target.saver.store.threads()} == {"t", "other", replay.thread_id}
        assert target.mv.replay(replay.thread_id).trust.faithful


def test_an_earlier_state_of_a_thread_loads_as_it_was(path):
    fares = Fares()
    first, _ = fares.ask(), fares.ask()
    assert Fares().mv.load(fares.mv.export(first, path)) == first


def test_loading_twice_or_into_the_source_changes_nothing(path):
    source, target = Fares(), Fares()
    run = source.ask()
    source.mv.replay(source.mv.fork(run, CHEAP, policy={"live_tools": ["refund"]}))
    target.mv.load(source.mv.export(run, path))
    for fares in (source, target):
        longer = fares.ask()
        before = family(fares.mv, run), fares.saver.store.verify().checkpoints
        assert fares.mv.load(path) == run
        assert (family(fares.mv, run), fares.saver.store.verify().checkpoints) == before
        assert fares.mv.run("t") == longer
    assert source.saver.store.documents("branch")[0]["policy"] == {"live_tools": ["refund"]}


def test_a_later_export_extends_a_loaded_thread(path):
    source, target = Fares(), Fares()
    target.mv.load(source.mv.export(source.ask(), path))
    longer = source.ask()
    assert target.mv.load(source.mv.export(longer, path)) == longer == target.mv.run("t")


def test_a_file_never_adds_to_a_thread_that_was_recorded_here(path):
    home, away = Fares(), Fares()
    run = home.ask()
    away.mv.load(home.mv.export(run, path))
    with pytest.raises(UsageError, match="different thread 't'"):
        home.mv.load(away.mv.export(away.ask(), path))
    assert home.mv.run("t") == run


def test_a_different_thread_of_the_same_id_is_left_alone(location, path):  # noqa: F811
    source, target = Fares(), Fares(location)
    run, own = source.ask(), target.ask()
    source.mv.replay(source.mv.fork(run, CHEAP))
    with pytest.raises(UsageError, match="already has a different thread 't'"):
        target.mv.load(source.mv.export(run, path))
    assert (target.mv.run("t"), target.mv.branches(own), len(target.saver.store.threads())) == (own, [], 1)


def test_a_database_is_exported_and_loaded_without_its_graph(path, tmp_path):
    _, _, run = record_shape("pydantic_state", saver=MultiverseSaver(tmp_path / "a.db"))
    Reader.open(tmp_path / "b.db", create=True).load(Reader.open(tmp_path / "a.db").export("t", path))
    mv = Multiverse(SHAPES["pydantic_state"](World(MultiverseSaver(tmp_path / "b.db")))[0])
    assert mv.run("t").values == run.values
    assert_reproduces(mv.replay("t"), run)


def test_the_file_grows_with_the_conversation_and_not_with_its_square(path):
    fares, sizes = Fares(), []
    for turn in range(1, 21):
        run = fares.ask(text=f"Refund trip {turn} to Paris")
        if turn in (5, 20):
            sizes.append(json.loads(fares.mv.export(run, path).read_text())["size"])
    assert sizes[1] < 4.4 * sizes[0]


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: json.dumps(json.loads(data), indent="\t", sort_keys=True, ensure_ascii=False).encode(),
    ],
)
def test_a_file_that_git_or_an_editor_has_saved_again_still_loads(saved, path):
    fares = Fares()
    run = fares.ask("café")
    path.write_bytes(saved(fares.mv.export(run, path).read_bytes()))
    assert Fares().mv.load(path) == run


@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        (lambda file: {**file, "version": 3}, FormatVersionError, "Upgrade"),
        (lambda file: {**file, "sha256": "0" * 64}, CorruptionError, "does not match its hash"),
        (lambda file: {**file, "content": [file["content"][0][:-8]]}, CorruptionError, "does not match its hash"),
        (lambda file: {**file, "content": None}, CorruptionError, "content"),
        (lambda file: {"name": "something else"}, UsageError, "not an export"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_reason(change, error, says, path):
    fares, target = Fares(), Fares()
    path.write_text(json.dumps(change(json.loads(fares.mv.export(fares.ask(), path).read_text()))))
    with pytest.raises(error, match=f"run.json.*{says}"):
        target.mv.load(path)
    assert target.saver.store.threads() == []


def test_paths_that_cannot_be_used_are_refused(tmp_path):
    fares = Fares(tmp_path / "runs.db")
    run = fares.ask()
    with pytest.raises(NotFoundError, match=r"absent\.json"):
        fares.mv.load(tmp_path / "absent.json")
    with pytest.raises(UsageError, match="is a database"):
        fares.mv.export(run, tmp_path / "runs.db")
    with pytest.raises(UsageError, match="is a database"):
        run.to_html(tmp_path / "runs.db")
    (tmp_path / "folder").mkdir()
    with pytest.raises(UsageError, match="Cannot write"):
        fares.mv.export(run, tmp_path / "folder")
    assert not list(tmp_path.glob(".*"))
