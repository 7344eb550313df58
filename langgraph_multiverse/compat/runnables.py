"""The private names of LangChain's messages, chat models and tools."""

from collections.abc import Callable, Mapping
from functools import partial
from inspect import signature
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLLM, LanguageModelInput
from langchain_core.tools import BaseTool


def is_automatic_id(id: str | None) -> bool:
    """Whether a message's constructor made this id up. Those of LangChain's runs begin alike."""
    return id is not None and id.startswith("lc_") and not id.startswith("lc_run-")


MODEL_ANSWERS = ("_generate_with_cache", "_agenerate_with_cache")
"""Called once a chat model's start callback has fired, and before its cache and rate limiter."""
MODEL_EVENT_STREAMS = ("_chat_model_stream_v3", "_achat_model_stream_v3")
"""Behind a chat model's `stream_events`, which goes round its `stream`."""
TEXT_MODEL_ANSWERS = ("_generate", "_agenerate")
TEXT_MODEL_STREAMS = ("_stream", "_astream")
MODEL_BODIES = (*TEXT_MODEL_ANSWERS, *TEXT_MODEL_STREAMS)
"""What a model of either kind implements, and so where its request is sent."""
TOOL_BODIES = ("_run", "_arun")
RETRIEVER_BODIES = ("_get_relevant_documents", "_aget_relevant_documents")


def bodies_of(runnable: object, names: tuple[str, str]) -> tuple[Any, Any]:
    """The sync and the async method in which a tool or a retriever does its work."""
    return getattr(runnable, names[0]), getattr(runnable, names[1])


def has_async_body(tool: BaseTool) -> bool:
    """Whether a tool's class has an async form of its own. LangChain's runs the sync one in a thread."""
    return type(tool)._arun is not BaseTool._arun


def identifying_settings(model: object) -> dict[str, Any]:
    """The settings by which a model says which it is."""
    return dict(getattr(model, "_identifying_params", {}))


def prompt_text(model: BaseLLM, given: LanguageModelInput) -> str:
    """An input as the one text that a text-completion model is sent."""
    return str(model._convert_input(given).to_string())


def text_completion(
    model: BaseLLM, prompt: str, run_manager: Any, options: Mapping[str, Any]
) -> list[Callable[[], Any]]:
    """The sync and the async call of a text-completion model's own code, with no callback and no cache."""
    return [
        partial(body, [prompt], run_manager=run_manager, **options)
        if "run_manager" in signature(body).parameters
        else partial(body, [prompt], stop=options.get("stop"))
        for body in (model._generate, model._agenerate)
    ]


def invocation_params(model: BaseChatModel | BaseLLM, options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a model's call, as its start callback would be given them."""
    callback_options = ("callbacks", "tags", "metadata", "run_name", "run_id")
    given = {name: value for name, value in options.items() if name not in callback_options}
    return dict(model._get_invocation_params(**given) if isinstance(model, BaseChatModel) else model.asdict() | given)


def visible_arguments(tool: BaseTool, given: dict[str, Any]) -> dict[str, Any]:
    """A tool's arguments without the injected ones, as callbacks see them."""
    return dict(tool._filter_injected_args(given))


def injected_arguments(tool: BaseTool) -> tuple[Mapping[str, str | None], str | None, str | None]:
    """The parameters that take the state (and which field), the store and the runtime."""
    from langgraph.prebuilt.tool_node import _get_all_injected_args

    found = _get_all_injected_args(tool)
    return found.state, found.store, found.runtime


def config_parameter(function: Callable[..., Any]) -> str | None:
    """The name of the parameter by which a tool's code takes its `RunnableConfig`, if it has one."""
    from langchain_core.tools.base import _get_runnable_config_param

    return _get_runnable_config_param(function)


def format_tool_output(content: object, artifact: object, tool_call_id: str | None, name: str) -> Any:
    """A tool's result as LangChain hands it on: in a `ToolMessage`, if a model asked for the call."""
    from langchain_core.tools.base import _format_output

    return _format_output(content, artifact, tool_call_id, name, "success")


def runtime_state(injected: Any) -> Any:
    """The state that a `ToolRuntime` holds. Any other injected value is given back as it is."""
    return injected.state if any(kind.__name__ == "ToolRuntime" for kind in type(injected).__mro__) else injected
