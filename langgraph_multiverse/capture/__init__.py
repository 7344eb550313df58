"""Recording a graph's run into its thread's journal.

Start at `handler`, which follows LangChain's callbacks. It keeps `frames` of what is running, and tells a `recorder`,
which makes the entries. `live` is the recorder of a real turn, and `under_way` shows others a slow one.

What fires no callback reaches the recorder in its own way:
- `effects`, `embeddings` and `recording_store` are calls, made through `exchanges`.
- `clock`, `virtual_time` and `recording_cache` are values that a step draws.

The rest say what goes on record with a call: `model_settings`, `streams`, `injected` (changes to the state in place)
and `redaction` (an effect's secrets).
"""
