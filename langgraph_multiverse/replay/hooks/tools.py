"""The hook around a LangChain tool's call. Its validation and callbacks run, and the responders answer it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool
from langgraph.errors import GraphBubbleUp
from langsmith import uuid7

from langgraph_multiverse.capture.frames import CallFrame, current_frame, frame_under
from langgraph_multiverse.compat.runnables import (
    TOOL_BODIES,
    bodies_of,
    config_parameter,
    format_tool_output,
    has_async_body,
    visible_arguments,
)
from langgraph_multiverse.interventions.responses import CallDetails, edit_arguments
from langgraph_multiverse.replay.calls.block import refuse_unrecorded_tool
from langgraph_multiverse.replay.calls.injected_state import visible_state_of
from langgraph_multiverse.replay.calls.pending import ToolCall
from langgraph_multiverse.replay.graph.recorder import answer_call
from langgraph_multiverse.replay.graph.tracing import mark_in_trace
from langgraph_multiverse.replay.hooks.wrapping import Proceed, stand_in
from langgraph_multiverse.replay.state.scopes import guarded_scope, permitted
from langgraph_multiverse.replay.state.step import running_step
from langgraph_multiverse.sync_async import Work, complete, run_sync, twin

# Their tools only hand over to another agent, or call the retriever or the store, which are recorded themselves.
_TRANSPARENT_TOOLS = (
    "langchain_core.tools.retriever",
    "langgraph_supervisor.handoff",
    "langgraph_swarm.handoff",
    "langmem.knowledge.tools",
)


def call_tool(
    proceed: Proceed, tool: BaseTool, tool_input: str | dict[str, Any], *args: Any, **options: Any
) -> Work[Any]:
    """The hook on a tool's `run`. It edits the arguments, and runs a copy whose body asks the responders."""
    owner = frame_under(getattr(options.get("callbacks"), "parent_run_id", None))
    running = running_step(owner)
    if owner is None or running is None:
        node = scope.running if (scope := guarded_scope()) else None
        if node and node.step.status == "interrupted" and options.get("tool_call_id"):
            raise GraphBubbleUp  # The question of a tool beside it has ended the step, and nothing waits for this one.
        unrecorded = partial(proceed, tool, tool_input, *args, **options)
        refuse_unrecorded_tool(tool.name)
        return permitted(scope.replay, unrecorded) if scope else unrecorded()
    is_mapping, call_id = isinstance(tool_input, dict), options.get("tool_call_id")
    given: dict[str, Any] = tool_input if isinstance(tool_input, dict) else {"input": tool_input}
    visible = visible_arguments(tool, given)
    location, hint = running.position("tool", tool.name, owner.label, visible)
    options["run_id"] = options.get("run_id") or uuid7()
    running.intercept(options["run_id"])
    arguments = edit_arguments(running.replay.bindings, location, CallDetails(tool.name, call_id, visible))
    if arguments is not visible:
        tool_input = (
            {**{k: v for k, v in given.items() if k not in visible}, **arguments} if is_mapping else arguments["input"]
        )

    def answer(run_manager: BaseRunManager | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        frame = current_frame()
        if not isinstance(frame, CallFrame):
            running.replay.block(tool.name, f"The call of {tool.name} could not be recorded, so it was not run.")
        mark_in_trace(run_manager, frame)
        live = partial(_run_tool, tool, args, kwargs, run_manager, options.get("config"), call_id)
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
        transparent = getattr(function, "__module__", None) in _TRANSPARENT_TOOLS and "manage" not in tool.name
        call = ToolCall(
            running,
            frame,
            location,
            hint,
            live,
            details=CallDetails(tool.name, call_id, arguments),
            description=tool.description,
            visible_state=visible_state_of(tool, given, visible),
            is_transparent=transparent,
            parameter=None if is_mapping else next(iter(tool.args), None),
        )
        return answer_call(call)

    duplicate = stand_in(tool, *TOOL_BODIES, answer)
    duplicate.__dict__["response_format"] = "content"
    return proceed(duplicate, tool_input, *args, **options)


def _run_tool(
    tool: BaseTool,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    run_manager: BaseRunManager | None,
    config: RunnableConfig | None,
    call_id: str | None,
    change: Callable[[Any, str], Any] | None = None,
) -> Work[Any]:
    """Run a tool's own code as LangChain would, with `change` applied to each argument first."""
    if change:
        args, kwargs = [change(each, "") for each in args], {name: change(each, name) for name, each in kwargs.items()}

    body, async_body = bodies_of(tool, TOOL_BODIES)

    def with_extras(method: Callable[..., Any], declared_by: Callable[..., Any]) -> Any:
        extras = {"run_manager": run_manager} if "run_manager" in inspect.signature(declared_by).parameters else {}
        parameter = config_parameter(declared_by)
        return partial(method, *args, **kwargs, **extras, **({parameter: config} if parameter else {}))

    def synchronously() -> Any:
        if getattr(tool, "func", ...) is None:  # MCP's tools, for one, have only an async form.
            return run_sync(complete(asynchronously))
        return with_extras(body, body)()

    async def asynchronously() -> Any:
        return await with_extras(async_body, async_body if has_async_body(tool) else body)()

    result = yield from twin(synchronously, asynchronously)
    content, artifact = result if tool.response_format == "content_and_artifact" else (result, None)
    return format_tool_output(content, artifact, call_id, tool.name)
