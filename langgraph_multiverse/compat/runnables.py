"""The private names of LangChain's messages, chat models and tools."""

from collections.abc import Mapping
from typing import Any

from langchain_core.utils.utils import _is_auto_id


def is_automatic_id(id: str | None) -> bool:
    """Whether a message's constructor made this id up."""
    return _is_auto_id(id)


MODEL_ANSWERS = ("_generate_with_cache", "_agenerate_with_cache")
"""Called once a chat model's start callback has fired, and before its cache and rate limiter."""
MODEL_EVENT_STREAMS = ("_chat_model_stream_v3", "_achat_model_stream_v3")


def invocation_params(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    callback_options = ("callbacks", "tags", "metadata", "run_name", "run_id")
    return dict(model._get_invocation_params(**{k: v for k, v in options.items() if k not in callback_options}))


def visible_arguments(tool: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A tool's arguments without the injected ones, as callbacks see them."""
    return dict(tool._filter_injected_args(given))


def injected_arguments(tool: Any) -> tuple[Mapping[str, str | None], str | None, str | None]:
    """The parameters that take the state (and which field), the store and the runtime."""
    from langgraph.prebuilt.tool_node import _get_all_injected_args

    found = _get_all_injected_args(tool)
    return found.state, found.store, found.runtime


def config_parameter(function: Any) -> str | None:
    from langchain_core.tools.base import _get_runnable_config_param

    return _get_runnable_config_param(function)


def format_tool_output(content: Any, artifact: Any, tool_call_id: str | None, name: str) -> Any:
    from langchain_core.tools.base import _format_output

    return _format_output(content, artifact, tool_call_id, name, "success")
