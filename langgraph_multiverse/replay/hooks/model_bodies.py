"""The last check on a model: its own code runs in a replay only where a responder has let it.

The other hooks stand on private methods of LangChain's, which a new release or a subclass may go round. These stand on
the methods that every model implements, and are put on its class when a replay first sees it start.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

from langchain_core.language_models import BaseChatModel, BaseLLM

from langgraph_multiverse.compat.runnables import MODEL_BODIES
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.state.scopes import guarded_scope

_CHECKED = "__multiverse_checked__"


def check_bodies(kind: type) -> None:
    """Make the methods in which this model class sends its requests refuse to run in a guarded scope."""
    if _CHECKED in vars(kind):
        return
    for owner in kind.__mro__:
        # LangChain tells that a model can stream by comparing its method with the base class's.
        for name in () if owner in (BaseChatModel, BaseLLM) else MODEL_BODIES:
            if inspect.isfunction(body := vars(owner).get(name)) and not hasattr(body, _CHECKED):
                setattr(owner, name, _checked(body))
    setattr(kind, _CHECKED, True)


def _checked(body: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(body)
    def checked(model: object, /, *args: Any, **kwargs: Any) -> Any:
        if scope := guarded_scope():
            scope.replay.notes.note_escape("a model call")
            scope.replay.diverge(error_messages.unanswered_model(type(model).__name__))
        return body(model, *args, **kwargs)

    setattr(checked, _CHECKED, True)
    return checked
