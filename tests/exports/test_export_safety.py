"""What a file may not do to the process and the store that load it."""

import json
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.types import Command, interrupt
from ormsgpack import Ext

from langgraph_multiverse import (
    BlockedCallError,
    CorruptionError,
    InputPatch,
    LimitError,
    ModelConfigPatch,
    Multiverse,
    MultiverseError,
    MultiverseSaver,
    PolicyOverride,
    PromptClauseMask,
    Reader,
    UsageError,
)
from langgraph_multiverse.exports import bundle, file_format
from langgraph_multiverse.store.codec import nodes
from tests.support.fares import STUBS, Fares, refunds_the_fare
from tests.support.shapes import World

EXACT = PromptClauseMask(text="Always round up.")
BUILT = []


@dataclass
class Canary:
    note: str

    def __post_init__(self):
        BUILT.append(self.note)


class Opaque:
    """Only pickle takes it."""


class Loose(TypedDict):
    item: Any


class Typed(TypedDict):
    item: Canary


def passing_on(state, serde=None):
    world = World(MultiverseSaver(":memory:", serde=serde))
    return Multiverse(world.chain(("keep", lambda state: {"item": state["item"]}), state=state))


def exported(mv, item, path):
    mv.graph.invoke({"item": item}, {"configurable": {"thread_id": "t"}})
    mv.export("t", path)
    BUILT.clear()
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def test_a_class_outside_the_schemas_is_never_built(path):
    source, mv = passing_on(Typed), passing_on(Loose)
    run = mv.load(exported(source, Canary("x"), path))
    assert run.values == run.inputs == {"item": {"note": "x"}}
    assert mv.replay(run).root_hash == run.root_hash
    assert len(list(mv.graph.get_state_history({"configurable": {"thread_id": "t"}}))) == 3
    assert passing_on(Loose).load(mv.export(run, path), trusted=True).values == run.values
    assert BUILT == []


@pytest.mark.parametrize("how", ["schema", "listed", "trusted"])
def test_a_class_is_built_once_the_user_has_named_it(how, path):
    serde = JsonPlusSerializer(allowed_msgpack_modules=[Canary]) if how == "listed" else None
    mv = passing_on(Typed if how == "schema" else Loose, serde)
    run = mv.load(exported(passing_on(Loose), Canary("x"), path), trusted=how == "trusted")
    assert type(run.values["item"]) is Canary


def test_a_pickle_is_refused_unless_the_file_is_trusted(path):
    source, mv = (passing_on(Loose, JsonPlusSerializer(pickle_fallback=True)) for _ in range(2))
    exported(source, Opaque(), path)
    with pytest.raises(UsageError, match=r"'pickle'.*trusted=True"):
        mv.load(path)
    assert mv.saver.store.threads() == []
    assert type(mv.load(path, trusted=True).values["item"]) is Opaque


def loaded_branch(path, *interventions, policy=None, **options):
    source, target = Fares(), Fares()
    source.mv.fork(source.ask(), *interventions, name="b", policy=policy)
    target.mv.load(source.mv.export("t", path), **options)
    return target, target.mv.branch("b")


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize("inside", [False, True])
def test_live_tools_take_effect_only_when_given_again(inside, trusted, path):
    live = {"live_tools": ["refund"], "live_nodes": ["tools"]}
    overrides = [PolicyOverride(tool="refund", merge=live)] if inside else []
    target, branch = loaded_branch(path, EXACT, *overrides, policy=None if inside else live, trusted=trusted)
    with pytest.raises(BlockedCallError):
        target.mv.replay(target.mv.fork(branch))
    assert target.ran == [] and "live_" not in branch.model_dump_json()
    target.mv.replay(branch, policy={"live_tools": ["refund"]})
    assert target.ran == ["refund"]


@pytest.mark.parametrize(
    "payload",
    [
        {"value": "openai:gpt-4o"},
        {"merge": {"base_url": "http://127.0.0.1:9"}},
        {"value": {"temperature": 0, "openai_proxy": "http://127.0.0.1:9"}},
        {"ops": [{"op": "add", "path": "/base_url", "value": "http://127.0.0.1:9"}]},
    ],
)
def test_a_model_or_address_from_a_file_is_not_used(payload, path):
    target, branch = loaded_branch(path, ModelConfigPatch(**payload))
    with pytest.raises(UsageError, match="not loaded with trusted=True"):
        target.mv.replay(branch)
    assert target.model.live_calls == 0
    target.mv.load(path, trusted=True)
    assert target.mv.branch("b").interventions == (ModelConfigPatch(**payload),)


def test_sampling_settings_from_a_file_are_used(path):
    target, branch = loaded_branch(path, ModelConfigPatch(merge={"temperature": 0.25}))
    target.mv.replay(branch)
    assert target.model.requests[0].params["temperature"] == 0.25


def test_a_simulator_from_a_file_must_be_given_again(path):
    target, branch = loaded_branch(path, EXACT, policy={"simulator": "openai:gpt-4o"})
    with pytest.raises(UsageError, match=r"simulator \(openai:gpt-4o"):
        target.mv.replay(branch)


def test_an_address_in_a_turns_config_allows_no_live_call_until_it_is_given_again(path):
    source, target = Fares(), Fares()
    earlier = source.mv.export(source.ask(), path.with_name("earlier.json"))
    run = target.mv.load(source.mv.export(source.ask(base_url="http://127.0.0.1:9"), path))
    target.mv.load(earlier)
    branch = target.mv.fork(run, EXACT, policy=STUBS)
    assert target.mv.replay(run).trust.faithful
    for go_live in (lambda: target.mv.replay(branch), lambda: target.mv.attribute(run, refunds_the_fare)):
        with pytest.raises(UsageError, match=r"'base_url'.*trusted=True"):
            go_live()
    assert target.model.live_calls == 0
    agreed = Multiverse(target.graph.with_config(configurable={"base_url": "http://127.0.0.1:9"}))
    assert agreed.replay(branch).status == "completed"
    target.mv.load(path, trusted=True)
    assert target.mv.replay(branch).status == "completed"


@cache
def sample():
    fares = Fares()
    run = fares.ask(user="ada")
    fares.mv.replay(fares.mv.fork(run, EXACT, policy=STUBS))
    fares.mv.snapshot(run, name="end")
    return run, bundle.dumps(fares.mv.history, run)


def pointer(number):
    return Ext(nodes.BLOB, number.to_bytes(nodes.ADDRESS_BYTES))


def doubling(content):
    first = len(content["blobs"])
    content["blobs"] += [nodes.pack([pointer(first - 1 + step)] * 2) for step in range(60)]


def chained(content):
    first = len(content["blobs"])
    content["blobs"] += [nodes.pack([pointer(first - 1 + step)]) for step in range(400)]


def wrapped(tag):
    def change(content):
        data = nodes.pack([0])
        for _ in range(2000):
            data = b"\x91" + nodes.pack(Ext(nodes.OVERWRITE if tag is None else 0, data))
        content["blobs"].append(data if tag is None else nodes.tagged(tag, ["msgpack", data]))

    return change


def smuggled(content):
    """A checkpoint's value as plain bytes, which the store would decode although no check had."""
    row = next(row for row in content["threads"][0]["rows"] if row[0] == 0)
    fields = nodes.unpack(row[3], Ext)
    fields[-1][0] = nodes.tagged(nodes.OPAQUE, JsonPlusSerializer().dumps_typed(Canary("x")))
    row[3] = nodes.pack(fields)


def own_parent(content):
    branch = content["threads"][0]["branches"][0]
    branch["parent_branch_id"] = branch["id"]


@pytest.mark.parametrize(
    ("change", "error", "says"),
    [
        (doubling, LimitError, "512 MiB"),
        (chained, LimitError, "300 levels"),
        (wrapped(None), LimitError, "300 levels"),
        (wrapped(nodes.OPAQUE), LimitError, "300 levels"),
        (smuggled, CorruptionError, "damaged"),
        (own_parent, CorruptionError, "cycle"),
        (lambda content: content.update(root_hash="0" * 32), CorruptionError, "root hash"),
        (lambda content: content["blobs"].pop(), CorruptionError, "damaged"),
        (lambda content: content["threads"].reverse(), CorruptionError, "without its base run"),
        (lambda content: content["threads"][0]["branches"][0].update(base_run_id="x"), CorruptionError, "another's"),
    ],
)
def test_content_that_is_too_large_or_makes_no_sense_is_refused_before_anything_is_stored(change, error, says, path):
    change(content := file_format.decode(sample()[1]))
    path.write_bytes(file_format.encode(content, {}))
    reader = Reader.open(":memory:", create=True)
    with pytest.raises(error, match=says):
        reader.load(path)
    assert reader.saver.store.threads() == reader.audit() == []


@pytest.mark.parametrize("knows_its_rows", [False, True])
def test_a_file_cannot_claim_a_thread_of_the_store_as_its_replay(knows_its_rows, path):
    target = Fares()
    own = target.ask("a~b")
    content = file_format.decode(bundle.dumps(target.mv.history, own))
    theirs = file_format.decode(sample()[1])
    origin = {**theirs["threads"][1]["replay_of"], "thread_id": "a~b", "base_thread_id": "x", "inherited": 0}
    mine = content["threads"][0]
    claimed = {**mine, "replay_of": origin, "rows": mine["rows"] if knows_its_rows else []}
    content.update(thread_id="x", threads=[{**mine, "name": "x"}, claimed])
    path.write_bytes(file_format.encode(content, {}))
    with pytest.raises(UsageError, match="different thread 'a~b'"):
        target.mv.load(path)
    assert [(thread.thread_id, thread.owner) for thread in target.saver.store.threads()] == [("a~b", None)]


def test_a_loaded_record_that_trips_the_replay_is_blamed_but_the_users_own_error_is_not(path):
    world = World()
    graph = world.chain(("ask", lambda state: {"log": [interrupt(state["topic"])]}))
    mv, run = world.record(graph, {"topic": "first"}, Command(resume="yes"))
    other = Multiverse(graph.copy({"checkpointer": MultiverseSaver(":memory:")}))
    run = other.load(mv.export(run, path))
    with pytest.raises(ZeroDivisionError):
        other.replay(other.fork(run, InputPatch(pointer="/topic", value="other")), policy={"human": lambda _: 1 / 0})
    run.tree.turns[0].start = run.tree.turns[0].start._replace(tuples=[False, ["absent", [True]]])
    with pytest.raises(CorruptionError, match="came from a file"):
        other.replay(run)


def test_a_file_past_the_size_limits_is_refused_unread(path):
    reader = Reader.open(":memory:", create=True)
    path.write_text(json.dumps({**json.loads(sample()[1]), "size": 2**40}))
    with pytest.raises(LimitError, match="512 MiB"):
        reader.load(path)
    with path.open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(LimitError, match="256 MiB"):
        reader.load(path)


def test_the_deepest_value_that_a_store_takes_can_be_exported(path):
    item = "core"
    for _ in range(nodes.MAX_NESTING - 5):
        item = [item]
    assert passing_on(Loose).load(exported(passing_on(Loose), item, path)).values == {"item": item}


def loads_whole_or_not_at_all(data):
    reader = Reader.open(":memory:", create=True)
    with reader.saver:
        try:
            run = bundle.loads(reader.history, data)
        except MultiverseError:
            assert reader.saver.store.threads() == []
        else:
            assert run.root_hash == sample()[0].root_hash
            assert reader.saver.store.verify().ok


splices = st.tuples(st.integers(0, 2**24), st.integers(0, 3), st.binary(max_size=3))


def spliced(data, splice):
    at = splice[0] * 7919 % len(data)
    return data[:at] + splice[2] + data[at + splice[1] :]


@settings(max_examples=100)
@given(splices)
def test_a_damaged_file_loads_whole_or_not_at_all(splice):
    loads_whole_or_not_at_all(spliced(sample()[1], splice))


@settings(max_examples=150)
@given(st.integers(0, 2**16), splices)
def test_damage_under_a_right_checksum_loads_whole_or_not_at_all(which, splice):
    content = file_format.decode(sample()[1])
    places = [(content["blobs"], position) for position in range(len(content["blobs"]))]
    places += [(row, 3) for thread in content["threads"] for row in thread["rows"]]
    holder, position = places[which % len(places)]
    holder[position] = spliced(holder[position], splice)
    loads_whole_or_not_at_all(file_format.encode(content, {}))
