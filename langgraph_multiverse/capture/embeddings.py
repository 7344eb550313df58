"""Recording the embeddings that a node asks for.

They fire no callback, and the graph does not know of them, so there is no way to see them but to wrap the methods of
LangChain's `Embeddings` classes. Outside a recorded node, a wrapper only calls the method.
"""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from langchain_core.embeddings import Embeddings

from langgraph_multiverse.capture.exchanges import exchange, start_exchange
from langgraph_multiverse.capture.frames import StepFrame, current_frame
from langgraph_multiverse.compat.stack import in_model_or_handler
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin
from langgraph_multiverse.values.hashing import is_first_edition

MAX_TEXTS = 1000
"""A call with more is not recorded. At 3,072 dimensions, the vectors of this many take 28 MB."""

_METHODS = ("embed_query", "embed_documents", "aembed_query", "aembed_documents")
_SETTINGS = ("model", "model_name", "model_id", "dimensions", "output_dimensionality", "size", "task_type")
_lock = module_lock()
_wrappers: set[Callable[..., Any]] = set()


def watch_embeddings() -> None:
    """Wrap the classes that exist, and those that are defined from now on."""
    with _lock:
        if _wrappers:
            return
        Embeddings.__init_subclass__ = classmethod(_on_subclass)  # type: ignore[assignment]
        _wrap_with_subclasses(Embeddings)


def _on_subclass(kind: type[Embeddings], /, **options: Any) -> None:
    super(Embeddings, kind).__init_subclass__(**options)
    _wrap_with_subclasses(kind)


def _wrap_with_subclasses(kind: type[object]) -> None:
    for name in _METHODS:
        method = inspect.getattr_static(kind, name, None)
        if inspect.isfunction(method) and method not in _wrappers:
            _wrappers.add(wrapper := _recorded(name.removeprefix("a"), method))
            setattr(kind, name, wrapper)
    for subclass in kind.__subclasses__():
        _wrap_with_subclasses(subclass)


def _recorded(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """A method of an `Embeddings` class, wrapped so that a node's calls to it are recorded."""

    def call(owner: StepFrame, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        live: Callable[[], Work[Any]] = partial(twin, method, method, model, *args, **kwargs)
        request = _request(name, model, args, kwargs)
        return exchange(owner, request and start_exchange(owner, "embedding", name, request), request, live)

    @wraps(method)
    def called(model: object, /, *args: Any, **kwargs: Any) -> Any:
        owner = _asking_step()
        return run_sync(call(owner, model, args, kwargs)) if owner else method(model, *args, **kwargs)

    @wraps(method)
    async def awaited(model: object, /, *args: Any, **kwargs: Any) -> Any:
        owner = _asking_step()
        return await (run_async(call(owner, model, args, kwargs)) if owner else method(model, *args, **kwargs))

    return awaited if inspect.iscoroutinefunction(method) else called


def _asking_step() -> StepFrame | None:
    """The step whose own code is calling. None inside another call, such as a retriever's, which answers for it."""
    frame = current_frame()
    return frame if isinstance(frame, StepFrame) and not (is_first_edition() or in_model_or_handler()) else None


def _request(name: str, model: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """An embedding call's request as it goes on record. None for a call that cannot be recorded."""
    subject, options = "text" if name == "embed_query" else "texts", dict(kwargs)
    given = args[0] if args else options.pop(subject, None)
    if not isinstance(given, str) and not (isinstance(given, list | tuple) and len(given) <= MAX_TEXTS):
        return None
    fields = getattr(model, "__dict__", {})
    settings = {key: fields[key] for key in _SETTINGS if isinstance(fields.get(key), str | int)}
    others = {"arguments": args[1:]} if args[1:] else {}
    return {subject: given, "params": {"class": type(model).__name__, **settings, **options, **others}}
