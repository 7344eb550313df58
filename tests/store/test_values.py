"""Values come back as LangGraph's serializer returns them, and each is stored once."""

import copy
import enum
import json
import math
import pickle
import sys
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import numpy
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.store.base import Item
from langgraph.types import Command, Interrupt, Overwrite, Send
from pydantic import BaseModel

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.errors import LimitError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import InertSerializer
from langgraph_multiverse.store.codec import freezing, ids, nodes
from tests.support.savers import noise, put, stored_bytes, thread, values_at

SERDE = JsonPlusSerializer(allowed_msgpack_modules=True)


class Colour(enum.Enum):
    RED = "red"


class Fare(BaseModel):
    amount: int


@dataclass
class Seat:
    row: int


class Note(HumanMessage):
    pass


text = st.text(max_size=8) | st.just("\ud800") | st.sampled_from([1500, 5000, 70_000]).map(lambda size: "x" * size)
scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats() | text
identifiers = st.none() | st.text(max_size=3) | st.uuids().map(str) | st.uuids().map("lc_run--{}-0".format)
odd = st.sampled_from(
    [
        *(b"", nodes.POINTER, nodes.POINTER * 9, bytearray(b"ab"), Colour.RED, Fare(amount=1), Seat(2), {1}),
        *(datetime(2024, 1, 1, tzinfo=UTC), uuid.UUID(int=3), Decimal("1.5"), ValueError("no"), {(1, 2): 3}),
        *(RemoveMessage("m"), Note("n"), HumanMessage("h", extra=1), AIMessageChunk("c"), Interrupt("q", "i")),
    ]
)


def composites(inner):
    metadata = st.dictionaries(st.text(max_size=2), inner, max_size=2)
    return st.one_of(
        st.lists(inner, max_size=4),
        st.tuples(st.lists(inner, min_size=1, max_size=2), st.integers(1, 40)).map(lambda p: p[0] * p[1]),
        st.tuples(inner, inner),
        st.dictionaries(st.text(max_size=2) | st.integers(0, 9), inner, max_size=3),
        st.builds(AIMessage, text, id=identifiers, response_metadata=metadata),
        st.builds(ToolMessage, text, id=identifiers, tool_call_id=st.just("c"), artifact=inner),
        st.builds(Document, text, metadata=metadata),
        st.builds(Send, st.just("node"), inner),
        st.builds(Command, update=inner, resume=inner, goto=st.just(("a",))),
        st.builds(Overwrite, inner),
        st.builds(DeltaSnapshot, inner),
    )


values = st.recursive(scalars | odd | st.builds(HumanMessage, text, id=identifiers), composites, max_leaves=4)


def exactly(value):
    """Equal only for the same types, order of keys and content."""
    return type(value), SERDE.dumps_typed(value), repr(value)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    with MultiverseSaver(tmp_path_factory.mktemp("values") / "runs.db", serde=SERDE) as saver:
        yield saver


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@settings(max_examples=200)
@given(values)
@example(list(range(10_000)))
@example([nodes.POINTER, HumanMessage("a pointer's first bytes stand just before a real one")])
def test_any_value_comes_back_as_from_the_serializer(file, value):
    expected = exactly(SERDE.loads_typed(SERDE.dumps_typed(value)))
    config = put(file, thread(), {"value": value})
    for _ in range(2):
        assert exactly(file.get(config)["channel_values"]["value"]) == expected
    assert exactly(values_at(file.store.location, config, serde=SERDE)["value"]) == expected


@given(st.lists(st.integers(0, 70), max_size=4), st.integers(0, 200))
def test_an_extended_list_thaws_from_any_place(file, sizes, start):
    items, frozen = [], file.store.freeze([])
    for size in sizes:
        more = [HumanMessage(f"message {len(items) + number}") for number in range(size)]
        items, frozen = items + more, file.store.extend(frozen, more)
    assert frozen.length() == len(items)
    assert (frozen.thaw(start=start), frozen.thaw(), frozen.thaw(start=start)) == (
        items[start:],
        items,
        items[start:],
    )


@pytest.mark.parametrize("length", [1, 5, 70])
@pytest.mark.parametrize("edit", [{"a": True, "b": 2}, {"a": 1.0, "b": 2}, {"b": 2, "a": 1}, {"a": 3}])
def test_an_edit_in_place_of_an_old_message_is_saved(file, length, edit):
    messages = [AIMessage("hi", id=str(n), response_metadata={"a": 1, "b": 2}) for n in range(length)]
    before = put(file, thread(), {"messages": messages})
    messages[0].response_metadata.clear()
    messages[0].response_metadata.update(edit)
    after = put(file, before, {"messages": [*messages, AIMessage("more")]})
    saved = [file.get(config)["channel_values"]["messages"][0].response_metadata for config in (before, after)]
    assert repr(saved) == repr([{"a": 1, "b": 2}, edit])


@pytest.mark.parametrize("length", [1, 5, 32])
def test_an_edit_during_a_put_does_not_reach_later_snapshots(file, monkeypatch, length):
    messages = [HumanMessage("before", id=f"raced {length} {number}") for number in range(length)]
    original, message = copy.deepcopy(messages), freezing.Freezer._message

    def edit_first(freezer, value):
        value.content = "after"
        return message(freezer, value)

    with monkeypatch.context() as patch:
        patch.setattr(freezing.Freezer, "_message", edit_first)
        file.store.freeze(messages)
    assert file.store.freeze(original).thaw() == original


def test_values_that_are_read_share_nothing(file):
    calls = [{"name": "f", "args": {"xs": [1]}, "id": "c"}]
    original = [AIMessage("hi", id=str(number), tool_calls=calls) for number in range(40)]
    config = put(file, thread(), {"messages": original})
    for _ in range(3):
        messages = file.get(config)["channel_values"]["messages"]
        assert messages == original
        assert messages[0].model_fields_set == set(AIMessage.model_fields)
        for message in messages:
            message.tool_calls[0]["args"]["xs"].append(2)
            message.additional_kwargs["seen"] = message.content = message.note = "changed"


def test_a_long_thread_grows_by_the_same_few_bytes_at_each_step(saver, location):
    messages, config, sizes = [], thread(), []
    for number in range(300):
        messages.append(HumanMessage(noise(100, number).hex(), id=str(uuid.uuid4())))
        saver.put_writes(config := put(saver, config, {"m": messages}), [("m", messages[-1:])], "task")
        if number % 100 == 99:
            sizes.append(stored_bytes(location))
    assert sizes[2] - sizes[1] < 1.1 * sizes[0] < 100 * 400


def test_a_process_that_knows_nothing_of_a_thread_does_not_store_it_again(location):
    messages = [HumanMessage(noise(300, number).hex(), id=str(number)) for number in range(640)]
    sizes = []
    for _ in range(2):
        with MultiverseSaver(location) as saver:
            put(saver, thread(), {"m": messages})
        sizes.append(stored_bytes(location))
    assert sizes[1] < 1.02 * sizes[0]


def test_a_large_value_is_stored_once_wherever_it_is_met(saver, location):
    big = noise(100_000).hex()
    config = put(saver, thread("a"), {"file": big, "files": {"a.txt": big}})
    saver.put_writes(config, [("tasks", Send("n", {"file": big})), ("m", [HumanMessage(big)])], "task")
    put(saver, thread("b"), {"m": [HumanMessage(big, id="now it has one")]})
    saver.store.append("c", [saver.store.freeze(Command(update={"file": big}))])
    saver.copy_thread("c", "d")
    assert stored_bytes(location) < 1.3 * 100_000


def test_what_only_pickle_can_hold_is_pickled_whole(tmp_path):
    value = {"pair": (1, 2), "odd": [complex(1, 2)] * 40, "big": 2**70}
    serde = JsonPlusSerializer(pickle_fallback=True)
    with MultiverseSaver(tmp_path / "runs.db", serde=serde) as saver:
        assert saver.get(put(saver, thread(), {"value": value}))["channel_values"] == {"value": value}
    with pytest.raises(NotImplementedError, match="pickle"):
        values_at(tmp_path / "runs.db", thread())


def test_a_value_that_cannot_be_serialized_saves_nothing(file):
    with pytest.raises(TypeError, match="not msgpack serializable: object"):
        put(file, thread("unsaved"), {"value": [HumanMessage("hi"), object()]})
    assert file.get(thread("unsaved")) is None


@pytest.mark.parametrize("codec", [pickle, json])
def test_another_serializer_handles_every_value(tmp_path, codec):
    class Serializer:
        def dumps_typed(self, value):
            return "mine", codec.dumps(value) if codec is pickle else codec.dumps(value).encode()

        def loads_typed(self, typed):
            return codec.loads(typed[1])

    value = {"pairs": [(n, "x" * n) for n in range(70)], "keys": {1: (2,)}}
    with MultiverseSaver(tmp_path / "runs.db", serde=Serializer()) as saver:
        put(saver, thread(), value)
    assert values_at(tmp_path / "runs.db", thread(), serde=Serializer()) == codec.loads(codec.dumps(value))


def nested(depth):
    value = noise(5000)
    for _ in range(depth):
        value = {"in": value}
    return value


def test_nesting_works_up_to_its_limit_and_is_refused_past_it(file):
    put(file, thread("deep"), {"value": nested(nodes.MAX_NESTING)})
    assert values_at(file.store.location, thread("deep")) == {"value": nested(nodes.MAX_NESTING)}
    loop = {}
    loop.update(dict.fromkeys("abcdefgh", loop))
    for value in (nested(300), nested(100_000), loop, [HumanMessage("hi"), loop]):
        with pytest.raises(LimitError, match="250 levels"):
            file.store.freeze(value)


def test_a_value_past_the_size_limit_is_refused(file):
    with pytest.raises(LimitError, match="256 MiB"):
        put(file, thread(), {"value": bytes(nodes.MAX_VALUE_BYTES + 1)})


def test_the_inert_serializer_builds_safe_types_and_imports_nothing(file, caplog):
    moment = datetime(2024, 1, 1, tzinfo=UTC)
    safe = [
        *(moment, moment.date(), timedelta(1), uuid.UUID(int=1), Decimal(2), {3}, Interrupt("q", "i")),
        *(Document("d"), RemoveMessage("m"), ToolMessage("t", tool_call_id="c", artifact=moment), math.inf),
        Item(value={}, key="k", namespace=("n",), created_at=moment, updated_at=moment),
    ]
    stranger = dataclass(type("Trap", (), {"__module__": "this", "__annotations__": {"x": int}}))
    others = [Colour.RED, Fare(amount=1), Seat(2), stranger(3)]
    config = put(file, thread(), {"safe": safe, "others": others, "array": numpy.arange(3)})
    read = values_at(file.store.location, config, serde=InertSerializer())
    assert read["safe"] == safe
    assert read["others"] == ["red", {"amount": 1}, {"row": 2}, {"x": 3}]
    assert read["array"].tolist() == [0, 1, 2]
    assert "this" not in sys.modules
    assert caplog.records == []


names = st.uuids().map(str) | st.text() | st.tuples(st.uuids().map(str), st.text(max_size=2)).map("".join)


@given(names, names)
def test_stored_ids_keep_their_text_and_their_order(first, second):
    assert ids.unpack_id(nodes.unpack(nodes.pack(ids.pack_id(first)))) == ids.id_of(ids.sort_key(first)) == first
    assert (ids.sort_key(first) < ids.sort_key(second)) == (first < second)


@given(st.text() | st.datetimes(timezones=st.none() | st.just(UTC)).map(datetime.isoformat), names)
def test_any_timestamp_comes_back_as_it_was_written(written, name):
    assert ids.unpack_time(ids.pack_time(written, ids.sort_key(name)), ids.sort_key(name)) == written
