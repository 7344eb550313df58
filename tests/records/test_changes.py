import json

import jsonpatch
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse.records.changes import align, changed_words, changes

data = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 1.0, "a", "b c"]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["x", "a/b", "~", "role", ""]), inner),
    max_leaves=20,
)
text = st.lists(st.sampled_from(["a", "bb", "word", " ", "\n", ".", "é"]), max_size=30).map("".join)


@settings(max_examples=200)
@given(data, data)
def test_the_changes_turn_one_value_into_the_other(before, after):
    patch = [change.as_operation() for change in changes(before, after)]
    assert json.dumps(jsonpatch.apply_patch(before, patch), sort_keys=True) == json.dumps(after, sort_keys=True)


@given(text, text)
def test_changed_words_spell_out_both_texts(before, after):
    words = changed_words(before, after)
    assert "".join(piece for kind, piece in words if kind != "added") == before
    assert "".join(piece for kind, piece in words if kind != "removed") == after


def test_a_changed_word_is_marked_whole():
    [change] = changes("The fare is 480 USD.", "The fare is 120 USD.")
    assert change.words == [("same", "The fare is "), ("removed", "480"), ("added", "120"), ("same", " USD.")]
    assert str(change) == "value: The fare is [-480-]{+120+} USD."


def test_a_rewritten_text_takes_a_line_a_side():
    before, after = "I cannot find that reservation without its number.", "Here is the list of flights that you booked."
    [change] = changes(before, after)
    assert str(change).splitlines() == ["value:", f"  [-{before}-]", f"  {{+{after}+}}"]


def test_an_item_inserted_at_the_head_of_a_list_is_one_change():
    [change] = changes(list(range(1000)), [-1, *range(1000)])
    assert change.as_operation() == {"op": "add", "path": "/0", "value": -1}


def test_sequences_too_long_for_a_table_are_aligned_too():
    first = [0, 1] * 15_000
    second = [7, *first[:20_000], 8, *first[20_000:], 9]
    assert [b for a, b in align(first, second, int) if a != b] == [7, 8, 9]


def test_a_huge_text_is_compared_by_line():
    lines = [f"line {number} of many\n" for number in range(50_000)]
    words = changed_words("".join(lines), "".join(lines).replace("line 777 ", "row 777 "))
    assert words[1:3] == [("removed", lines[777]), ("added", "row 777 of many\n")]


def test_control_characters_are_spelled_out():
    [change] = changes({"\x1b[2J": "a"}, {"\x1b[2J": "\x07b\n"})
    assert str(change).isprintable()
