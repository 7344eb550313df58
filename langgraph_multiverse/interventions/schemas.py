"""The types that a graph declares for its state."""

from collections.abc import Mapping
from typing import Annotated, Any

from langchain_core.messages import BaseMessage
from langgraph.channels import BaseChannel, LastValue

from langgraph_multiverse.journal.state import is_field


def state_types(channels: Mapping[str, Any], schema: object = None) -> dict[str, Any]:
    """By field, the type of a graph's state. A pydantic schema's constraints hold where there is no reducer."""
    types = {name: _holds(channel) for name, channel in channels.items() if is_field(name) and hasattr(channel, "typ")}
    for name, field in getattr(schema, "model_fields", {}).items():
        if name in types and isinstance(channels[name], LastValue):
            types[name] = Annotated[field.annotation, field]
    return types


def input_types(channels: Mapping[str, Any], schema: object = None) -> dict[str, Any]:
    """By field, the type of a graph's input. A reducer may take any type, so only the other fields set a rule."""
    types = state_types(channels, schema)
    return {name: kind if isinstance(channels[name], LastValue) else Any for name, kind in types.items()}


def _holds(channel: BaseChannel[Any, Any, Any]) -> Any:
    kind = channel.ValueType
    # Validating LangChain's union of message types would refuse the dicts and tuples that reducers accept.
    return list if BaseMessage.__module__.rpartition(".")[0] in repr(kind) and "list" in repr(kind).lower() else kind
