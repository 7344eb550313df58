"""Live model calls in a replay, within its limits and its budget."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.providers.caching import reseeded, uncached
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import HelperScope, apart, permitted
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")


def call_model(
    replay: ReplayState, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], BaseMessage | None]
) -> Work[T]:
    """Make one live model call, counted against the replay's limits and its meter's budget.

    `reply` finds the message in what `attempt` gives.
    """
    if stop := replay.limits.count_model_call():
        replay.halt(stop)
    meter = replay.plan.meter
    result = yield from ask_provider(replay, partial(meter.call, attempt, request, reply) if meter else attempt)
    replay.limits.add_tokens(tokens_of(reply(result)))
    return result


def ask_provider(replay: ReplayState, attempt: Callable[[], Work[T]]) -> Work[T]:
    """Make a live call, and note its failure, which is the provider's doing and not the agent's."""
    try:
        result = yield from permitted(replay, attempt)
    except Stop as reached:
        replay.halt(reached)
    except Exception as error:
        replay.notes.note_live_call(error)
        raise
    replay.notes.note_live_call(None)
    return result


def ask_model(replay: ReplayState, model: BaseChatModel, prompt: list[tuple[str, str]]) -> Work[BaseMessage]:
    """Ask a model on our own behalf, as the simulator does. The call is paid for, and no part of the graph's record."""
    model, _ = reseeded(uncached(model), {})
    asking = partial(apart, HelperScope(replay), partial(twin, model.invoke, model.ainvoke, prompt))
    return call_model(replay, asking, LiveRequest(model, prompt, {}), lambda message: message)
