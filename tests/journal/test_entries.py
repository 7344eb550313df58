"""Entries are stored by position, and a field is packed if its name ends in `_hash`. Released data rests on both."""

import pytest

from langgraph_multiverse.journal import entries

RELEASED = [
    "turn kind time checkpoint_id input_hash input settings answers store_recorded virtual_time trace tuples awaited "
    "had_context",
    "turn status time first_checkpoint_id last_checkpoint_id error gaps",
    "turn id node superstep time indices payload_hash enclosing scope ns run_id",
    "turn id duration update_hash update status error questions patch patch_hash raised tuples is_final",
    "turn id step kind name time duration request_hash response_hash request response source tokens tool_call_id nth "
    "inside error extra run_id",
    "turn step kind value inside",
]


@pytest.mark.parametrize(("tag", "names"), [(tag, names.split()) for tag, names in enumerate(RELEASED)])
def test_a_released_row_is_read_field_for_field_and_written_back_the_same(tag, names):
    row = [tag, *(b"\xab" if name.endswith("_hash") else f"<{name}>" for name in names)]
    entry = entries.decode(row)
    assert [getattr(entry, name) for name in names] == ["ab" if n.endswith("_hash") else f"<{n}>" for n in names]
    assert entries.encode(entry) == row
