from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse.records.patch import apply_payload
from langgraph_multiverse.repair import wording

WORDS = ["Be", "kind.", "Round", "up.", "fees", "1.", "Ask!", "é。", " ", " ", " ", "\n", "\r\n"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=25).map("".join).filter(str.strip)
quick = settings(max_examples=300, derandomize=True, deadline=None)


@quick
@given(texts, texts)
def test_pieces_add_up_to_both_texts(before, after):
    for split in (wording.by_sentence, wording.by_word):
        pieces = split(before, after)
        assert "".join(piece.old for piece in pieces) == before
        assert "".join(piece.new for piece in pieces) == after


@quick
@given(texts, texts)
def test_replacements_make_one_text_the_other(before, after):
    if operations := wording.replacements(before, after):
        assert apply_payload({"ops": operations}, before) == after
    else:
        assert before.split() == after.split()


def test_a_replacement_names_only_the_sentence_that_changes():
    before = "Be kind. Round fees up to ten. Be brief."
    assert [*wording.replacements(before, "Be kind. Round fees down to ten. Be brief.")] == [
        {"op": "replace_text", "old": "Round fees up to ten. ", "new": "Round fees down to ten. "}
    ]
    assert [*wording.replacements(before, before.removesuffix(" Be brief."))] == [
        {"op": "replace_text", "old": " Be brief.", "new": ""}
    ]


def test_sentences_that_are_kept_stay_apart():
    pieces = wording.by_sentence("Be kind.", "Be kind. Smile. Use euros. Wave.")
    assert wording.assemble(pieces, {2}) == "Be kind. Use euros."


def test_distance_counts_the_changed_words_only():
    assert wording.distance("Be kind. Round fees up to ten.", "Be kind. Round fees down to ten.") == len("updown")


def test_a_sentence_that_was_to_be_replaced_stays_apart_from_its_replacement():
    assert wording.assemble(wording.by_sentence("Be kind.", "Use euros."), {1}) == "Be kind. Use euros."
