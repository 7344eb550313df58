"""What makes a model give one answer many times: caches and seeds. How to go round them, and how to notice them."""

import random
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from langchain_core.globals import get_llm_cache
from langchain_core.messages import BaseMessage
from pydantic import BaseModel

from langgraph_multiverse.values.hashing import digest

M = TypeVar("M")

_SEEDS = ("seed", "random_seed")
_NESTED = ("model_kwargs", "extra_body", "options", "generation_config", "additional_model_request_fields")
"""The settings in which LangChain's clients pass on what they have no field for."""
_DICE = random.SystemRandom()
"""Not the `random` module's own generator, which the application may have seeded."""


class Receipt(NamedTuple):
    """What a provider said of one answer."""

    id: str
    answer: str
    """A hash of what it says and which tools it calls."""
    is_cache_hit: bool


def uncached(model: M) -> M:
    """The model, or a copy that neither reads nor writes LangChain's cache if the model would."""
    cache = getattr(model, "cache", False)
    if not isinstance(model, BaseModel) or cache is False or (cache is None and get_llm_cache() is None):
        return model
    return model.model_copy(update={"cache": False})


def reseeded(model: M, options: dict[str, Any]) -> tuple[M, dict[str, Any]]:
    """A model and the options of one call, with a random seed wherever they have a fixed one."""
    if isinstance(model, BaseModel) and (fields := _new_seeds(vars(model))):
        model = model.model_copy(update=fields)
    return model, options | _new_seeds(options)


def _new_seeds(settings: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {name: _DICE.getrandbits(31) for name in _SEEDS if type(settings.get(name)) is int}
    for name in _NESTED:
        if isinstance(inner := settings.get(name), dict) and (seeds := _new_seeds(inner)):
            found[name] = inner | seeds
    return found


def receipt(message: object) -> Receipt | None:
    """What tells a copy of an answer from a new one. None if no provider gave it an id, as with a scripted model."""
    if not isinstance(message, BaseMessage) or not (said := message.response_metadata):
        return None
    headers = said.get("headers")
    is_hit = isinstance(headers, Mapping) and any(
        "cache" in str(name).lower() and "hit" in str(value).lower().split() for name, value in headers.items()
    )
    # A streamed answer has the provider's id as its own. LangChain makes up one that is never the same twice.
    given = said.get("id") or said.get("response_id") or (message.id if "model_provider" in said else None)
    return Receipt(str(given), digest(message), is_hit) if given or is_hit else None
