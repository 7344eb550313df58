"""What a call used, and what that costs at its provider's list price.

The prices are those that ship inside `genai-prices`. Its updater is never started, so nothing is fetched. Loading them
takes a third of a second, which waits until a named model is first priced.
"""

from functools import lru_cache
from typing import NamedTuple


class Usage(NamedTuple):
    """The tokens of one call, and the model that they are billed for."""

    model: str = ""
    provider: str = ""
    input: int = 0
    """With those that were read from the prompt cache or written to it."""
    output: int = 0
    cached: int = 0
    written: int = 0
    written_for_an_hour: int = 0
    """Part of `written`. Anthropic charges more for these."""

    @property
    def dollars(self) -> float | None:
        """What these tokens cost at the list price. None if the model has no known price."""
        if not (seller := _seller(self.model, self.provider)):
            return None
        import genai_prices

        # A proxy's counts need not add up, and the library refuses those that do not.
        usage = genai_prices.Usage(
            input_tokens=max(self.input, self.cached + self.written),
            output_tokens=self.output,
            cache_read_tokens=self.cached,
            cache_write_tokens=self.written,
            cache_write_1h_tokens=min(self.written_for_an_hour, self.written),
        )
        return float(genai_prices.calc_price(usage, self.model, provider_id=seller).total_price)

    @property
    def is_priced(self) -> bool:
        return _seller(self.model, self.provider) is not None


def usage_of(reply: object) -> Usage:
    """The tokens and the model that an answer reports. Of several choices, the first has them."""
    reply = reply[0] if isinstance(reply, list) and reply else reply
    said = getattr(reply, "response_metadata", None) or {}
    counts = getattr(reply, "usage_metadata", None) or {}
    details = counts.get("input_token_details") or {}
    # OpenAI's client puts the service tier before these names, and Anthropic's splits writes by how long they last.
    cached = sum(count or 0 for name, count in details.items() if name.endswith("cache_read"))
    hour = details.get("ephemeral_1h_input_tokens") or 0
    written = max(details.get("cache_creation") or 0, hour + (details.get("ephemeral_5m_input_tokens") or 0))
    names = said.get("model_name") or said.get("model") or "", said.get("model_provider") or ""
    tokens = counts.get("input_tokens"), counts.get("output_tokens"), cached, written, hour
    return Usage(str(names[0]), str(names[1]), *(max(int(count or 0), 0) for count in tokens))


def asked_of(model: object) -> Usage:
    """A `Usage` of no tokens yet, for the model that a LangChain client asks for."""
    names = (getattr(model, field, None) for field in ("model_name", "model", "model_id"))
    clients = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    provider = next((name for name in clients if name.startswith("langchain_") and name != "langchain_core"), "")
    name = next((name for name in names if isinstance(name, str)), "")
    return Usage(name.removeprefix("models/"), provider.removeprefix("langchain_"))


@lru_cache(maxsize=256)
def _seller(model: str, provider: str) -> str | None:
    """The library's id of the provider whose price list has this model."""
    if not model:
        return None
    import genai_prices

    # OpenAI's client also talks to other vendors. Ollama's does not, whoever else sells a model of that name.
    for candidate in dict.fromkeys([provider or None, None if provider == "openai" else provider or None]):
        try:
            found = genai_prices.calc_price(genai_prices.Usage(input_tokens=1), model, provider_id=candidate)
        except LookupError:
            continue
        return str(found.provider.id)
    return None
