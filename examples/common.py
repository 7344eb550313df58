"""What the examples share: a scripted model, so that they run offline, and the path from a failure to a fix."""

import argparse
from collections.abc import Callable
from uuid import uuid4

from langchain.chat_models import init_chat_model
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool


class Scripted(BaseChatModel):
    """`script(text, results)` sees a request's text and its tool results by name, and gives text or `(tool, args)`."""

    script: Callable

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools])

    def _generate(self, messages, stop=None, run_manager=None, **options):
        results = {message.name: message.text for message in messages if message.type == "tool"}
        answer = self.script("\n".join(message.text for message in messages), results)
        calls = [] if isinstance(answer, str) else [{"name": answer[0], "args": answer[1], "id": uuid4().hex}]
        return ChatResult(generations=[ChatGeneration(message=AIMessage("" if calls else answer, tool_calls=calls))])


def chosen_model(flag="model"):
    """The model that `--model provider:name` names, or None for the example's scripted one."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", help="a real model, as provider:name")
    parser.add_argument("--assistant", help="in support_desk.py, a real model that judges and plays the customer")
    name = getattr(parser.parse_args(), flag)
    return init_chat_model(name) if name else None


def debug(mv, thread_id, verifier):
    """Find what lost the run, fix it, and leave the fix and a regression test's record in this folder."""
    run = mv.run(thread_id)
    found = mv.attribute(run, verifier)
    print(found.summary)
    if found.verdict == "passing":
        return
    fix = mv.repair(run, verifier)
    print(fix.summary, *fix.needs, fix.diff, sep="\n")
    if fix.interventions:
        print(mv.diff(run, fix.passing))
        print("Saved", mv.save_fix(fix, f"{thread_id}.fix.yaml"), "and", mv.export(run, f"{thread_id}.run.json"))
