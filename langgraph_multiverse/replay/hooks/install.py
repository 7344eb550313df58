"""Putting every hook in place, once, when the first replay begins."""

from langchain_core.language_models import BaseChatModel
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool

from langgraph_multiverse.capture import effects
from langgraph_multiverse.capture.embeddings import watch_embeddings
from langgraph_multiverse.compat.graphs import node_class, wrap_own_resources
from langgraph_multiverse.compat.loops import wrap_tick
from langgraph_multiverse.compat.runnables import MODEL_ANSWERS
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.replay.calls.block import refuse_unrecorded_tool
from langgraph_multiverse.replay.guard import patches
from langgraph_multiverse.replay.hooks.late_writes import hide_late_writes
from langgraph_multiverse.replay.hooks.models import answer_model, request_model
from langgraph_multiverse.replay.hooks.nodes import call_node, is_in_replay
from langgraph_multiverse.replay.hooks.retrievers import call_retriever
from langgraph_multiverse.replay.hooks.side_threads import own_resources
from langgraph_multiverse.replay.hooks.streams import wrap_streams
from langgraph_multiverse.replay.hooks.supersteps import begin_superstep
from langgraph_multiverse.replay.hooks.text_models import wrap_text_models
from langgraph_multiverse.replay.hooks.tools import call_tool
from langgraph_multiverse.replay.hooks.wrapping import wrap_pair

_lock = module_lock()
_installed = False


def install() -> None:
    """Patch LangGraph and LangChain, and install the guard. Later calls do nothing."""
    global _installed
    with _lock:
        if _installed:
            return
        patches.install()
        wrap_pair(node_class(), "invoke", "ainvoke", call_node, is_in_replay)
        wrap_pair(BaseChatModel, "generate", "agenerate", request_model)
        wrap_pair(BaseChatModel, *MODEL_ANSWERS, answer_model)
        wrap_pair(BaseTool, "run", "arun", call_tool)
        wrap_pair(BaseRetriever, "invoke", "ainvoke", call_retriever)
        wrap_streams()
        wrap_text_models()
        watch_embeddings()
        hide_late_writes()
        wrap_tick(begin_superstep)
        wrap_own_resources(own_resources)
        effects.unrecorded_effect_hooks.append(refuse_unrecorded_tool)
        _installed = True
