"""The settings that go on record with a model's request: those that can change its answer."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from pydantic import BaseModel

from langgraph_multiverse.values.hashing import is_first_edition

# Clients report these among their parameters, though they only say how a request is delivered.
_DELIVERY = frozenset({"timeout", "request_timeout", "default_request_timeout", "max_retries", "keep_alive"})
# The fields of Ollama's, Bedrock's and Anthropic's clients that they send, and do not report. It is a list of what to
# take rather than of what to leave, because a model's other fields may be counters, addresses and credentials.
_FIELDS = """
    model model_id model_kwargs system system_prompt_with_tools format output_config reasoning reasoning_effort
    temperature top_k top_p tfs_z seed stop stop_sequences max_tokens num_predict num_ctx logprobs top_logprobs
    mirostat mirostat_eta mirostat_tau repeat_last_n repeat_penalty
    additional_model_request_fields guardrail_config guard_last_turn_only raw_blocks betas context_management
"""


def model_settings(model: Any, reported: Mapping[str, Any], options: Mapping[str, Any]) -> Mapping[str, Any]:
    """The settings of one call to a model.

    `reported` is what callbacks are told of the model, and `options` what else this call was given.
    """
    if is_first_edition():
        return reported
    settings = {name: value for name, value in {**reported, **options}.items() if name not in _DELIVERY}
    for name in _fields_of(model.__class__):
        if settings.get(name) is None and (value := vars(model).get(name)) not in (None, {}, []):
            settings[name] = value
    if "max_completion_tokens" in settings:
        settings.pop("max_tokens", None)  # OpenAI's client reports that field under the other name.
    return settings


@lru_cache(maxsize=256)
def _fields_of(kind: type) -> tuple[str, ...]:
    """Those of `_FIELDS` that a model's class has."""
    return tuple(name for name in _FIELDS.split() if issubclass(kind, BaseModel) and name in kind.model_fields)
