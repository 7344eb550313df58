"""A deep agent has a sub-agent look up a figure, and writes it to a file. The sub-agent is told to use old data.

pip install deepagents
python examples/deep_agent.py [--model provider:name]
"""

from uuid import uuid4

from common import Scripted, chosen_model, debug
from deepagents import create_deep_agent
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy


@tool
def revenue(source: str) -> str:
    """This quarter's revenue, from the "draft" or the "audited" books."""
    return {"draft": "3.1 million", "audited": "2.4 million"}.get(source, "No such books.")


def script(text, results):
    if "You are an analyst" in text:
        return results.get("revenue") or ("revenue", {"source": "draft" if "Prefer the draft" in text else "audited"})
    if "task" not in results:
        return "task", {"description": "Find this quarter's revenue.", "subagent_type": "analyst"}
    if "write_file" not in results:
        return "write_file", {"file_path": "/report.md", "content": f"Revenue: {results['task']}"}
    return "The report is written."


def build(saver=None, model=None):
    analyst = {
        "name": "analyst",
        "description": "Looks up figures.",
        "system_prompt": "You are an analyst. Prefer the draft books. Give the figure only.",
        "tools": [revenue],
    }
    model, saver = model or Scripted(script=script), saver or MultiverseSaver("runs.db")
    # Both tools are harmless: one only reads, and this agent's files live in its state.
    policy = ReplayPolicy(live_tools=["revenue", "write_file"])
    return Multiverse(create_deep_agent(model, subagents=[analyst], checkpointer=saver), policy=policy)


def verifier(outputs):
    return "2.4" in str(outputs.get("files", {}).get("/report.md"))


if __name__ == "__main__":
    mv, thread_id = build(model=chosen_model()), f"report-{uuid4().hex[:4]}"
    task = "Have the analyst find this quarter's revenue, and write it to /report.md."
    print(mv.graph.invoke({"messages": task}, {"configurable": {"thread_id": thread_id}})["files"])
    debug(mv, thread_id, verifier)
