"""What an intervention says: a kind, a target and a payload. `docs/interventions.md` gives the effects."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_serializer, model_validator
from pydantic.alias_generators import to_snake

from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.hashing import ROLES, plain
from langgraph_multiverse.records.base import Spec, check_storable, explain, nearest, snake_keys
from langgraph_multiverse.records.in_process import from_stored, is_in_process, to_stored
from langgraph_multiverse.records.patch import check_ops, check_pointer
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, CallKind, Step


class Target(Spec):
    """Every key that is given must hold."""

    step: int | str | None = None
    node: str | None = None
    call: str | None = None
    call_kind: CallKind | None = None
    tool: str | None = None
    tool_call_id: str | None = None
    message: str | None = None
    role: str | None = None
    text: str | None = Field(default=None, min_length=1)
    artifact: str | None = None
    namespace: tuple[str, ...] | None = None
    key: str | None = None
    pointer: str | None = None
    turn: int | None = None
    snapshot: str | None = None
    occurrence: int | None = None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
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
        return self.model_dump(mode="json", exclude_none=True)


_PLACE = frozenset({"step", "node", "turn", "snapshot", "occurrence"})
_CALL = _PLACE | {"call", "call_kind"}
_MESSAGE = _CALL | {"message", "role", "text", "artifact", "tool", "tool_call_id"}
_PROMPT = _CALL | {"message", "role", "text", "artifact"}
_TOOL_CALL = _CALL | {"tool", "tool_call_id", "text", "artifact"}
_OFFERED_TOOL = _CALL | {"tool", "text", "artifact"}
_CONTENT = _CALL | {"text", "artifact"}
_PAYLOADS = ("value", "merge", "ops")


class Intervention(Spec):
    """One change to a run. Target keys may be given directly: `ToolMask(tool="refund")`."""

    kind: str
    target: Target = Field(default_factory=Target)
    value: Any = None
    merge: dict[str, Any] | None = None
    ops: tuple[dict[str, Any], ...] | None = None
    expected_base_hash: str | None = None

    target_keys: ClassVar[frozenset[str]] = frozenset()
    needs_one_of: ClassVar[frozenset[str]] = frozenset()
    payloads: ClassVar[tuple[str, ...]] = _PAYLOADS

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            name = type(self).model_fields["kind"].default
            raise InterventionError(f"{name}: {explain(error, Intervention, Target)}") from None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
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
        keys = {key for key, value in self.target if value is not None}
        if foreign := sorted(keys - self.target_keys):
            raise ValueError(f"its target cannot have {foreign[0]!r}. {nearest(foreign[0], sorted(self.target_keys))}")
        if self.needs_one_of and not keys & self.needs_one_of:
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
        """For errors, in which a long payload would hide the cause."""
        text = str(self)
        return text if len(text) <= 300 else f"{text[:300]}...)"

    def __hash__(self) -> int:
        return hash(str(self))


class ContextMask(Intervention):
    kind: Literal["context_mask"] = "context_mask"
    target_keys = _MESSAGE
    needs_one_of = _MESSAGE - _CALL | {"occurrence"}
    payloads = ()


class MessagePatch(Intervention):
    kind: Literal["message_patch"] = "message_patch"
    target_keys = _MESSAGE


class PromptPatch(Intervention):
    kind: Literal["prompt_patch"] = "prompt_patch"
    target_keys = _PROMPT


class PromptClauseMask(Intervention):
    kind: Literal["prompt_clause_mask"] = "prompt_clause_mask"
    target_keys = _PROMPT
    needs_one_of = frozenset({"text", "artifact"})
    payloads = ()


class MemoryMask(Intervention):
    kind: Literal["memory_mask"] = "memory_mask"
    target_keys = _CONTENT | {"namespace", "key"}
    payloads = ()


class StateMask(Intervention):
    kind: Literal["state_mask"] = "state_mask"
    target_keys = _PLACE | {"pointer"}
    needs_one_of = frozenset({"pointer"})
    payloads = ()


class StatePatch(Intervention):
    kind: Literal["state_patch"] = "state_patch"
    target_keys = _PLACE | {"pointer"}


class ToolArgsPatch(Intervention):
    kind: Literal["tool_args_patch"] = "tool_args_patch"
    target_keys = _TOOL_CALL


class ToolMask(Intervention):
    kind: Literal["tool_mask"] = "tool_mask"
    target_keys = _OFFERED_TOOL
    needs_one_of = frozenset({"tool", "text", "artifact"})
    payloads = ()


class ToolSchemaPatch(Intervention):
    kind: Literal["tool_schema_patch", "tool_schema_edit"] = "tool_schema_patch"
    target_keys = _OFFERED_TOOL


class ToolSchemaEdit(ToolSchemaPatch):
    kind: Literal["tool_schema_edit"] = "tool_schema_edit"


class ToolResultSubstitution(Intervention):
    kind: Literal["tool_result_substitution"] = "tool_result_substitution"
    target_keys = _TOOL_CALL


class RetrievalSubstitution(Intervention):
    kind: Literal["retrieval_substitution"] = "retrieval_substitution"
    target_keys = _CONTENT


class ModelConfigPatch(Intervention):
    kind: Literal["model_config_patch", "model_config_change"] = "model_config_patch"
    target_keys = _CALL


class ModelConfigChange(ModelConfigPatch):
    kind: Literal["model_config_change"] = "model_config_change"


class ModelResponseSubstitution(Intervention):
    kind: Literal["model_response_substitution"] = "model_response_substitution"
    target_keys = _CONTENT | {"tool", "tool_call_id", "message"}


class PolicyOverride(Intervention):
    kind: Literal["policy_override"] = "policy_override"
    target_keys = _CALL | {"tool", "tool_call_id"}
    payloads = ("value", "merge")

    @property
    def policy(self) -> ReplayPolicy:
        given = self.merge or self.value
        if not isinstance(given, ReplayPolicy | Mapping):
            raise InterventionError('policy_override takes policy fields, such as merge={"models": "resample"}.')
        return given if isinstance(given, ReplayPolicy) else ReplayPolicy(**{str(key): given[key] for key in given})

    def _stored_payload(self) -> dict[str, Any]:
        fields = self.policy.to_mapping()
        return {"merge" if fields else "value": fields}


class InputPatch(Intervention):
    kind: Literal["input_patch"] = "input_patch"
    target_keys = frozenset({"step", "turn", "pointer", "text", "occurrence"})


class HumanDecisionSubstitution(Intervention):
    kind: Literal["human_decision_substitution"] = "human_decision_substitution"
    target_keys = _CONTENT


class LatencyOrErrorInjection(Intervention):
    kind: Literal["latency_or_error_injection"] = "latency_or_error_injection"
    target_keys = _CALL | {"tool", "tool_call_id"}
    payloads = ("value", "merge")


class CheckpointResume(Intervention):
    kind: Literal["checkpoint_resume"] = "checkpoint_resume"
    target_keys = needs_one_of = frozenset({"snapshot"})
    payloads = ()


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
