"""A fix as a small file, and applying that file to live requests."""

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import yaml
from langchain_core.messages import BaseMessage
from pydantic import Field

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.errors import FormatVersionError, InterventionError, StaleFixError
from langgraph_multiverse.interventions.binding import apply_to_request
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.interventions.requests import ModelRequest
from langgraph_multiverse.providers.history import is_tied, untied
from langgraph_multiverse.providers.tools import one_by_one, tool_description, tool_name
from langgraph_multiverse.records import interventions as kinds
from langgraph_multiverse.records.base import Spec, snake_keys
from langgraph_multiverse.records.branch import AnyIntervention
from langgraph_multiverse.records.in_process import is_in_process
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.spec_file import read_spec
from langgraph_multiverse.repair.rules import scope_of
from langgraph_multiverse.values.hashing import digest, role_of

FORMAT = 1
"""The version of the file that this release writes. It reads no later one."""
_GIVEN_UNDER = "multiverse_fixes"
"""In an answer's `response_metadata`: the hashes of the fixes that its request went through."""


class MadeFor(Spec):
    """What the fix was validated on."""

    prompts: tuple[str, ...] = ()
    """Hashes of the system prompts."""
    tools: dict[str, str] = Field(default_factory=dict)
    """Hashes of the descriptions of the tools that it names."""


class FixFile(Spec):
    """A saved fix: its interventions, and hashes of the prompt and tools that it was validated on."""

    format: int = FORMAT
    """The version of the file's layout."""
    summary: str = ""
    """What the repair found, for whoever reads the file."""
    interventions: tuple[AnyIntervention, ...] = Field(min_length=1)
    """The fix."""
    made_for: MadeFor | None = None
    """Hashes of the prompts and tools that it was validated on. Without them, `apply` accepts any."""

    @classmethod
    def of(cls, run: Run, interventions: Iterable[kinds.Intervention], summary: str) -> "FixFile":
        """The file for a fix that was validated on this run."""
        fix = tuple(_with_role(each, run) for each in interventions)
        named = {each.target.tool for each in fix if kind_of(each).subject == "tool"}
        tools = {target.id: digest(target.text) for target in run.targets("tool") if target.id in named}
        prompts = [target.text for target in run.targets("prompt")] or [""]
        return cls(
            summary=summary, interventions=fix, made_for=MadeFor(prompts=tuple(map(digest, prompts)), tools=tools)
        )

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "FixFile":
        """Load a fix from a YAML or JSON file."""
        spec = read_spec(path)
        version = spec.parse(snake_keys).get("format") if isinstance(spec.data, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise FormatVersionError(f"{path} is in format {version}, and this release reads {FORMAT}. Upgrade it.")
        return spec.parse(cls)

    def to_yaml(self) -> str:
        """The file's text."""
        return yaml.dump(self.model_dump(mode="json"), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120)

    def require_live(self, node: str) -> None:
        """Refuse what editing this node's model requests cannot do."""
        for each in self.interventions:
            if scope_of([each]) == "run":
                problem: str = "mends one run only. Ask for " + way_out("agent_scope") + "."
            elif not is_request_edit(each):
                problem = f"does not change a model request. {kind_of(each).at_the_source}"
            elif _may_reach_users(each):
                problem = (
                    "could change what a user said, which is never a fix. Run the repair again or, if it is meant "
                    "for other messages, add their role to its target, such as `role: assistant`."
                )
            elif each.target.node not in (None, node):
                problem = f"targets another node than {node!r}. Apply it there with apply_to_request."
            elif is_in_process(each.value):
                problem = "names an object of another process. Name the model as 'provider:name'."
            else:
                continue
            raise InterventionError(f"{each} cannot be applied to live traffic: it " + problem)

    def apply(self, request: ModelRequest, *, strict: bool = True) -> ModelRequest:
        """The patched request. Without `strict`, the prompt may differ so long as each change to it still fits."""
        if strict and self.made_for and (changed := _changed(self.made_for, request)):
            raise StaleFixError(
                f"{changed} is not the one that this fix was validated on. If the fix is now part of the agent, "
                "remove the file; otherwise run the repair again. For a prompt that varies, pass strict=False."
            )
        patched, fired = apply_to_request(self.interventions, request)
        if missed := [each for each in self.interventions if kind_of(each).subject == "prompt" and each not in fired]:
            raise StaleFixError(f"{missed[0]} no longer fits the prompt. Remove the fix, or run the repair again.")
        if not fired:
            return patched
        # A thread that began before the fix holds answers that are tied to the request as it was then.
        own = self._hash
        messages = [
            untied(each) if is_tied(each) and own not in each.response_metadata.get(_GIVEN_UNDER, ()) else each
            for each in patched.messages
        ]
        return replace(patched, messages=messages)

    def note_answer(self, answer: BaseMessage) -> None:
        """Mark a model's answer to a request that `apply` patched, so that later requests keep its signed thinking."""
        if is_tied(answer):
            answer.response_metadata[_GIVEN_UNDER] = [*answer.response_metadata.get(_GIVEN_UNDER, ()), self._hash]

    @cached_property
    def _hash(self) -> str:
        return digest([each.to_mapping() for each in self.interventions])


def is_request_edit(intervention: kinds.Intervention) -> bool:
    """Whether it only edits model requests, in any run, so that it can be applied to live traffic."""
    return "request" in kind_of(intervention).edits and scope_of([intervention]) == "agent"


def _may_reach_users(intervention: kinds.Intervention) -> bool:
    """Whether its target could match a message that a user wrote."""
    target = intervention.target
    return target.role == "user" or (kind_of(intervention).subject == "message" and not (target.role or target.tool))


def _with_role(intervention: kinds.Intervention, run: Run) -> kinds.Intervention:
    """An edit of messages, kept to the role that it was validated on. In live traffic a user may say the same words."""
    target = intervention.target
    if target.role or not _may_reach_users(intervention):
        return intervention
    shown = [*run.targets("message"), *run.targets("prompt")]
    roles = {
        each.role or "system"
        for each in shown
        if (target.text or "") in each.text and target.artifact in (None, each.hash)
    }
    if len(roles) != 1:
        return intervention
    return intervention.model_copy(update={"target": target.model_copy(update={"role": roles.pop()})})


def _changed(made_for: MadeFor, request: ModelRequest) -> str | None:
    """What differs in a request from what the fix was validated on, in words. None if nothing does."""
    prompt = next((message.text for message in request.messages if role_of(message) == "system"), "")
    if made_for.prompts and digest(str(prompt)) not in made_for.prompts:
        return "The system prompt"
    offered = {tool_name(tool): tool for tool in one_by_one(request.tools)}
    for name, expected in made_for.tools.items():
        if name not in offered or digest(tool_description(offered[name])) != expected:
            return f"The tool {name!r}"
    return None


class _Dumper(yaml.SafeDumper):
    """Quotes every text but plain words, since readers disagree on what `1e3` or `no` is."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_word = data.replace("_", "").isalpha() and data.isascii()
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if is_word else '"')


_Dumper.add_representer(str, _Dumper.represent_str)
