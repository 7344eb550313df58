"""A repair as chosen and rejected responses, in the conversational form that TRL's trainers read."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import convert_to_openai_messages

from langgraph_multiverse.providers.tools import portable
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.repair.candidates.decisions import side_by_side
from langgraph_multiverse.repair.changes import shown


def pairs(failed: Run, passing: Run) -> Iterator[dict[str, Any]]:
    """The first decision that differs in what it does or, failing that, in what it says.

    The prompt is the passing run's. Under the failed run's, with its stale price or its bad clause, the chosen
    response would be the wrong one.
    """
    differing = [(a, b) for a, b in side_by_side(failed, passing) if a.response_hash != b.response_hash]
    acting = [(a, b) for a, b in differing if _actions(a) != _actions(b)]
    for rejected, chosen in (acting or differing)[:1]:
        yield {
            "prompt": _openai(chosen.request["messages"]),
            "chosen": _openai([chosen.plain_response]),
            "rejected": _openai([rejected.plain_response]),
            "tools": portable(chosen.request["tools"]),
            "thread_id": failed.thread_id,
            "step": rejected.step,
        }


def _actions(call: Call) -> str:
    """The tool calls that an answer asks for, without its words."""
    return shown({**call.response, "content": ""})


def _openai(messages: list[dict[str, Any]]) -> Any:
    return convert_to_openai_messages(messages)
