"""What a replay may do when a request is not in the record."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field, ValidationError, field_serializer, field_validator

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.hashing import plain
from langgraph_multiverse.records.base import Spec, check_storable, explain
from langgraph_multiverse.records.in_process import InProcess, from_stored, is_in_process, to_stored


class ReplayPolicy(Spec):
    models: Literal["recorded", "reuse", "resample"] = "reuse"
    live_tools: tuple[str, ...] = ()
    stubs: dict[str, Any] = Field(default_factory=dict)
    """By tool or effect name: a function of the call's arguments, or a constant result."""
    pure_tools: tuple[str, ...] = ()
    """Tools whose result depends on their arguments alone, so that a recorded one never goes stale."""
    simulator: Any = None
    """A chat model, or its `provider:name`, that invents the result of a tool call that is not on record."""
    human: Callable[[Any], Any] | InProcess | None = None
    live_nodes: tuple[str, ...] = ()
    drift: Literal["continue", "stop"] = "continue"
    max_model_calls: int | None = Field(default=None, ge=0)
    max_tokens: int | None = Field(default=None, ge=0)
    max_steps: int | None = Field(default=None, ge=0)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise UsageError(f"This is not a valid policy: {explain(error, ReplayPolicy)}") from None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        check_storable(data)
        return data

    @field_validator("models", "drift", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("live_tools", "pure_tools", "live_nodes", mode="before")
    @classmethod
    def _one_name(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @field_validator("simulator", "human", mode="before")
    @classmethod
    def _read_object(cls, value: Any) -> Any:
        return from_stored(value)

    @field_validator("stubs", mode="after")
    @classmethod
    def _read_stubs(cls, stubs: dict[str, Any]) -> dict[str, Any]:
        return {name: from_stored(stub) for name, stub in stubs.items()}

    @field_serializer("simulator", "human", when_used="json")
    def _name_object(self, value: Any) -> Any:
        return to_stored(value) if is_in_process(value) else value

    @field_serializer("stubs", when_used="json")
    def _name_stubs(self, stubs: dict[str, Any]) -> dict[str, Any]:
        return {name: to_stored(stub) if is_in_process(stub) else plain(stub) for name, stub in stubs.items()}

    def overridden_by(self, other: "ReplayPolicy | None") -> "ReplayPolicy":
        """This policy, with each field that `other` states replaced."""
        if other is None or not other.model_fields_set:
            return self
        stated = {name: _at_hand(getattr(other, name), getattr(self, name)) for name in other.model_fields_set}
        if "stubs" in stated:
            stated["stubs"] = {name: _at_hand(stub, self.stubs.get(name)) for name, stub in other.stubs.items()}
        return self.model_copy(update=stated)

    def to_mapping(self) -> dict[str, Any]:
        """The stated fields as plain data. Functions and models are reduced to their names."""
        return self.model_dump(mode="json", exclude_unset=True)


def _at_hand(stated: Any, present: Any) -> Any:
    """A stored branch has only the name of a function or model. One of that name and role that is here is it."""
    is_same = isinstance(stated, InProcess) and is_in_process(present) and to_stored(present) == to_stored(stated)
    return present if is_same else stated
