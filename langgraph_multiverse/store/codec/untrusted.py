"""Objects that came from a file. They are kept whole, but only safe types and the graph's own classes are built.

LangGraph's default serializer imports and calls whatever its bytes name, so it never sees these.
"""

from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_multiverse.compat.checkpoints import listed_classes, schema_classes
from langgraph_multiverse.store.codec.freezing import speaks_msgpack
from langgraph_multiverse.store.codec.inert import InertSerializer

if TYPE_CHECKING:
    from langgraph.pregel import Pregel

GUARDED = "guarded"
"""The serializer's type for such an object, in the place of `msgpack`."""

Classes = frozenset[tuple[str, ...]]
"""Each class as its module and its name."""

# They only hold a text. Read as that text, they would print it, and hash otherwise than they did.
_SECRETS: Classes = frozenset({("pydantic.types", "SecretStr"), ("pydantic.types", "SecretBytes")})


class Schemas:
    """The graphs that use one saver. Their classes are collected only once a guarded object is read."""

    def __init__(self) -> None:
        self._graphs: WeakKeyDictionary[Pregel[Any], Classes | None] = WeakKeyDictionary()

    def add(self, graph: "Pregel[Any]") -> None:
        """Let guarded objects be built as this graph's classes, for as long as the graph lives."""
        self._graphs.setdefault(graph, None)

    def classes(self) -> Classes:
        """The classes that the graphs' schemas name."""
        found: Classes = frozenset()
        for reference in self._graphs.keyrefs():
            if (graph := reference()) is not None:
                own = self._graphs[graph] = self._graphs[graph] or schema_classes(graph)
                found |= own
        return found


class UntrustedReader:
    """The user's serializer, for everything but guarded objects."""

    def __init__(self, serde: SerializerProtocol, schemas: Schemas) -> None:
        self._serde, self._schemas = serde, schemas
        self.speaks_msgpack = speaks_msgpack(serde)

    def dumps_typed(self, obj: object) -> tuple[str, bytes]:
        return self._serde.dumps_typed(obj)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        if data[0] != GUARDED:
            return self._serde.loads_typed(data)
        if isinstance(self._serde, InertSerializer):
            return self._serde.loads_typed(("msgpack", data[1]))
        return _strict(self._schemas.classes() | listed_classes(self._serde)).loads_typed(("msgpack", data[1]))


@lru_cache(16)
def _strict(classes: Classes) -> JsonPlusSerializer:
    """A serializer that builds only safe types and these classes."""
    return JsonPlusSerializer(allowed_msgpack_modules=classes | _SECRETS)
