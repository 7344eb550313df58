"""The LangSmith client, made to report every failure."""

import copy
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from langsmith import Client, utils
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_exponential

from langgraph_multiverse import MultiverseError
from langgraph_multiverse.compat.langsmith import has_credentials

T = TypeVar("T")

INGESTION_SECONDS = 60
"""How long feedback waits for LangSmith to take in the run that it is about."""

_STATUS = re.compile(r"\b(\d{3}) (?:Client|Server) Error")
_REASONS = {
    "401": "it refused the API key (401). Check LANGSMITH_API_KEY and LANGSMITH_ENDPOINT",
    "403": "it refused the API key (403). Check LANGSMITH_API_KEY, its rights and LANGSMITH_WORKSPACE_ID",
    "429": "its rate or usage limit was reached (429). Try again later",
}


class LangSmithError(MultiverseError):
    """LangSmith could not be reached, or refused a request. Nothing local has changed."""


class _Unswallowed(BaseException):
    """Carries a failure out of the client, which would only log it."""


@contextmanager
def connected(client: Client | None, doing: str) -> Iterator[Client]:
    """The user's client or the default one, whose failures inside the block become `LangSmithError`s."""
    # A client that batches asks the service for its limits at once, key or no key.
    client = client or Client(auto_batch_tracing=False)
    if not has_credentials(client):
        raise LangSmithError(
            f"Could not {doing}: there is no LangSmith API key, so nothing was sent. "
            "Set LANGSMITH_API_KEY, or pass client=Client(api_key=...)."
        )
    try:
        yield client
    except (utils.LangSmithError, _Unswallowed) as raised:
        error = raised.args[0] if isinstance(raised, _Unswallowed) else raised
        raise LangSmithError(
            f"Could not {doing} at {client.api_url}: {_reason(error)}. Nothing local was changed, "
            "and the same call finishes what was begun."
        ) from error


def _reason(error: Exception) -> str:
    if isinstance(error, utils.LangSmithConnectionError):
        return "it could not be reached. Check LANGSMITH_ENDPOINT and the network"
    # The client keeps the status only in its message.
    status = "".join(_STATUS.findall(str(error))[:1])
    if status.startswith("5"):
        return f"it answered with a server error ({status}). Try again later"
    return _REASONS.get(status) or f"{error!s:.500}"


def uploader(client: Client) -> Client:
    """A twin of the client, with its masking, that samples nothing away and raises if an upload fails."""

    def request_with_retries(_: Client, method: str, path: str, **options: Any) -> Any:
        # The client's connection has retried already. A conflict means that an earlier attempt arrived.
        options |= {"stop_after_attempt": 1, "to_ignore": (utils.LangSmithConflictError,)}
        patience = Retrying(
            retry=retry_if_exception_type(utils.LangSmithNotFoundError if path == "/feedback" else ()),
            wait=wait_exponential(0.25, max=8),
            stop=stop_after_delay(INGESTION_SECONDS),
            reraise=True,
        )
        try:
            return patience(client.request_with_retries, method, path, **options)
        except Exception as error:
            raise _Unswallowed(error) from None

    twin = copy.copy(client)
    twin.__class__ = type("Uploader", (type(client),), {"__slots__": (), "request_with_retries": request_with_retries})
    twin.tracing_sample_rate = None
    return twin


def read_or_create(read: Callable[[], T], create: Callable[[], T]) -> T:
    """What is there, or else a new one. Another process may create it meanwhile."""
    with suppress(utils.LangSmithNotFoundError):
        return read()
    with suppress(utils.LangSmithConflictError):
        return create()
    return read()
