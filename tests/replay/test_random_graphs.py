"""Graphs that are drawn from a seed replay, fork and roll out as they ran."""

import pytest

from langgraph_multiverse import Multiverse
from langgraph_multiverse.replay.rollouts import open_runner
from langgraph_multiverse.sync_async import run_sync
from tests.support.random_graphs import RandomGraph
from tests.support.shapes import World, assert_reproduces


@pytest.mark.parametrize("seed", [0, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11, 16])
def test_a_random_graph_replays_forks_and_rolls_out_as_it_ran(seed):
    world = World()
    drawn = RandomGraph(world, seed)
    mv = Multiverse(drawn.graph)
    drawn.play(mv.graph, turns=1)
    run, middle = mv.run("t"), len(mv.run("t").steps) // 2
    world.live.clear()
    assert_reproduces(mv.replay(run), run)
    assert_reproduces(mv.replay(mv.fork(run, at=middle)), run)
    runner = run_sync(open_runner(mv.engine, run))
    assert run_sync(runner.rollout(at=middle, policy={"models": "reuse"})).root_hash == run.root_hash
    assert world.live == []
