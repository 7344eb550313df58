import contextlib
import copy

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import langgraph_multiverse as lm
from langgraph_multiverse.records.interventions import KINDS
from langgraph_multiverse.records.patch import apply_payload
from langgraph_multiverse.records.targets import clauses

keys = st.text("ab/~01-", max_size=2)
documents = st.recursive(
    st.none() | st.integers(0, 3) | st.text("ab ", max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=8,
)
pointers = st.text("/ab01-~", max_size=4) | documents
operations = st.fixed_dictionaries(
    {"op": st.sampled_from(["add", "remove", "replace", "move", "copy", "test", "replace_text", "mask_span"])},
    optional={"path": pointers, "from": pointers, **dict.fromkeys(("value", "old", "new", "start", "end"), documents)},
)


def patched(data, **payload):
    return apply_payload(lm.StatePatch(**payload).payload, data)


@given(st.dictionaries(st.text("ab"), documents), st.text("abc", min_size=1), documents)
def test_ops_do_what_rfc_6902_says(data, key, value):
    ops = [{"op": "add", "path": f"/{key}", "value": value}, {"op": "move", "from": f"/{key}", "path": "/moved"}]
    assert patched(data, ops=ops) == jsonpatch.apply_patch(data, ops)


@settings(max_examples=400)
@given(documents, st.lists(operations, min_size=1, max_size=3))
def test_any_ops_either_apply_or_are_refused_and_never_touch_the_original(data, ops):
    before = copy.deepcopy((data, ops))
    with contextlib.suppress(lm.InterventionError):
        patched(data, ops=ops)
    assert (data, ops) == before


@given(st.lists(st.text(), min_size=1), st.data())
def test_a_span_is_counted_across_blocks_as_in_one_text(texts, data):
    whole = "".join(texts) + "."
    blocks = [{"type": "text", "text": text} for text in [*texts, "."]]
    start = data.draw(st.integers(0, len(whole) - 1))
    op = {"op": "mask_span", "start": start, "end": data.draw(st.integers(start + 1, len(whole)))}
    assert (
        "".join(block["text"] for block in patched(blocks, ops=op))
        == patched(whole, ops=op)
        == whole[:start] + whole[op["end"] :]
    )


def test_replacing_text_leaves_a_blocks_type_alone():
    op = {"op": "replace_text", "old": "text", "new": "prose"}
    assert patched([{"type": "text", "text": "some text"}], ops=op) == [{"type": "text", "text": "some prose"}]


def test_copies_that_double_a_document_again_and_again_are_refused():
    with pytest.raises(lm.InterventionError, match="limit"):
        patched({"a": ["x" * 1000]}, ops=[{"op": "copy", "from": "/a", "path": "/a/-"}] * 100)


@settings(max_examples=300)
@given(
    st.sampled_from(sorted(KINDS)),
    st.dictionaries(st.sampled_from(sorted(lm.Target.model_fields)), documents, max_size=2) | documents,
    st.dictionaries(st.sampled_from(["value", "merge", "ops"]), documents, max_size=1),
)
def test_any_mapping_is_refused_or_reads_back_as_written(kind, target, payload):
    try:
        written = lm.parse_intervention({"kind": kind, "target": target, **payload}).to_mapping()
    except lm.MultiverseError:
        return
    assert lm.parse_intervention(written).to_mapping() == written


@given(st.text("aB .!\n1-"))
def test_clauses_cover_the_prompt_in_order(prompt):
    assert "".join("".join(clauses(prompt)).split()) == "".join(prompt.split())
