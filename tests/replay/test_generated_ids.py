"""Which differences between a sandbox's result and the record are only ids and times, and how ids are translated."""

import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_multiverse.replay.generated_ids import GeneratedIds

WORDS = st.sampled_from(["confirmed", "cancelled", "Oslo", "480", "12A", "2024-05-20", "v2", ""])
DATA = st.recursive(
    WORDS | st.integers(0, 999), lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner), max_leaves=8
)


@pytest.mark.parametrize(
    ("recorded", "actual"),
    [
        ("Receipt re_3Nx8Kq.", "Receipt re_9Zt1Lm."),
        ("Made BK-1043 at 2026-03-01T10:00:00Z", "Made BK-1077 at 2027-01-02T12:30:11.123456+00:00"),
        ('{"id": 7, "total": 480}', '{"total": 480, "id": 9}'),
        ({"ticketId": "A", "created_at": "Monday"}, {"ticketId": "B", "created_at": "Friday"}),
        ("Ticket #7 opened on 2026-03-01", f"Ticket #12 opened on {date.today()}"),
        ({"ts": 1_760_000_000.5}, {"ts": 1_790_000_000.25}),
    ],
)
def test_ids_and_times_are_set_aside(recorded, actual):
    assert GeneratedIds().match(recorded, actual)


@pytest.mark.parametrize(
    ("recorded", "actual"),
    [
        ("K1 is confirmed", "K1 is cancelled"),
        ('{"id": 7, "total": 480}', '{"id": 7, "total": 500}'),
        ("Paid 480", "Paid 500"),
        ("Seat 12A", "Seat 14C"),
        ("Leaves 2024-05-20", "Leaves 2024-05-21"),
        ("Leaves at 10:30", "Leaves at 11:30"),
        (["BK-1043"], ["BK-1043", "BK-1044"]),
        (["BK-1043", "BK-1043"], ["BK-2001", "BK-2002"]),
        ({"id": 7}, {"id": None}),
    ],
)
def test_data_is_not(recorded, actual):
    assert not GeneratedIds().match(recorded, actual)


def test_an_id_that_was_asked_for_or_paired_before_is_no_new_one():
    ids = GeneratedIds()
    assert not ids.match("BK-1043 found", "BK-2001 found", asked={"booking": "BK-1043"})
    assert ids.match("BK-1043 made", "BK-2001 made")
    assert ids.match("BK-1043 found", "BK-2001 found", asked={"booking": "BK-1043"})
    assert not ids.match("BK-1043 found", "BK-3001 found")


def test_a_number_is_translated_only_as_the_id_of_what_it_was_made_for():
    ids = GeneratedIds()
    assert ids.match({"id": 7}, {"id": 9}, tool="create_booking")
    assert ids.for_sandbox({"booking_id": 7, "user_id": 7, "seats": 7}) == {"booking_id": 9, "user_id": 7, "seats": 7}
    assert ids.for_graph('[{"booking_id": 9}, {"booking_id": 7}]') == '[{"booking_id": 7}, {"booking_id": 9}]'


@given(DATA, DATA)
def test_results_with_no_ids_match_only_if_equal(one, other):
    assert GeneratedIds().match(one, other) == (one == other)


@given(st.lists(st.uuids().map(str), min_size=2, max_size=2, unique=True), DATA)
def test_translating_to_the_sandbox_and_back_changes_nothing(pair, data):
    ids = GeneratedIds()
    assert ids.match(*(f"Made {id}." for id in pair))
    value = {"data": data, "text": json.dumps([pair[0], data])}
    assert pair[1] in ids.for_sandbox(value)["text"] and ids.for_graph(ids.for_sandbox(value)) == value
