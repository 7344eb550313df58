"""The table of intervention kinds. The rest of the package asks it what a kind is.

A new kind is its class in `records/interventions.py`, a row here, and the function that makes its edit. `Kind`
explains the columns.
"""

from langgraph_multiverse.interventions import messages, requests
from langgraph_multiverse.interventions.bound import Kind
from langgraph_multiverse.records import interventions as records
from langgraph_multiverse.records.interventions import Intervention

TABLE: dict[type[Intervention], Kind] = {
    records.ContextMask: Kind(
        {"request"},
        "message",
        edit_request=requests.on_messages(messages.mask_context),
        carries_over="always",
        proposable=True,
        reaches_task=True,
        outlasts_its_match=True,
    ),
    records.MessagePatch: Kind(
        {"request", "written"},
        "message",
        edit_request=requests.on_messages(messages.patch_requested),
        carries_over="by_content",
        proposable=True,
        reaches_task=True,
    ),
    records.PromptPatch: Kind(
        {"request"},
        "prompt",
        edit_request=requests.on_messages(messages.patch_prompt),
        carries_over="always",
        proposable=True,
        reaches_task=True,
    ),
    records.PromptClauseMask: Kind(
        {"request"},
        "prompt",
        edit_request=requests.on_messages(messages.mask_clause),
        carries_over="always",
        proposable=True,
        reaches_task=True,
    ),
    records.ToolMask: Kind(
        {"request", "execution"}, "tool", edit_request=requests.mask_tool, carries_over="always", proposable=True
    ),
    records.ToolSchemaPatch: Kind(
        {"request"}, "tool", edit_request=requests.patch_tool, carries_over="always", proposable=True
    ),
    records.ModelConfigPatch: Kind(
        {"request"}, edit_request=requests.reconfigure, carries_over="always", proposable=True
    ),
    records.ModelResponseSubstitution: Kind({"reply"}, "model response", proposable=True),
    records.ToolArgsPatch: Kind({"arguments"}, "tool arguments", proposable=True),
    records.ToolResultSubstitution: Kind({"result"}, "tool result", proposable=True),
    records.RetrievalSubstitution: Kind(
        {"documents"},
        "retrieved text",
        carries_over="by_content",
        proposable=True,
        at_the_source="Correct that document in your index.",
    ),
    records.MemoryMask: Kind(
        {"memories"},
        "memory",
        carries_over="always",
        proposable=True,
        at_the_source="Delete or correct that item in your store.",
    ),
    records.StatePatch: Kind({"state"}, reaches_task=True),
    records.StateMask: Kind({"state"}, reaches_task=True),
    records.InputPatch: Kind({"input"}, reaches_task=True),
    records.HumanDecisionSubstitution: Kind({"decision"}),
    records.LatencyOrErrorInjection: Kind({"fault"}),
    records.PolicyOverride: Kind({"policy"}),
    records.CheckpointResume: Kind(set()),
}

# A second spelling of a kind, such as `tool_schema_edit`, is a subclass, and shares its row.
_BY_NAME = {name: row for name, cls in records.KINDS.items() for key, row in TABLE.items() if issubclass(cls, key)}


def kind_of(intervention: Intervention) -> Kind:
    """The intervention's row of the table."""
    return _BY_NAME[intervention.kind]
