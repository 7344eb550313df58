"""How a replay shows in LangSmith."""

from typing import Any

from langchain_core.tracers.langchain import LangChainTracer
from langsmith import RunTree as LangSmithRun

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.replay.plan import Plan

_NO_TOKENS = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
_PROVIDER_USAGE = ("token_usage", "usage")


def trace_metadata(plan: Plan) -> dict[str, Any]:
    """The metadata by which LangSmith shows what a trace is a replay of."""
    facts = {
        "base_run": plan.base_run.run.thread_id,
        "branch": plan.branch_id,
        "fork_step": plan.fork_point.index,
        "interventions": [_outline(binding.intervention.to_mapping()) for binding in plan.bindings],
    }
    return {f"multiverse_{name}": value for name, value in facts.items() if value not in (None, [])}


def _outline(intervention: dict[str, Any]) -> dict[str, Any]:
    """An intervention's kind and target. The user's text stays out, as `hide_inputs` does not reach metadata."""
    target = {key: value for key, value in intervention.get("target", {}).items() if key != "text"}
    return {"kind": intervention["kind"], "target": target}


def mark_in_trace(callbacks: Any, frame: CallFrame) -> None:
    """Have a call's span say where its answer came from, and count no tokens that nobody paid for."""
    if not frame.recorder.traced:
        return
    for handler in getattr(callbacks, "handlers", callbacks) or ():
        if isinstance(handler, LangChainTracer) and (span := handler.run_map.get(str(frame.run_id))):
            _amend_before_upload(span, frame)


def _amend_before_upload(span: LangSmithRun, frame: CallFrame) -> None:
    """Change a span just before the tracer sends its end, by when the call's source is known."""

    # The tracer copies the usage from the message that the graph gets, which must keep it: nodes read it.
    def patch(**options: Any) -> None:
        del span.__dict__["patch"]
        span.tags = [*(span.tags or ()), f"multiverse:{frame.source}"]
        metadata = span.extra["metadata"] = {**span.metadata, "multiverse_source": frame.source}
        if frame.kind == "model" and not frame.is_live and "paid" not in frame.extra:
            # An explicit zero, because LangSmith estimates the tokens of a call that states none.
            metadata["usage_metadata"] = dict(_NO_TOKENS)
            _clear_usage(span.outputs or {})
        span.patch(**options)

    span.__dict__["patch"] = patch


def _clear_usage(outputs: dict[str, Any]) -> None:
    for generations in outputs.get("generations", ()):
        for generation in generations:
            if fields := generation.get("message", {}).get("kwargs"):
                reported = fields.get("response_metadata", {})
                fields["response_metadata"] = {k: v for k, v in reported.items() if k not in _PROVIDER_USAGE}
                fields["usage_metadata"] = dict(_NO_TOKENS)
