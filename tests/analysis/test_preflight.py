"""On real conversations: what a preflight finds missing, and how soon an analysis finds the same."""

import itertools
from contextlib import contextmanager

import pytest
from langchain_core.messages import AIMessage

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, Sandbox
from tests.support.transcripts import Player, conversations


def recorded(number=0):
    """Afterwards its model words each reply anew and varies its arguments, as a real one does."""
    player = Player(conversations()[number], MultiverseSaver(":memory:"))
    mv = Multiverse(player.graph)
    player.play("t", graph=mv.graph)
    script, serial = player.model.script, itertools.count()

    def anew(request):
        answer = script(request)
        if isinstance(answer, str) or not answer.tool_calls:
            return f"{getattr(answer, 'content', answer)} ({next(serial)})"
        return AIMessage(
            "", tool_calls=[each | {"args": each["args"] | {"n": next(serial)}} for each in answer.tool_calls]
        )

    player.model.script, player.model_calls, player.tool_calls = anew, 0, 0
    return mv, player


def never(outputs):
    return False


def stubs(player):
    return {tool.name: "ok" for tool in player.tools}


def test_a_preflight_names_the_tools_and_the_user_that_are_missing():
    mv, player = recorded()
    blocked, unspoken = mv.preflight("t", never).needs
    assert all(repr(tool.name) in blocked for tool in player.tools) and "user=" in unspoken
    assert mv.preflight("t", policy=ReplayPolicy(stubs=stubs(player))).needs == (unspoken,)
    assert not mv.preflight("t", task="repair", step=1).needs

    @contextmanager
    def sandbox(run):
        yield Sandbox(tools={tool.name: lambda **args: "ok" for tool in player.tools}, check=False)

    assert not mv.preflight("t", policy=ReplayPolicy(sandbox=sandbox, user="recorded")).needs
    assert (player.model_calls, player.tool_calls, len(mv.runs())) == (0, 0, 1)


def test_a_preflight_says_that_a_run_needs_a_rebase_and_makes_none():
    mv, _ = recorded()
    changed = conversations()[0] | {
        "messages": [{"role": "system", "content": "Be brief."}, *conversations()[0]["messages"][1:]]
    }
    today = Multiverse(Player(changed, mv.saver).graph)
    assert "needs a rebase" in today.preflight("t").needs[0] and len(mv.runs()) == 1


@pytest.mark.parametrize("task", ["attribute", "repair", "shapley", "drift"])
@pytest.mark.parametrize(("missing", "number"), [("sandbox=", 0), ("user=", 3)])
def test_an_analysis_that_cannot_reach_a_verdict_stops_within_50_calls(task, missing, number):
    mv, player = recorded(number)
    policy = ReplayPolicy(user="recorded") if missing == "sandbox=" else ReplayPolicy(stubs=stubs(player))
    found = getattr(mv, task)("t", never, policy=policy)
    assert player.model_calls <= 50
    assert found.verdict == "inconclusive" and any(missing in need for need in found.needs)
