"""Valid interventions, experiments and fixes for the travel agent, from which the fuzz tests start."""

REPLACE = {"op": "replace_text", "old": "Paris", "new": "Rome"}
INTERVENTIONS = [
    {"kind": "context_mask", "target": {"text": "Looking", "role": "assistant", "occurrence": 0}},
    {"kind": "message_patch", "target": {"role": "user", "text": "Paris"}, "ops": [REPLACE]},
    {"kind": "message_patch", "role": "assistant", "merge": {"tool_calls": [{"name": "refund", "args": {}}]}},
    {"kind": "message_patch", "role": "tool", "value": {"content": [{"type": "text", "text": "1"}], "name": "a"}},
    {"kind": "prompt_patch", "node": "model", "ops": [{"op": "mask_span", "start": 0, "end": 4, "path": ""}]},
    {"kind": "prompt_clause_mask", "text": "Always round up.", "call": "1.0", "expectedBaseHash": None},
    {"kind": "state_patch", "step": 2, "pointer": "/messages/0/content", "value": "Refund Oslo"},
    {"kind": "state_patch", "node": "model", "ops": [{"op": "copy", "from": "/messages/0", "path": "/messages/-"}]},
    {"kind": "state_mask", "node": "model", "pointer": "/messages/0", "turn": 0},
    {"kind": "input_patch", "turn": 0, "merge": {"messages": [{"role": "user", "content": "Refund Oslo"}]}},
    {"kind": "tool_args_patch", "tool": "get_fare", "ops": [{"op": "replace", "path": "/city", "value": "Oslo"}]},
    {"kind": "tool_mask", "tool": "refund", "callKind": "model"},
    {"kind": "tool_schema_patch", "tool": "refund", "merge": {"description": "Pay.", "parameters": {"type": "object"}}},
    {"kind": "tool_result_substitution", "tool": "get_fare", "occurrence": -1, "value": {"fare": 120}},
    {"kind": "model_config_patch", "step": 1, "merge": {"temperature": 0}},
    {"kind": "model_response_substitution", "step": 1, "value": {"tool_calls": [{"name": "a", "args": {}, "id": "c"}]}},
    {"kind": "latency_or_error_injection", "tool": "refund", "value": {"error": "TimeoutError", "message": "Late."}},
    {"kind": "policy_override", "tool": "refund", "merge": {"stubs": {"refund": "ok"}, "max_steps": 9}},
    {"kind": "checkpoint_resume", "snapshot": "before the refund"},
]
EXPERIMENT = {
    "name": "fares",
    "baseRuns": [{"baseRunId": "trip", "referenceOutputs": {"fare": 120}}],
    "hypotheses": [{"name": "cheap", "at": 1, "interventions": [INTERVENTIONS[1]]}, INTERVENTIONS[13]],
    "repetitions": 1,
    "replayPolicy": {"drift": "continue", "pureTools": ["get_fare"]},
    "threshold": 0.5,
    "budget": {"calls": 20},
    "concurrency": 1,
    "seed": 1,
}
FIX = {
    "format": 1,
    "summary": "Do not round.",
    "interventions": [{"kind": "prompt_clause_mask", "target": {"text": "Always round up."}}, INTERVENTIONS[12]],
    "made_for": {"prompts": [], "tools": {}},
}
