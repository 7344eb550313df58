"""The calls that a graph makes in a replay, and the responders that answer them.

Start at `responder`, the interface, and `pending`, what a responder is told. `chain` lists a policy's responders, which
are asked in this order:
- `sandboxed`: the tools of the replay's sandbox.
- `answered`: what a person typed for a blocked call.
- `memory_store`: LangGraph's store, over which a replay has an overlay.
- `recorded`: the base run's answers. `effect_matching` and `injected_state` tell whether one still fits.
- `live`: models and retrievers for real, and after `stubs` the tools that the policy allows.
- `sub_agents`, `stubs` and `simulator`: a tool that is entered, replaced or imagined.
- `block`: the refusal of whatever is left.

A resume has `leftovers` in place of the record. A live model call goes through `provider_actions` (may it be made?),
`live_models` (limits and budget) and `model_history` (what is sent). `chunks` turns an answer into a stream.
"""
