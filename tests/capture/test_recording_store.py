from langgraph.store.memory import InMemoryStore

from langgraph_multiverse import Multiverse, MultiverseCallbackHandler, RecordingStore
from tests.support.shapes import World


def test_a_wrapped_store_is_recorded_with_the_handler_alone():
    world, store = World(), InMemoryStore()
    store.put(("users",), "diet", {"text": "vegan"})
    recall = ("recall", lambda state, runtime: {"log": [runtime.store.get(("users",), "diet").value]})
    graph = world.chain(recall, store=RecordingStore(store))
    graph.invoke({}, {"configurable": {"thread_id": "t"}, "callbacks": [MultiverseCallbackHandler(world.saver)]})
    store.put(("users",), "diet", {"text": "changed"})
    same = Multiverse(graph).replay("t")
    assert (same.values["log"], [call.kind for call in same.calls]) == ([{"text": "vegan"}], ["store"])
