"""What an intervention does to a run's text, and the intervention that does a part of that."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langgraph.store.base import Item

from langgraph_multiverse.analysis.inputs import NO_RESULT
from langgraph_multiverse.history.branches import bind_all
from langgraph_multiverse.interventions.binding import apply_to_request, fork_point_before, unbound
from langgraph_multiverse.interventions.bound import Location, Match
from langgraph_multiverse.interventions.dry_run import DryRun
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.interventions.objects import patch_object
from langgraph_multiverse.interventions.requests import ModelRequest
from langgraph_multiverse.interventions.responses import edit_reply
from langgraph_multiverse.providers.tools import tool_name
from langgraph_multiverse.records import interventions as kinds
from langgraph_multiverse.records.interventions import Intervention, Target
from langgraph_multiverse.records.patch import PatchError
from langgraph_multiverse.records.repair import Edit
from langgraph_multiverse.records.targets import text_of
from langgraph_multiverse.repair import wording
from langgraph_multiverse.replay.rollouts import RolloutRunner
from langgraph_multiverse.values.hashing import plain, role_of

Fix = tuple[Intervention, ...]


class TextChange(NamedTuple):
    """An intervention as the text that it removes and adds."""

    intervention: Intervention
    step: int
    """The index of the step at which it acts."""
    old: Any
    """What it matched: a text, a message, a tool's definition or any other value."""
    new: Any
    """What that becomes. None if it is taken away."""

    @property
    def before(self) -> str:
        return shown(self.old)

    @property
    def after(self) -> str:
        return shown(self.new)

    @property
    def size(self) -> int:
        """The characters of the words that it removes or adds."""
        return wording.distance(self.before, self.after)

    @property
    def is_mask(self) -> bool:
        """Whether it leaves nothing of what it matched."""
        return self.after in ("", "[]", NO_RESULT)

    @property
    def edit(self) -> Edit:
        """The change as a `Repair` reports it."""
        label = kind_of(self.intervention).subject or self.intervention.kind.replace("_", " ")
        if label == "tool":
            label = f"tool {tool_name(self.old)}"
        elif label == "message":
            label = f"{role_of(self.old)} message"
        return Edit(label=label, step=self.step, before=self.before, after=self.after)


def changes(runner: RolloutRunner, intervention: Intervention) -> list[TextChange]:
    """What an intervention does in a run: a change for each different thing that it matches, in order.

    It raises `InterventionError` if there is none.
    """
    bindings, fork_point = bind_all(runner.base_run, [intervention], None, whole=False)
    if not bindings or bindings[0].first is None:
        return [TextChange(intervention, fork_point.index, None, None)]
    binding, matches = bindings[0], [bindings[0].first]
    if intervention.target.occurrence is None:
        matches += [match for match in DryRun(runner.base_run, binding).of_run() if not match.misfit]
    found: dict[str, TextChange] = {}
    for match in matches:
        if (before := shown(match.value)) not in found:
            step = fork_point_before(runner.base_run.tree, match.location).index
            found[before] = TextChange(intervention, step, match.value, _patched(intervention, match))
    return list(found.values())


def shown(value: object) -> str:
    """Any target as the text that a person would compare."""
    if value is None:
        return ""
    if isinstance(value, Document | Item):
        return value.page_content if isinstance(value, Document) else shown(value.value)
    data = plain(value)
    if isinstance(data, dict) and (isinstance(value, BaseMessage) or data.keys() & {"role", "tool_calls"}):
        calls = [f"{call['name']}({shown(call.get('args', {}))})" for call in data.get("tool_calls") or ()]
        return "\n".join(filter(None, [text_of(data.get("content")), *calls]))
    if definition := _definition(data):
        schema = definition.get("parameters", definition.get("input_schema"))
        return f"{definition.get('description') or ''}\n{shown(schema)}".lstrip()
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def texts(change: TextChange) -> tuple[str, str] | None:
    """The text before and after, if `reworded` can make the change again with less of it."""
    intervention, old, new = change.intervention, change.old, change.new
    if kind_of(intervention).subject == "tool" and intervention.payload:
        was, now = _definition(old) or {}, _definition(new) or {}
        only_words = {**was, "description": ""} == {**now, "description": ""}
        return (was["description"], now.get("description") or "") if only_words and was.get("description") else None
    if isinstance(old, BaseMessage):
        wordy = not any(getattr(message, "tool_calls", None) for message in (old, new))
    else:
        wordy = bool(kind_of(intervention).edits & {"result", "documents"})
        wordy = wordy and isinstance(old, str | Document)
    return (change.before, "" if change.is_mask else change.after) if wordy and change.before else None


def reworded(change: TextChange, before: str, after: str) -> Intervention:
    """An intervention on the same thing as the change, which turns `before` into `after`."""
    intervention, operations = change.intervention, wording.replacements(before, after)
    if not change.is_mask:
        # A given value saves the call, which may be one that a replay cannot make.
        whole = kind_of(intervention).edits & {"result", "reply"}
        payload: dict[str, Any] = {"value": after} if whole else {"ops": operations}
        return type(intervention)(target=intervention.target, **payload)
    if isinstance(intervention, kinds.ContextMask):
        return kinds.MessagePatch(
            target=Target(role=role_of(change.old), text=operations[0]["old"].strip()), ops=operations
        )
    if isinstance(intervention, kinds.RetrievalSubstitution):
        return kinds.RetrievalSubstitution(target=Target(text=operations[0]["old"].strip()), ops=operations)
    return type(intervention)(target=intervention.target, ops=operations)


def diff(edits: list[Edit]) -> str:
    """The edits as the text of `Repair.diff`."""
    lines = []
    for edit in edits:
        lines += [f"@@ {edit.label}, step {edit.step}", *wording.diff_lines(edit.before, edit.after)]
    return "\n".join(lines)


def _definition(data: object) -> dict[str, Any] | None:
    """The name, description and schema of a tool, in OpenAI's or Anthropic's form. None for anything else."""
    body = data.get("function", data) if isinstance(data, dict) else None
    is_tool = isinstance(body, dict) and "name" in body and body.keys() & {"parameters", "input_schema"}
    return body if is_tool else None


def _patched(intervention: Intervention, match: Match) -> Any:
    """What the intervention makes of one thing that it matched."""
    payload = intervention.payload
    if kind_of(intervention).subject == "tool" and intervention.payload:
        return apply_to_request([intervention], ModelRequest([], [match.value]))[0].tools[0]
    if "reply" in kind_of(intervention).edits:
        anywhere = unbound(type(intervention)(**payload)).for_dry_run()
        return edit_reply([anywhere], Location(), match.value)
    if payload and (isinstance(match.value, BaseMessage) or "value" not in payload):
        with suppress(PatchError):
            return patch_object(payload, match.value)
    return next((intervention.to_mapping()[name] for name in payload), None)
