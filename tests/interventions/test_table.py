"""Every kind of intervention has a complete row in the table, and a true signature."""

import inspect

import pytest

import langgraph_multiverse as lm
from langgraph_multiverse.interventions.kinds import TABLE
from langgraph_multiverse.records.interventions import KINDS

EVERY_KIND = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@EVERY_KIND
def test_every_kind_has_one_row_that_is_complete(kind):
    (row,) = [row for record, row in TABLE.items() if issubclass(kind, record)]
    assert ("request" in row.edits) == (row.edit_request is not None)
    assert bool(row.at_the_source) == (row.carries_over != "never" and "request" not in row.edits)


@EVERY_KIND
def test_a_kind_shows_the_keywords_that_it_takes_and_says_what_it_does(kind):
    before = inspect.signature(kind)
    kind.model_rebuild(force=True)
    assert list(inspect.signature(kind).parameters) == list(before.parameters)
    assert {each.kind for each in before.parameters.values()} == {inspect.Parameter.KEYWORD_ONLY}
    assert set(before.parameters) == {*kind.target_keys, *kind.payloads, "target", "expected_base_hash"}
    assert kind.__doc__


def test_a_signature_leaves_out_what_the_kind_refuses():
    assert {"tool", "value"} <= inspect.signature(lm.ToolResultSubstitution).parameters.keys()
    assert {"pointer", "value"}.isdisjoint(inspect.signature(lm.ToolMask).parameters)
    with pytest.raises(lm.InterventionError, match="its target cannot have 'pointer'"):
        lm.ToolMask(tool="refund", pointer="/a")
