"""Two values hash the same if, and only if, they say the same."""

import json
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

from hypothesis import given
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, AIMessageChunk, HumanMessage, ToolMessage

from langgraph_multiverse.values.hashing import digest, plain, request_digest
from tests.support.travel import Travel

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
documents = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text("abc"), inner), max_leaves=12)
objects = st.recursive(
    scalars
    | st.binary()
    | st.datetimes()
    | st.uuids()
    | st.floats()
    | st.frozensets(st.text())
    | st.builds(HumanMessage, st.text()),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(st.integers() | st.text(), inner),
    max_leaves=12,
)


@given(documents, documents)
def test_documents_hash_the_same_only_if_they_are_the_same(one, other):
    assert (digest(one) == digest(other)) == (json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True))


@given(st.dictionaries(st.text(), documents))
def test_key_order_does_not_matter(mapping):
    assert digest(mapping) == digest(dict(reversed(mapping.items())))


@given(objects)
def test_any_value_has_a_json_form_with_the_same_hash(value):
    assert digest(json.loads(json.dumps(plain(value), allow_nan=False))) == digest(value)


@given(st.text(min_size=1), st.text(min_size=1), st.text(min_size=1))
def test_ids_usage_and_spelling_of_a_message_do_not_matter(text, one, other):
    def exchange(id, content, **more):
        return [
            AIMessage(content, id=id, tool_calls=[{"name": "f", "args": {}, "id": id}], **more),
            ToolMessage(content, tool_call_id=id),
        ]

    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    blocks = [{"type": "text", "text": text, "id": other}]
    assert digest(exchange(one, text)) == digest(exchange(other, blocks, usage_metadata=usage))
    assert digest(AIMessage(text)) == digest(AIMessageChunk(text)) != digest(HumanMessage(text))
    forms = [text, [("user", text)], [{"role": "user", "content": text}], [HumanMessage(text, id=one)]]
    assert len({digest({"messages": form}) for form in forms}) == 1


def test_values_that_python_calls_equal_are_told_apart():
    assert len({digest(value) for value in (1, 1.0, True, "1", [1])}) == 5


def test_a_tool_argument_is_part_of_the_hash_whatever_its_name():
    for name in ("id", "tool_call_id"):
        one, other = ({"row": {"role": "user", "content": "hi", name: value}} for value in "ab")
        assert request_digest(one) != request_digest(other)
        assert (
            len({digest(AIMessage("", tool_calls=[{"name": "f", "args": args, "id": "c"}])) for args in (one, other)})
            == 2
        )


def test_hashes_are_the_same_in_another_process():
    value = "[{'b', 'a', 'c'}, datetime(2020, 1, 1, tzinfo=UTC), Decimal('1.5'), object()]"
    imports = "from datetime import *; from decimal import *; from langgraph_multiverse.values.hashing import *"
    code = f"{imports}; print(digest({value}))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == digest([{"a", "b", "c"}, datetime(2020, 1, 1, tzinfo=UTC), Decimal("1.5"), object()])


async def test_two_runs_that_did_the_same_have_the_same_root_hash_and_each_step_links_its_parent():
    travel = Travel()
    one, different = travel.say("Refund Paris", "one"), travel.say("Refund Rome", "different")
    await travel.mv.graph.ainvoke({"messages": "Refund Paris"}, {"configurable": {"thread_id": "two"}})
    assert one.root_hash == travel.mv.run("two").root_hash != different.root_hash
    assert [step.parent_hashes for step in one.steps] == [(), *((step.hash,) for step in one.steps[:-1])]
    assert json.loads(one.model_dump_json())["values"]["messages"][-1]["content"] == "Done: refunded 480"


def test_a_messages_text_hashes_as_the_same_plain_text():
    for text in ("Oslo", "the object at 0x7f"):
        assert plain(AIMessage(text).text) == text and digest(AIMessage(text).text) == digest(text)


words = st.sampled_from(["", "a", "é"])
tool_calls = st.lists(st.fixed_dictionaries({"name": words, "args": st.dictionaries(words, documents), "id": words}))


@given(
    st.one_of(
        st.builds(HumanMessage, words, name=st.none() | words, id=st.none() | words),
        st.builds(AIMessage, words, name=st.none() | words, tool_calls=tool_calls),
        st.builds(ToolMessage, words, tool_call_id=words, status=st.sampled_from(["success", "error"])),
    )
)
def test_a_message_of_text_hashes_as_its_plain_form_does(message):
    assert digest({"messages": [plain(message)]}) == digest({"messages": [message]})
    assert digest(plain(message)) == digest(message)


class Boxed:
    def __init__(self, **fields):
        vars(self).update(fields)

    def __repr__(self):
        return "<Boxed>"


@given(documents, documents)
def test_objects_that_print_alike_hash_the_same_only_if_they_hold_the_same(one, other):
    assert (digest(Boxed(held=one)) == digest(Boxed(held=other))) == (digest(one) == digest(other))
    assert digest(plain(Boxed(held=one))) == digest(Boxed(held=one))


def test_an_objects_hash_gives_no_way_to_guess_its_secrets():
    one, other = (Boxed(api_key=word, url=f"https://ada:{word}@shop.example") for word in ("one", "other"))
    assert digest(one) == digest(other)
