"""Refusing a live model call in which the provider itself would act. No guard on this machine sees that."""

from contextvars import ContextVar
from functools import partial

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.errors import BlockedCallError
from langgraph_multiverse.providers.actions import acting_tools, follows_edited_answer, kept_history, settings_of
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.replay.calls.pending import ModelCall
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import HelperScope, apart
from langgraph_multiverse.sync_async import Work, blocking

LIVE_MODEL_CALL: ContextVar[ModelCall | None] = ContextVar("multiverse_live_model_call", default=None)
"""The call under way. Its model may be a wrapper, and the models that it asks are checked under its policy."""


def check_provider_actions(replay: ReplayState, where: str, policy: ReplayPolicy, request: LiveRequest) -> Work[None]:
    """End the replay, unless all that the provider could do in this call is allowed. That goes in the audit trail."""
    settings = settings_of(request.model, request.options)
    names = acting_tools(settings)
    problem: str | None = None
    if setting := kept_history(settings):
        problem = (
            f"{where} would add to a conversation that its provider keeps ({setting}=), and no replay does that. "
            f"Keep the messages in the graph's state, or ask without it: model_config_patch with {setting} as null."
        )
    elif follows_edited_answer(settings):
        problem = (
            f"{where} gives the id of an edited answer as previous_response_id, so the model would never see the "
            "edit. Send the messages, and set use_previous_response_id=True on the model."
        )
    elif name := next((name for name in names if name not in policy.live_tools), None):
        problem = Advice(
            f"{where} would let the model's provider run {name!r}, which can act for real. Allow it with ",
            way_out("live_tool", name=name),
            ", or take it away with a tool_mask.",
        )
    if problem:
        # Not `replay.block`, which names a call that a stub could answer.
        replay.halt(BlockedCallError(problem))
    for allowed in names:
        yield from audit_live_tool(replay, allowed)


def audit_live_tool(replay: ReplayState, name: str) -> Work[None]:
    """Write to the base run's audit trail that a tool is about to run for real, here or at the provider."""
    base_run, details = replay.base_run, {"tool": name, "branch_id": replay.plan.branch_id}
    audit = partial(blocking, base_run.history.store.audit, "live_tool", base_run.run.thread_id, details)
    return apart(HelperScope(replay), audit)
