"""A reply's reasoning, refusal and finish reason are found in each provider's format."""

import pytest
from langchain_core.messages import AIMessage

from langgraph_multiverse import plain
from langgraph_multiverse.values.hashing import noted
from langgraph_multiverse.values.reply_notes import notes_of, without_notes

SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}


@pytest.mark.parametrize(
    ("fields", "notes"),
    [
        ({"content": "Hi.", "additional_kwargs": {"refusal": None}}, {}),
        (
            {"content": [{"type": "thinking", "thinking": "Hm."}], "response_metadata": {"stop_reason": "max_tokens"}},
            {"reasoning": "Hm.", "finish_reason": "max_tokens"},
        ),
        (
            {
                "content": [SUMMARY, {"type": "refusal", "refusal": "No."}],
                "response_metadata": {"incomplete_details": {"reason": "content_filter"}},
            },
            {"reasoning": "Hm.", "refusal": "No.", "finish_reason": "content_filter"},
        ),
        ({"content": "", "additional_kwargs": {"reasoning": SUMMARY}}, {"reasoning": "Hm."}),
        ({"content": [{"type": "reasoning_content", "reasoning_content": {"text": "Hm."}}]}, {"reasoning": "Hm."}),
        ({"content": [{"type": "non_standard", "value": {"type": "refusal", "refusal": "No."}}]}, {"refusal": "No."}),
    ],
)
def test_a_reply_s_notes_are_found_wherever_its_provider_puts_them(fields, notes):
    reply = AIMessage(**fields)
    assert notes_of(reply) == notes
    assert without_notes(noted(reply)) == plain(reply)
