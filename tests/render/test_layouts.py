import json

from hypothesis import given
from hypothesis import strategies as st
from jsonpointer import resolve_pointer

from langgraph_multiverse.render import formats, timeline, tree
from langgraph_multiverse.render.digests import gist

KEYS = st.sampled_from(["role", "content", "messages", "tool_calls", "type", "text", "a/b~"]) | st.text(max_size=4)
DATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["user", "assistant"]) | st.text(max_size=60),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEYS, inner, max_size=4),
)


def step(index, layer, enclosing=None, task=None):
    return {"index": index, "layer": layer, "enclosing": enclosing, "task": task or str(index)}


def lanes(layout):
    return [(row.x - timeline.MARGIN) // timeline.LANE for row in layout.rows if row.step]


def test_parallel_steps_get_lanes_and_a_subgraph_runs_beside_them():
    steps = [step(0, 0), step(1, 1), step(2, 1), step(3, 2, enclosing=2), step(4, 3, enclosing=2), step(5, 4)]
    assert lanes(timeline.lay_out(steps)) == [0, 0, 1, 2, 2, 0]


def test_the_attempts_of_a_retried_step_are_not_drawn_as_parallel():
    layout = timeline.lay_out([step(0, 0, task="a"), step(1, 0, task="a")])
    assert (lanes(layout), [row.parallel for row in layout.rows]) == ([0, 0], [1, 1])


def test_a_wide_fan_out_stays_narrow():
    layout = timeline.lay_out([step(index, 0) for index in range(1_000)])
    assert max(lanes(layout)) == timeline.MOST_PARALLEL - 1


@given(st.lists(st.integers(0, 3), max_size=20))
def test_branches_come_just_before_their_step_and_every_row_has_its_own_height(forks):
    layout = timeline.lay_out([step(index, index) for index in range(3)], [{"step": at} for at in forks])
    assert [row.y for row in layout.rows] == list(range(timeline.ROW // 2, layout.height, timeline.ROW))
    order = [(row.step["index"], 1) if row.step else (row.branch["step"], 0) for row in layout.rows]
    assert order == sorted(order)
    assert sum(1 + row.more for row in layout.rows if row.branch) == len(forks)


@given(DATA)
def test_laying_out_and_colouring_json_loses_nothing(data):
    text = formats.laid_out(data)
    assert json.loads(text) == data
    assert "".join(piece for _, piece in formats.coloured(text)) == text


@given(DATA)
def test_anything_has_a_gist_of_one_short_line(data):
    assert len(gist(data, 40)) <= 40 and "\n" not in gist(data)


@given(DATA, st.sampled_from(["E", "1", "/", "."]))
def test_a_match_points_to_its_value(data, query):
    for match in tree.search(tree.StateItem("", "", data), query)[0]:
        assert resolve_pointer(data, match.node.pointer) is match.node.value
        assert query.lower() in (match.text or match.node.key).lower()
