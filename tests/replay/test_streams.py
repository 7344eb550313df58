"""A node that reads a stream gets the same chunks in a replay."""

import asyncio

import pytest
from langchain.tools import ToolRuntime
from langchain_core.language_models import LLM
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk, GenerationChunk
from langchain_core.tools import tool
from langgraph.config import get_stream_writer

from langgraph_multiverse import InputPatch, effect
from tests.support.models import ScriptedModel, call
from tests.support.shapes import World, assert_reproduces

WORDS = ["", "one ", "two ", "three"]
BLOCKS = [
    [{"type": "thinking", "thinking": "Let me ", "index": 0}],
    [{"type": "thinking", "thinking": "see.", "index": 0}],
    *([{"type": "text", "text": word, "index": 1}] for word in WORDS[1:]),
]


class Streaming(ScriptedModel):
    """Its script gives the chunks' contents. An exception among them is raised, and None is a stream that hangs."""

    def _stream(self, messages, stop=None, run_manager=None, **params):
        for content in self.script(messages):
            if isinstance(content, Exception):
                raise content
            yield None if content is None else ChatGenerationChunk(message=AIMessageChunk(content))

    async def _astream(self, messages, stop=None, run_manager=None, **params):
        for chunk in self._stream(messages):
            yield chunk or await asyncio.Event().wait()


class Completing(LLM):
    _llm_type = "completing"

    def _call(self, *args, **kwargs):
        raise NotImplementedError

    def _stream(self, prompt, stop=None, run_manager=None, **params):
        for word in WORDS[1:]:
            run_manager.on_llm_new_token(word, chunk=(chunk := GenerationChunk(text=word)))
            yield chunk
        raise ConnectionError("lost")


def recorded(model, mode, limit=None, times_out_after=None):
    def read(state):
        seen = []
        try:
            for chunk in model.stream(state["topic"]):
                seen.append(getattr(chunk, "content", chunk))
                if len(seen) == limit:
                    break
        except ConnectionError as error:
            seen.append(str(error))
        return {"log": seen}

    async def aread(state):
        seen = []
        try:
            async with asyncio.timeout(None) as timeout:
                async for chunk in model.astream(state["topic"]):
                    seen.append(getattr(chunk, "content", chunk))
                    if len(seen) == times_out_after:  # Only now, so that a slow machine cannot time out sooner.
                        timeout.reschedule(asyncio.get_running_loop().time() + 0.05)
                    if len(seen) == limit:
                        break
        except (ConnectionError, TimeoutError) as error:
            seen.append(str(error))
        return {"log": seen}

    world = World()
    return world.record(world.chain(("read", aread if mode == "ainvoke" else read)), {"topic": "a"}, mode=mode)


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("contents", [WORDS, BLOCKS], ids=["text", "blocks"])
@pytest.mark.parametrize("ending", ["whole", "left", "broken"])
def test_a_stream_has_the_same_chunks_served_and_live(ending, contents, mode):
    model = Streaming(lambda _: [*contents, *([ConnectionError("lost")] if ending == "broken" else [])])
    mv, run = recorded(model, mode, limit=3 if ending == "left" else None)
    assert run.values["log"][:3] == contents[:3]
    assert run.calls[0].error == ("ConnectionError: lost" if ending == "broken" else None)
    assert_reproduces(replay := mv.replay(run), run)
    assert_reproduces(mv.replay(replay), run)
    branch = mv.replay(mv.fork(run, InputPatch(pointer="/topic", value="b")))
    assert branch.trust.live and branch.values["log"] == run.values["log"]


def test_a_stream_that_timed_out_gives_its_chunks_and_times_out_again():
    mv, run = recorded(Streaming(lambda _: [*WORDS, None]), "ainvoke", times_out_after=len(WORDS))
    assert run.values["log"] == [*WORDS, ""]
    assert_reproduces(mv.replay(run), run)


@pytest.mark.parametrize("mode, limit", [("invoke", None), ("ainvoke", None), ("ainvoke", 2)])
def test_a_text_models_stream_that_breaks_or_is_left_replays(mode, limit):
    mv, run = recorded(Completing(), mode, limit)
    assert run.values["log"] == [*WORDS[1:], "lost"][:limit]
    assert_reproduces(mv.replay(run), run)


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_served_tool_writes_its_custom_chunks_again(mode, tmp_path):
    @effect
    def upload():
        get_stream_writer()("uploading")

    @tool
    def report(runtime: ToolRuntime) -> str:
        """Make a report."""
        runtime.stream_writer({"done": 0.5})
        upload()
        return world.touch("report")

    world = World()
    mv, run = world.record(world.agent(world.model(call("report")), [report]), {"messages": "go"}, mode=mode)
    assert list(mv.stream_replay(run, stream_mode="custom")) == [{"done": 0.5}, "uploading"]
    assert world.live.count("report") == 1
