"""What an intervention says: a kind, a target and a payload. `docs/interventions.md` gives the effects."""

import inspect
import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self, Unpack, get_args

from pydantic import Field, ValidationError, field_validator, model_serializer, model_validator
from pydantic.alias_generators import to_snake

from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.records import intervention_keys as keys
from langgraph_multiverse.records.base import Spec, check_storable, explain, nearest, snake_keys
from langgraph_multiverse.records.in_process import from_stored, is_in_process, to_stored
from langgraph_multiverse.records.patch import check_ops, check_pointer
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, CallKind, Step
from langgraph_multiverse.values.hashing import ROLES, plain


class Target(Spec):
    """What an intervention acts on. Every key that is given must hold. It means each match from the fork point on."""

    step: int | str | None = None
    """A step, by its index or hash, and what runs inside it."""
    node: str | None = None
    """A node at any depth, and what runs inside it. `"research/model"` names a path."""
    call: str | None = None
    """One call, by its `Call.id`."""
    call_kind: CallKind | None = None
    """The calls of one kind."""
    tool: str | None = None
    """A tool or effect, by name. Among messages, its results."""
    tool_call_id: str | None = None
    """One call of a tool."""
    message: str | None = None
    """A message, by its id."""
    role: str | None = None
    """The messages of `user`, `assistant`, `system` or `tool`."""
    text: str | None = Field(default=None, min_length=1)
    """What holds this text, in this letter case."""
    artifact: str | None = None
    """What has this content hash, as `Run.targets` lists it."""
    namespace: tuple[str, ...] | None = None
    """A namespace of the memory store, or its beginning."""
    key: str | None = None
    """A key of the memory store."""
    pointer: str | None = None
    """A part of the state or input, as a JSON Pointer (RFC 6901)."""
    turn: int | None = None
    """A turn, from 0."""
    snapshot: str | None = None
    """The step that a snapshot names."""
    occurrence: int | None = None
    """One of the matches in the base run, from 0, or negative from the end."""

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Let a `Step` or a `Call` stand for its index or id, and take any spelling of a role or a kind."""
        if isinstance(step := data.get("step"), Step):
            data["step"] = step.index
        if isinstance(call := data.get("call"), Call):
            data["call"] = call.id
        if isinstance(namespace := data.get("namespace"), str):
            data["namespace"] = (namespace,)
        if isinstance(role := data.get("role"), str):
            data["role"] = ROLES.get(role.lower(), role.lower())
        if isinstance(kind := data.get("call_kind"), str):
            data["call_kind"] = kind.lower()
        if isinstance(pointer := data.get("pointer"), str):
            check_pointer(pointer)
        return data

    def to_mapping(self) -> dict[str, Any]:
        """The keys that are given, as plain data."""
        return self.model_dump(mode="json", exclude_none=True)


_PAYLOADS = ("value", "merge", "ops")


class _NotGiven:
    """The default that a signature shows for `value`, since `None` is a value like any other."""

    def __repr__(self) -> str:
        return "<not given>"


def _signature(keywords: Mapping[str, Any]) -> inspect.Signature:
    order = [*Target.model_fields, *_PAYLOADS, "target", "expected_base_hash"]
    types = {**keywords, "target": Target | Mapping[str, Any] | None}
    return inspect.Signature(
        [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=_NotGiven() if name == "value" else None,
                annotation=types[name],
            )
            for name in order
            if name in keywords
        ]
    )


class Intervention(Spec):
    """One change to a run. Target keys may be given directly: `ToolMask(tool="refund")`."""

    kind: str
    """The name of its class in files, such as `tool_mask`."""
    target: Target = Field(default_factory=Target)
    """What it acts on."""
    value: Any = None
    """The payload that replaces what is matched."""
    merge: dict[str, Any] | None = None
    """The payload whose keys are set in the mapping that is matched."""
    ops: tuple[dict[str, Any], ...] | None = None
    """The payload that edits what is matched: JSON Patch operations, `replace_text` and `mask_span`."""
    expected_base_hash: str | None = None
    """Forking is refused unless the first match, its step or its run has this hash."""

    target_keys: ClassVar[frozenset[str]] = frozenset()
    """The keys that this kind's target may have."""
    needs_one_of: ClassVar[frozenset[str]] = frozenset()
    """The keys of which this kind's target must have one."""
    payloads: ClassVar[tuple[str, ...]] = _PAYLOADS
    """The payloads of which this kind takes one. A mask takes none."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Take the target keys, the payloads and the signature from the keywords that `__init__` declares."""
        super().__pydantic_init_subclass__(**options)
        for declared in get_args(cls.__init__.__annotations__.get("fields")):
            keywords = declared.__annotations__
            cls.target_keys = frozenset(keywords.keys() & Target.model_fields.keys())
            cls.payloads = tuple(name for name in _PAYLOADS if name in keywords)
            cls.__signature__ = signature = _signature(keywords)
            # Pydantic makes the class's signature again from this one, when it builds the model.
            own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
            vars(cls.__init__)["__signature__"] = signature.replace(parameters=[own, *signature.parameters.values()])

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            name = type(self).model_fields["kind"].default
            raise InterventionError(f"{name}: {explain(error, Intervention, Target)}") from None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Move the keys that were given directly into `target`."""
        check_storable(data)
        flat = {key: data.pop(key) for key in list(data) if key in Target.model_fields}
        target = data.get("target") or {}
        if isinstance(target, Target):
            target = target.to_mapping()
        data["target"] = {**target, **flat} if isinstance(target, Mapping) else target
        if "value" in data:
            data["value"] = from_stored(data["value"])
        if isinstance(data.get("ops"), dict):
            data["ops"] = [data["ops"]]
        return data

    @field_validator("ops")
    @classmethod
    def _check_ops(cls, ops: tuple[dict[str, Any], ...] | None) -> tuple[dict[str, Any], ...] | None:
        if ops is not None:
            check_ops(ops)
        return ops

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        named = {key for key, value in self.target if value is not None}
        if foreign := sorted(named - self.target_keys):
            raise ValueError(f"its target cannot have {foreign[0]!r}. {nearest(foreign[0], sorted(self.target_keys))}")
        if self.needs_one_of and not named & self.needs_one_of:
            raise ValueError(f"its target needs {' or '.join(sorted(self.needs_one_of))}.")
        given = self._given_payloads()
        if not self.payloads and given:
            raise ValueError(f"it takes a target only; remove {given[0]!r}.")
        if self.payloads and (len(given) != 1 or given[0] not in self.payloads):
            raise ValueError(f"give exactly one of {', '.join(self.payloads)}.")
        return self

    def _given_payloads(self) -> list[str]:
        stated = self.model_fields_set
        return [name for name in _PAYLOADS if name in stated and (name == "value" or getattr(self, name))]

    @property
    def payload(self) -> dict[str, Any]:
        """`{"value": ...}`, `{"merge": ...}`, `{"ops": ...}`, or nothing for a mask."""
        return {name: getattr(self, name) for name in self._given_payloads()}

    def _stored_payload(self) -> dict[str, Any]:
        return {k: to_stored(v) if is_in_process(v) else plain(v) for k, v in self.payload.items()}

    @model_serializer
    def to_mapping(self) -> dict[str, Any]:
        """The plain form, which files and the CLI hold."""
        payload = self._stored_payload()
        expected = {"expected_base_hash": self.expected_base_hash} if self.expected_base_hash else {}
        return {"kind": self.kind, "target": self.target.to_mapping(), **payload, **expected}

    def __repr_args__(self) -> list[tuple[str, Any]]:
        return [*self.target.to_mapping().items(), *self._stored_payload().items()]

    def __str__(self) -> str:
        arguments = (f"{key}={json.dumps(plain(value), ensure_ascii=False)}" for key, value in self.__repr_args__())
        return f"{self.kind}({', '.join(arguments)})"

    @property
    def brief(self) -> str:
        """Its text, cut short for errors, in which a long payload would hide the cause."""
        text = str(self)
        return text if len(text) <= 300 else f"{text[:300]}...)"

    def __hash__(self) -> int:
        return hash(str(self))


class ContextMask(Intervention):
    """Leaves matching messages out of model requests. The state keeps them.

    For example, `ContextMask(text="old quote")`.
    """

    kind: Literal["context_mask"] = "context_mask"
    needs_one_of = frozenset({"message", "role", "text", "artifact", "tool", "tool_call_id", "occurrence"})

    def __init__(self, /, **fields: Unpack[keys.MessageKeys]) -> None:
        super().__init__(**fields)


class MessagePatch(Intervention):
    """Changes a message once, as it enters the state, or in requests if it never does.

    For example, `MessagePatch(role="user", text="Paris", value="Book Oslo.")`.
    """

    kind: Literal["message_patch"] = "message_patch"

    def __init__(self, /, **fields: Unpack[keys.MessageEdit]) -> None:
        super().__init__(**fields)


class PromptPatch(Intervention):
    """Changes the system or developer prompt in model requests.

    For example, `PromptPatch(value="Be exact.")`.
    """

    kind: Literal["prompt_patch"] = "prompt_patch"

    def __init__(self, /, **fields: Unpack[keys.PromptEdit]) -> None:
        super().__init__(**fields)


class PromptClauseMask(Intervention):
    """Takes one clause out of the prompt in model requests.

    For example, `PromptClauseMask(text="Always round up.")`.
    """

    kind: Literal["prompt_clause_mask"] = "prompt_clause_mask"
    needs_one_of = frozenset({"text", "artifact"})

    def __init__(self, /, **fields: Unpack[keys.PromptKeys]) -> None:
        super().__init__(**fields)


class MemoryMask(Intervention):
    """Hides items of the memory store from `get` and `search`.

    For example, `MemoryMask(key="diet")`.
    """

    kind: Literal["memory_mask"] = "memory_mask"

    def __init__(self, /, **fields: Unpack[keys.MemoryKeys]) -> None:
        super().__init__(**fields)


class StateMask(Intervention):
    """Blanks a part of the state before a node runs, and keeps its structure.

    For example, `StateMask(node="plan", pointer="/profile")`.
    """

    kind: Literal["state_mask"] = "state_mask"
    needs_one_of = frozenset({"pointer"})

    def __init__(self, /, **fields: Unpack[keys.StateKeys]) -> None:
        super().__init__(**fields)


class StatePatch(Intervention):
    """Changes a part of the state before a node runs, with no reducer.

    For example, `StatePatch(node="plan", pointer="/limit", value=5)`.
    """

    kind: Literal["state_patch"] = "state_patch"

    def __init__(self, /, **fields: Unpack[keys.StateEdit]) -> None:
        super().__init__(**fields)


class ToolArgsPatch(Intervention):
    """Changes a tool call's arguments, both in the model's proposal and in the execution.

    For example, `ToolArgsPatch(tool="get_fare", merge={"city": "Oslo"})`.
    """

    kind: Literal["tool_args_patch"] = "tool_args_patch"

    def __init__(self, /, **fields: Unpack[keys.ToolCallEdit]) -> None:
        super().__init__(**fields)


class ToolMask(Intervention):
    """Does not offer a tool to the model. A call to it gets an error result.

    For example, `ToolMask(tool="get_fare")`.
    """

    kind: Literal["tool_mask"] = "tool_mask"
    needs_one_of = frozenset({"tool", "text", "artifact"})

    def __init__(self, /, **fields: Unpack[keys.ToolKeys]) -> None:
        super().__init__(**fields)


class ToolSchemaPatch(Intervention):
    """Shows the model another description of a tool, or other parameters.

    For example, `ToolSchemaPatch(tool="get_fare", merge={"description": "One-way fares."})`.
    """

    kind: Literal["tool_schema_patch", "tool_schema_edit"] = "tool_schema_patch"

    def __init__(self, /, **fields: Unpack[keys.ToolEdit]) -> None:
        super().__init__(**fields)


class ToolSchemaEdit(ToolSchemaPatch):
    """Another name for `ToolSchemaPatch`."""

    kind: Literal["tool_schema_edit"] = "tool_schema_edit"

    def __init__(self, /, **fields: Unpack[keys.ToolEdit]) -> None:
        super().__init__(**fields)


class ToolResultSubstitution(Intervention):
    """Gives a tool call another result. With `value`, the tool does not run.

    For example, `ToolResultSubstitution(tool="get_fare", value="120 USD")`.
    """

    kind: Literal["tool_result_substitution"] = "tool_result_substitution"

    def __init__(self, /, **fields: Unpack[keys.ToolCallEdit]) -> None:
        super().__init__(**fields)


class RetrievalSubstitution(Intervention):
    """Changes or drops one retrieved chunk, or replaces all that a retriever returns.

    For example, `RetrievalSubstitution(text="30 days", value="Refunds take 14 days.")`.
    """

    kind: Literal["retrieval_substitution"] = "retrieval_substitution"

    def __init__(self, /, **fields: Unpack[keys.ContentEdit]) -> None:
        super().__init__(**fields)


class ModelConfigPatch(Intervention):
    """Asks the model with other settings, or with `value` asks another model.

    For example, `ModelConfigPatch(merge={"temperature": 0})`.
    """

    kind: Literal["model_config_patch", "model_config_change"] = "model_config_patch"

    def __init__(self, /, **fields: Unpack[keys.CallEdit]) -> None:
        super().__init__(**fields)


class ModelConfigChange(ModelConfigPatch):
    """Another name for `ModelConfigPatch`."""

    kind: Literal["model_config_change"] = "model_config_change"

    def __init__(self, /, **fields: Unpack[keys.CallEdit]) -> None:
        super().__init__(**fields)


class ModelResponseSubstitution(Intervention):
    """Gives a model call another answer. With `value`, the model is not asked.

    For example, `ModelResponseSubstitution(step=3, value="No.")`.
    """

    kind: Literal["model_response_substitution"] = "model_response_substitution"

    def __init__(self, /, **fields: Unpack[keys.ReplyEdit]) -> None:
        super().__init__(**fields)


class PolicyOverride(Intervention):
    """Replays the matching calls under another policy.

    For example, `PolicyOverride(node="model", merge={"models": "resample"})`.
    """

    kind: Literal["policy_override"] = "policy_override"

    def __init__(self, /, **fields: Unpack[keys.CallSettings]) -> None:
        super().__init__(**fields)

    @property
    def policy(self) -> ReplayPolicy:
        """The payload as a policy."""
        given = self.merge or self.value
        if not isinstance(given, ReplayPolicy | Mapping):
            raise InterventionError('policy_override takes policy fields, such as merge={"models": "resample"}.')
        return given if isinstance(given, ReplayPolicy) else ReplayPolicy(**{str(key): given[key] for key in given})

    def _stored_payload(self) -> dict[str, Any]:
        fields = self.policy.to_mapping()
        return {"merge" if fields else "value": fields}


class InputPatch(Intervention):
    """Changes the input of a turn.

    For example, `InputPatch(turn=0, pointer="/question", value="And to Oslo?")`.
    """

    kind: Literal["input_patch"] = "input_patch"

    def __init__(self, /, **fields: Unpack[keys.InputEdit]) -> None:
        super().__init__(**fields)


class HumanDecisionSubstitution(Intervention):
    """Gives another answer to `interrupt()`, or a first one to a question that is still open.

    For example, `HumanDecisionSubstitution(node="approve", value="no")`.
    """

    kind: Literal["human_decision_substitution"] = "human_decision_substitution"

    def __init__(self, /, **fields: Unpack[keys.ContentEdit]) -> None:
        super().__init__(**fields)


class LatencyOrErrorInjection(Intervention):
    """Makes matching calls fail, or take longer.

    For example, `LatencyOrErrorInjection(tool="get_fare", value={"error": "TimeoutError"})`.
    """

    kind: Literal["latency_or_error_injection"] = "latency_or_error_injection"

    def __init__(self, /, **fields: Unpack[keys.CallSettings]) -> None:
        super().__init__(**fields)


class CheckpointResume(Intervention):
    """Goes on from a named snapshot, of this run or another.

    For example, `CheckpointResume(snapshot="before refund")`.
    """

    kind: Literal["checkpoint_resume"] = "checkpoint_resume"
    needs_one_of = frozenset({"snapshot"})

    def __init__(self, /, **fields: Unpack[keys.SnapshotKeys]) -> None:
        super().__init__(**fields)


_CLASSES: list[type[Intervention]] = [*Intervention.__subclasses__(), ToolSchemaEdit, ModelConfigChange]
KINDS: dict[str, type[Intervention]] = {kind.model_fields["kind"].default: kind for kind in _CLASSES}


def parse_intervention(given: Intervention | Mapping[str, Any]) -> Intervention:
    """The typed form of an intervention given in either form."""
    if isinstance(given, Intervention) and type(given) is not Intervention:
        return given
    if not isinstance(given, Mapping):
        raise InterventionError(
            f"An intervention is one of the typed classes or a mapping with a 'kind', not {type(given).__name__}."
        )
    try:
        fields = snake_keys(dict(given))
    except ValueError as error:
        raise InterventionError(str(error)) from None
    written = str(fields.pop("kind", "")).strip()
    by_letters = {name.replace("_", ""): kind for name, kind in KINDS.items()}
    kind = by_letters.get("".join(filter(str.isalpha, written.lower())))
    if kind is None:
        raise InterventionError(f"Unknown intervention kind {written!r}. {nearest(to_snake(written), KINDS)}")
    return kind(**fields)
