"""What a provider would do inside a model call, where no guard on this machine can see it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from langchain_core.tools import BaseTool

from langgraph_multiverse.providers.messages import EDITED
from langgraph_multiverse.providers.tools import built_in_kind, definition_of, one_by_one, tool_name

# From the tool types of the OpenAI, Anthropic and Gemini SDKs, without their dates. A type not listed counts as acting.
_RUN_BY_THE_GRAPH = frozenset(
    {
        *("namespace", "local_shell", "apply_patch", "computer", "computer_use", "computer_use_preview"),
        *("bash", "text_editor", "memory", "cache_point"),
    }
)
_READ_ONLY = frozenset(
    {
        *("web_search", "web_search_preview", "web_fetch", "file_search", "image_generation", "clock", "advisor"),
        *("tool_search", "tool_search_tool_bm25", "tool_search_tool_regex", "url_context", "retrieval"),
        *("google_search", "google_search_retrieval", "google_maps", "enterprise_web_search"),
    }
)
_SANDBOXES = frozenset({"code_interpreter", "code_execution", "shell"})
_DATE = re.compile(r"_\d{4}_?\d\d_?\d\d$")
_FIELDS = ("mcp_servers", "container", "reuse_last_container", "agent", "environment", "conversation_id")
"""Settings that a chat model keeps as fields of its own, and mostly leaves out of its invocation parameters."""


def settings_of(model: object, options: Mapping[str, Any]) -> dict[str, Any]:
    """A call's settings, from wherever a client takes them. Later sources win, as they do in the clients."""
    fields = vars(model)
    given = {name: fields[name] for name in (*_FIELDS, "extra_body") if fields.get(name)}
    given |= {**(fields.get("model_kwargs") or {}), **options}
    return given | dict(given.get("extra_body") or {})


def acting_tools(settings: Mapping[str, Any]) -> list[str]:
    """The names of the tools that the provider would run itself, and that can change something outside the call."""
    names = [_server_name(server) for server in settings.get("mcp_servers") or ()]
    for tool in one_by_one(
        definition_of(each)
        for each in settings.get("tools") or ()
        if not callable(each) and not isinstance(each, BaseTool)
    ):
        if kind := built_in_kind(tool):
            names += _acting(_DATE.sub("", kind), tool, settings)
    if isinstance(agent := settings.get("agent"), str):
        names.append(agent)  # Gemini's hosted agents have tools of their own.
    return list(dict.fromkeys(names))


def kept_history(settings: Mapping[str, Any]) -> str | None:
    """The setting that makes the provider add this call to a conversation that it keeps.

    `previous_response_id` is none: a response that goes on from another leaves that one as it was.
    """
    return next((name for name in ("conversation", "conversation_id") if settings.get(name)), None)


def follows_edited_answer(settings: Mapping[str, Any]) -> bool:
    """Whether the graph's own code asks the provider to go on from an answer of which it has only the original."""
    return str(settings.get("previous_response_id")).startswith(EDITED)


def without_masked_servers(settings: Mapping[str, Any], tools: list[Any]) -> dict[str, Any]:
    """The settings to override once only these tools are left. Anthropic keeps an MCP server apart from its toolset."""
    before, after = (
        {tool.get("mcp_server_name") for tool in side if built_in_kind(tool) == "mcp_toolset"}
        for side in (settings.get("tools") or (), tools)
    )
    if not (masked := before - after):
        return {}
    return {"mcp_servers": [s for s in settings.get("mcp_servers") or () if _server_name(s) not in masked] or None}


def _acting(kind: str, tool: Mapping[str, Any], settings: Mapping[str, Any]) -> Iterator[str]:
    """The names under which one built-in tool can act outside the call. A tool that only reads has none."""
    if kind == "mcp_servers":
        yield from map(_server_name, tool.get("mcp_servers") or tool.get("mcpServers") or ())
    elif kind in _SANDBOXES:
        if _outlives_the_call(tool, settings):
            yield kind
    elif kind not in _RUN_BY_THE_GRAPH | _READ_ONLY:
        yield str(tool.get("server_label") or tool.get("mcp_server_name") or tool_name(tool))


def _outlives_the_call(sandbox: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Whether code that the provider runs can leave anything behind.

    Code is harmless in a new container with no network. It is not in one that the real run goes on using.
    """
    container = sandbox.get("container") or sandbox.get("environment") or settings.get("container") or {}
    if not isinstance(container, Mapping) or settings.get("reuse_last_container") or settings.get("environment"):
        return True
    is_online = (container.get("network_policy") or {}).get("type", "disabled") != "disabled"
    return is_online or bool(container.get("id") or container.get("container_id"))


def _server_name(server: object) -> str:
    return str((server.get("name") if isinstance(server, Mapping) else getattr(server, "name", None)) or "mcp_servers")
