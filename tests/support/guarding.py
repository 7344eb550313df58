"""Running plain code under the guard, with an allowlist, as a sandbox does."""

from contextlib import contextmanager

from langgraph_multiverse.replay.guard import patches
from langgraph_multiverse.replay.guard.allowlist import Allowlist
from langgraph_multiverse.replay.guard.scope import SCOPE, Stopped
from tests.support.shapes import World


class Allowing:
    isolated = True

    def __init__(self, allowed):
        self.allowlist = Allowlist(allowed)

    def outbound(self, action):
        if not self.allowlist.permits(action):
            raise Stopped(str(action))


@contextmanager
def allowing(*allowed):
    patches.install()
    token = SCOPE.set(Allowing(allowed))
    try:
        yield
    finally:
        SCOPE.reset(token)


def graph_of_action(action, is_async=False):
    """A world and a graph whose one node, `act`, calls `action`."""

    def act(state):
        action()
        return {"log": [state["topic"]]}

    async def aact(state):
        await action()
        return {"log": [state["topic"]]}

    world = World()
    return world, world.chain(("act", aact if is_async else act))


def record_action(action):
    world, graph = graph_of_action(action)
    return world.record(graph, {"topic": "first"})
