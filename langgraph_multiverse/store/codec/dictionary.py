"""The text that small blobs are compressed against. It is part of the format: never change it in place."""

from langgraph_multiverse.store.codec.nodes import pack

_WORDS = (
    "https://www. .com/ @example.com @gmail.com Traceback (most recent call last): File line Error: "
    "def return import from class self. None True False ```python\n```json\n"
    "You are a helpful assistant. Your task is to answer the user's question using the following context. "
    "Do not make up information. If you don't know the answer, you should say that you don't know. "
    "I apologize for the inconvenience. Unfortunately, I'm sorry, but I am unable to find any results. "
    "Based on the information provided, here is a summary of the current status: However, there are "
    "different options available for you, which would be the first, second and third. For example, "
    "because this is not possible without additional details about their order, account, payment method, "
    "email address, phone number, date and time, total price, amount, change, cancel, update, request. "
    "It looks like it has been successfully completed. Would you like me to proceed with this? "
    "Could you please provide your name and confirm that these are correct? Yes, that's right. "
    "Hi! I'd like to know how I can get help with my Thank you for your help! Thanks, I need to check "
    "You're welcome! If you have any other questions or need further assistance, feel free to ask. "
    "Please let me know if there's anything else I can help you with. Have a great day! "
    "Here are the details of the following:\n\n1. **Name:** \n2. **Description:** \n   - **"
    '[{"id": "", "name": "", "type": "", "title": "", "description": "", "url": "", "content": "", '
    '"status": "", "created_at": "", "user_id": "", "value": null, "result": true, "data": false}, {"'
)

_USAGE = {
    "input_tokens": 0,
    "output_tokens": 0,
    "total_tokens": 0,
    "input_token_details": {"audio": 0, "cache_read": 0, "cache_creation": 0},
    "output_token_details": {"audio": 0, "reasoning": 0},
}
_OPENAI = {
    "token_usage": {
        "completion_tokens": 0,
        "prompt_tokens": 0,
        "total_tokens": 0,
        "completion_tokens_details": dict.fromkeys(
            ["accepted_prediction_tokens", "audio_tokens", "reasoning_tokens", "rejected_prediction_tokens"],
            0,
        ),
        "prompt_tokens_details": {"audio_tokens": 0, "cached_tokens": 0},
    },
    "model_provider": "openai",
    "model_name": "gpt-",
    "system_fingerprint": "fp_",
    "id": "chatcmpl-",
    "service_tier": "default",
    "finish_reason": "tool_calls",
    "logprobs": None,
}
_ANTHROPIC = {
    "id": "msg_",
    "model": "claude-",
    "stop_reason": "end_turn",
    "stop_sequence": None,
    "usage": {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0, "service_tier": "standard"},
    "model_provider": "anthropic",
    "content": [{"text": "", "type": "text"}, {"id": "toolu_", "input": {}, "name": "", "type": "tool_use"}],
}
_CALL = {"name": "get_", "args": {"query": ""}, "id": "call_", "type": "tool_call"}


def _message(kind: str, **more: object) -> dict[str, object]:
    shared: dict[str, object] = {
        "additional_kwargs": {},
        "response_metadata": {},
        "type": kind,
        "name": None,
        "id": None,
    }
    return {"content": "", **shared, **more}


_SAMPLES = [
    _OPENAI,
    _ANTHROPIC,
    _USAGE,
    {"type": "function", "function": {"name": "", "description": "", "parameters": {"properties": {}}}},
    {"required": [], "type": "object", "items": {"type": "string"}, "temperature": 0, "stop": None},
    ["msgpack", "langchain_core.documents.base", "Document", "page_content", "model_validate_json"],
    ["langgraph.types", "Interrupt", "__interrupt__", "__resume__", "__error__", "__no_writes__"],
    {"source": "input", "step": None, "parents": {}, "run_id": "", "counters_since_delta_snapshot": {}},
    {"source": "loop", "step": None, "parents": {}, "ls_integration": "langchain_create_agent"},
    {
        "v": 4,
        "ts": None,
        "id": None,
        "channel_values": ["messages", "branch:to:model"],
        "channel_versions": ["__start__", "messages", "branch:to:model", "__pregel_tasks", "branch:to:tools"],
        "versions_seen": {"__input__": [], "__start__": ["__start__"], "model": ["branch:to:model"]},
        "updated_channels": ["branch:to:model", "messages"],
    },
    _message("system"),
    _message("ai", tool_calls=[_CALL], invalid_tool_calls=[], usage_metadata=None),
    _message("ai", tool_calls=[], invalid_tool_calls=[], usage_metadata=None),
    _message("tool", tool_call_id="call_", artifact=None, status="success"),
    _message("human"),
    ["~__pregel_push, 0000000000, 0000000000", ["messages", "branch:to:model"]],
    ["~__pregel_pull, __start__", ["messages", "branch:to:model"]],
    ["~__pregel_pull, tools", ["messages", "branch:to:agent"]],
    ["~__pregel_pull, model", ["messages", "__pregel_tasks"]],
    ["lc_run--", "-0"],
]

DICTIONARY = _WORDS.encode() + pack(_SAMPLES)
