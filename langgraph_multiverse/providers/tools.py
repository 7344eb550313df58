"""Tool definitions in each provider's format: functions that the graph runs, and the provider's built-in tools."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import BaseModel
from pydantic.alias_generators import to_snake

_FUNCTION_KEYS = frozenset({"name", "title", "function", "toolSpec", "function_declarations"})


def definition_of(tool: Any) -> dict[str, Any]:
    """A tool as a mapping. One that is a mapping already keeps its provider's format."""
    if isinstance(tool, dict):
        return tool
    if isinstance(tool, BaseModel) and not isinstance(tool, BaseTool):
        return tool.model_dump(exclude_none=True)  # Gemini's own `Tool`.
    definition = convert_to_openai_tool(tool)
    extras = getattr(tool, "extras", None) or {}
    if "cache_control" in extras and (function := definition.get("function")):
        # Only Anthropic's format has room for it.
        head = {"name": function["name"], "description": function.get("description", "")}
        return {**head, "input_schema": function["parameters"], **extras}
    return definition


def built_in_kind(tool: object) -> str | None:
    """The type of a provider's own tool, such as `mcp` or `google_search`. None for a function."""
    if not isinstance(tool, Mapping):
        return None
    given = {key: value for key, value in tool.items() if value is not None}
    if isinstance(kind := given.get("type"), str):
        return None if kind in ("function", "custom", "object") else kind
    # Gemini spells a built-in tool as `{"google_search": {}}`.
    return next((to_snake(key) for key in given), None) if given.keys().isdisjoint(_FUNCTION_KEYS) else None


def tool_name(tool: object) -> str:
    """The name by which a target selects a tool. A built-in tool that has none goes by its type."""
    if not isinstance(tool, dict):
        return str(getattr(tool, "name", tool))
    body = tool.get("function", tool)
    return str(body.get("name") or body.get("type") or built_in_kind(tool))


def tool_description(tool: object) -> str:
    """What the model is told about a tool. Most built-in tools have nothing."""
    definition = definition_of(tool)
    return str(definition.get("function", definition).get("description") or "")


def chosen_tool(choice: Any) -> str | None:
    """A `tool_choice` in any provider's spelling, as `bind_tools` takes it."""
    if isinstance(choice, list):
        return str(choice[0]) if len(choice) == 1 else "any"  # Gemini's list of allowed functions.
    if isinstance(choice, dict):
        choice = choice.get("function", choice).get("name") or choice.get("type")
    return "any" if choice in ("required", True) else choice or None


def one_by_one(tools: Iterable[Any]) -> list[Any]:
    """The tools, with each group of Gemini's `function_declarations` spelled as single functions."""
    found = []
    for tool in tools:
        if isinstance(tool, dict) and (group := tool.get("function_declarations")):
            rest = {key: value for key, value in tool.items() if key != "function_declarations" and value is not None}
            found += [*map(definition_of, group), *([rest] if rest else ())]
        else:
            found.append(tool)
    return found


def portable(tools: Iterable[Any]) -> list[dict[str, Any]]:
    """The functions among the tools, in OpenAI's format, which every chat model's `bind_tools` takes."""
    return [convert_to_openai_tool(tool) for tool in one_by_one(tools) if not built_in_kind(tool)]
