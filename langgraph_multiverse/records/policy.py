"""What a replay may do when a request is not in the record."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from langchain_core.runnables import Runnable
from pydantic import BaseModel, Field, ValidationError, field_serializer, field_validator

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.base import Spec, check_storable, explain
from langgraph_multiverse.records.in_process import InProcess, from_stored, is_in_process, to_stored
from langgraph_multiverse.values.hashing import plain

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

USER_PARAMETERS = ("messages", "outputs", "recorded", "run")


class PolicyKeys(TypedDict, total=False):
    """The keywords of `ReplayPolicy`, for editors and type checkers. Its fields say what each means."""

    models: Literal["recorded", "reuse", "resample"]
    live_tools: str | Iterable[str]
    stubs: Mapping[str, object]
    pure_tools: str | Iterable[str]
    simulator: "BaseChatModel | str | bool | None"
    sandbox: Callable[..., AbstractContextManager[object] | AbstractAsyncContextManager[object]] | None
    user: "Callable[..., object] | BaseChatModel | str | None"
    human: Callable[[Any], object] | InProcess | None
    live_nodes: str | Iterable[str]
    drift: Literal["continue", "stop"]
    max_model_calls: int | None
    max_tokens: int | None
    max_steps: int | None


class ReplayPolicy(Spec):
    """What a replay may do about a call that is not on record, and who speaks after a reply that is not."""

    models: Literal["recorded", "reuse", "resample"] = "reuse"
    """When the model is asked: never (`recorded`), for a request that is not on record (`reuse`), or always from the
    fork point on (`resample`).
    """
    live_tools: tuple[str, ...] = ()
    """Tools and effects whose new calls run for real."""
    stubs: dict[str, Any] = Field(default_factory=dict)
    """Answers to new calls. By tool or effect name: a function of the call's arguments, or a constant result."""
    pure_tools: tuple[str, ...] = ()
    """Tools whose result depends on their arguments alone, so that a recorded one never goes stale."""
    simulator: Any = None
    """A chat model that invents the result of a call that is not on record, its name, or True for the assistant."""
    sandbox: Any = None
    """A context manager function of the base run, sync or async, that yields a `Sandbox` for each replay."""
    user: Any = None
    """Who answers a new reply: a function, a chat model, its `provider:name`, or "recorded" for the recorded turns."""
    human: Callable[[Any], Any] | InProcess | None = None
    """A function of the question that answers an `interrupt()` which is not on record."""
    live_nodes: tuple[str, ...] = ()
    """Nodes whose own code may connect, write and start processes."""
    drift: Literal["continue", "stop"] = "continue"
    """With `stop`, the replay ends at the first request that is not on record."""
    max_model_calls: int | None = Field(default=None, ge=0)
    """The replay ends as `stopped` after so many live model calls."""
    max_tokens: int | None = Field(default=None, ge=0)
    """Or after so many live tokens."""
    max_steps: int | None = Field(default=None, ge=0)
    """Or after so many steps."""

    def __init__(self, /, **fields: Unpack[PolicyKeys]) -> None:
        try:
            BaseModel.__init__(self, **fields)
        except ValidationError as error:
            raise UsageError(f"This is not a valid policy: {explain(error, ReplayPolicy)}") from None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Refuse what could not be stored with a branch."""
        check_storable(data)
        return data

    @field_validator("models", "drift", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("live_tools", "pure_tools", "live_nodes", mode="before")
    @classmethod
    def _one_name(cls, value: object) -> object:
        return (value,) if isinstance(value, str) else value

    @field_validator("simulator", "sandbox", "user", "human", mode="before")
    @classmethod
    def _read_object(cls, value: object) -> object:
        return from_stored(value)

    @field_validator("simulator", mode="after")
    @classmethod
    def _false_is_none(cls, value: object) -> object:
        return None if value is False else value

    @field_validator("sandbox", mode="after")
    @classmethod
    def _check_sandbox(cls, value: object) -> object:
        if value is None or isinstance(value, InProcess):
            return value
        # What a decorated function returns can itself be called, as a decorator.
        if not callable(value) or isinstance(value, AbstractContextManager | AbstractAsyncContextManager):
            raise ValueError("each replay needs a sandbox of its own, so give the function that yields one, uncalled.")
        try:
            inspect.signature(value).bind("run")
        except TypeError:
            raise ValueError("the function takes one argument, the base run.") from None
        return value

    @field_validator("user", mode="after")
    @classmethod
    def _check_user(cls, value: object) -> object:
        if isinstance(value, str):
            return "recorded" if value.strip().lower() == "recorded" else value.strip()
        if value is None or isinstance(value, InProcess | Runnable):
            return value
        if not callable(value):
            raise ValueError('give a function, a chat model, its name, or "recorded".')
        for each in inspect.signature(value).parameters.values():
            is_needed = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
            if is_needed and each.name not in USER_PARAMETERS:
                raise ValueError(
                    f"{each.name!r} cannot be filled. Name its parameters from {', '.join(USER_PARAMETERS)}."
                )
        return value

    @field_validator("stubs", mode="after")
    @classmethod
    def _read_stubs(cls, stubs: dict[str, Any]) -> dict[str, Any]:
        return {name: from_stored(stub) for name, stub in stubs.items()}

    @field_serializer("simulator", "sandbox", "user", "human", when_used="json")
    def _name_object(self, value: object) -> object:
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

    def objects(self) -> dict[str, Any]:
        """By role, its functions and models, or the names that stand for them."""
        roles = {role: getattr(self, role) for role in ("simulator", "sandbox", "user", "human")}
        given = {f"the stub for {name}": stub for name, stub in self.stubs.items()} | roles
        return {role: value for role, value in given.items() if is_in_process(value)}

    def to_mapping(self) -> dict[str, Any]:
        """The stated fields as plain data. Functions and models are reduced to their names."""
        return self.model_dump(mode="json", exclude_unset=True)


def _at_hand(stated: object, present: object) -> object:
    """A stored branch has only the name of a function or model. One of that name and role that is here is it."""
    is_same = isinstance(stated, InProcess) and is_in_process(present) and to_stored(present) == to_stored(stated)
    return present if is_same else stated
