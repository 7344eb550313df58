"""Who answers a tool call, for each state of the record and each thing that a policy can offer."""

import pytest
from langchain_core.tools import tool

from langgraph_multiverse import BlockedCallError, InputPatch, ReplayPolicy
from tests.support.models import ScriptedModel
from tests.support.shapes import World

OFFERS = {
    "stub": {"stubs": {"read": "from the stub"}},
    "live": {"live_tools": ["write", "read"]},
    "simulator": {"simulator": ScriptedModel(lambda request: "invented")},
    "pure": {"pure_tools": ["read"]},
}
SITUATIONS = {
    "on record": InputPatch(pointer="/topic", value="a b unused"),
    "stale": InputPatch(pointer="/topic", value="other b"),
    "new": InputPatch(pointer="/topic", value="a other"),
}


@pytest.mark.parametrize(
    ("situation", "offers", "source", "is_stale"),
    [
        ("on record", "", "recorded", False),
        ("on record", "stub live simulator", "recorded", False),
        ("stale", "", "recorded", True),
        ("stale", "pure stub live", "recorded", False),
        ("stale", "stub live simulator", "stub", False),
        ("stale", "live simulator", "live", False),
        ("stale", "simulator", "simulated", False),
        ("new", "stub live simulator", "stub", False),
        ("new", "live simulator", "live", False),
        ("new", "simulator", "simulated", False),
        ("new", "pure", None, False),
        ("new", "", None, False),
    ],
)
def test_the_first_responder_that_can_answers(situation, offers, source, is_stale):
    write, read = (tool(name, description=name)(lambda key: key) for name in ("write", "read"))
    world = World()
    graph = world.chain(
        ("first", lambda state: {"log": [write.invoke({"key": state["topic"].split()[0]})]}),
        ("second", lambda state: {"log": [read.invoke({"key": state["topic"].split()[1]})]}),
    )
    mv, run = world.record(graph, {"log": [], "topic": "a b"})
    fields = {name: value for offer in offers.split() for name, value in OFFERS[offer].items()}
    policy = ReplayPolicy(**{**fields, "stubs": {"write": "written", **fields.get("stubs", {})}})
    branch = mv.fork(run, SITUATIONS[situation], policy=policy)
    if source is None:
        with pytest.raises(BlockedCallError, match="read"):
            mv.replay(branch)
    else:
        call = mv.replay(branch).calls[-1]
        assert (call.name, call.source, call.stale) == ("read", source, is_stale)
