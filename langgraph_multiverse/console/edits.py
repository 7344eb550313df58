"""An edit made in place, as an intervention."""

import json
from typing import Any, Literal, NamedTuple

from jsonpointer import JsonPointerException, resolve_pointer

from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import NotFoundError, UsageError
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.interventions import Intervention, parse_intervention
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.render.digests import messages_in, proposals
from langgraph_multiverse.render.formats import as_data, laid_out
from langgraph_multiverse.values.hashing import digest, plain

_REPLACES_RESPONSE = {
    "tool": "tool_result_substitution",
    "effect": "tool_result_substitution",
    "retriever": "retrieval_substitution",
    "human": "human_decision_substitution",
}


class EditLocation(Record):
    """Where a value stands on a page."""

    id: str
    step: int
    part: Literal["message", "request", "response", "input", "state"]
    call: int = 0
    position: int = 0
    pointer: str = ""


class Editable(NamedTuple):
    """Something in a step that the console offers to edit."""

    label: str
    kind: str
    target: dict[str, Any]
    value: Any

    @property
    def is_json(self) -> bool:
        """Whether the value is other than text, and so is edited as JSON."""
        return not isinstance(self.value, str)

    @property
    def holds_json(self) -> bool:
        """Whether it is text that can be laid out as JSON, and then put back letter for letter."""
        return not self.is_json and _on_one_line(self.value) == self.value and as_data(self.value) is not self.value

    @property
    def text(self) -> str:
        """What the editor shows."""
        return laid_out(as_data(self.value)) if self.is_json or self.holds_json else str(self.value)

    def changed_to(self, text: str) -> Intervention:
        """The intervention that gives it the value which was typed."""
        if not self.is_json and "\r\n" in self.value and "\n" not in self.value.replace("\r\n", ""):
            text = text.replace("\r\n", "\n").replace("\n", "\r\n")  # A text box gives every line break as LF.
        value = parse_json(text) if self.is_json else _on_one_line(text) if self.holds_json else text
        if json.dumps(value) == json.dumps(self.value):
            raise UsageError("Nothing has changed yet. To run on as it is, use “Redo from here”.")
        return parse_intervention({"kind": self.kind, "target": self.target, "value": value})


def _on_one_line(text: str) -> str:
    data = as_data(text)
    return text if data is text else json.dumps(data, ensure_ascii=False)


def parse_json(text: str) -> Any:
    """JSON that a person typed. The error says where it is wrong."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"This is not valid JSON: {error.msg}, at line {error.lineno}, column {error.colno}."
        ) from None
    except (RecursionError, ValueError):
        raise UsageError("This JSON is nested too deeply, or has too long a number.") from None


def editable(workspace: Workspace, run: Run, location: EditLocation) -> Editable:
    """The value at a place on a page, with the kind of intervention and the target that change it."""
    step = workspace.step(run, location.step)
    try:
        if location.part == "state":
            value = resolve_pointer(plain(workspace.reader.state(run, step.index)), location.pointer)
            return Editable(location.pointer, "state_patch", {"step": step.index, "pointer": location.pointer}, value)
        if location.part == "input":
            return _input(step.index, step.update, location.position)
        call = step.calls[location.call]
        return (
            _message(call.request["messages"][location.position])
            if location.part == "message"
            else _of_call(call, location)
        )
    except (LookupError, TypeError, JsonPointerException):
        raise NotFoundError(f"Step {step.index} has no such {location.part} to edit. Reload the page.") from None


def input_messages(given: object) -> list[dict[str, Any]]:
    """The messages of an input that holds nothing else."""
    if not isinstance(given, dict) or given.keys() != {"messages"}:
        return []
    return messages_in(("user", said) if isinstance(said := given["messages"], str) else said) or []


def _input(index: int, given: object, position: int) -> Editable:
    if messages := input_messages(given):
        edit = _message(messages[position])
        return edit._replace(kind="message_patch", target={"step": index, "artifact": digest(messages[position])})
    return Editable("the input", "input_patch", {"step": index}, given)


def _message(message: dict[str, Any]) -> Editable:
    if message["role"] == "system":
        return Editable("the system prompt", "prompt_patch", {"artifact": digest(message)}, message["content"])
    target = {"message": message["id"]} if message.get("id") else {"artifact": digest(message)}
    return Editable(f"the {message['role']} message", "message_patch", target, _spoken(message))


def _spoken(message: dict[str, Any]) -> Any:
    calls = proposals(message)
    return {"content": message["content"], "tool_calls": calls} if calls else message["content"]


def _of_call(call: Call, location: EditLocation) -> Editable:
    target = {"call": call.id}
    if location.part == "request":
        return Editable(f"the arguments of {call.name}", "tool_args_patch", target, call.request)
    if call.kind == "model":
        return Editable("the model's response", "model_response_substitution", target, _spoken(call.response))
    result = "" if call.error else call.response
    return Editable(f"the result of {call.name}", _REPLACES_RESPONSE[call.kind], target, result)
