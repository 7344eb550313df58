"""A policy as a list of responders."""

from langgraph_multiverse.replay.calls.answered import Answered
from langgraph_multiverse.replay.calls.block import Block
from langgraph_multiverse.replay.calls.live import LiveReads, LiveTools
from langgraph_multiverse.replay.calls.memory_store import MemoryStore
from langgraph_multiverse.replay.calls.recorded import Recorded
from langgraph_multiverse.replay.calls.responder import Responder
from langgraph_multiverse.replay.calls.sandboxed import Sandboxed
from langgraph_multiverse.replay.calls.simulator import Simulator
from langgraph_multiverse.replay.calls.stubs import Stubs
from langgraph_multiverse.replay.calls.sub_agents import SubAgent
from langgraph_multiverse.replay.plan import Plan


def policy_responders(plan: Plan) -> list[Responder]:
    """New responders for one replay or rollout, in the order that `docs/replay.md` gives.

    Each reads the policy from the call, where an intervention may have overridden it.
    """
    recorded = Recorded()
    first: list[Responder] = [Sandboxed(plan.sandbox, recorded)] if plan.sandbox else []
    first += [Answered(plan.answers, recorded)] if plan.answers.typed else []
    return [*first, MemoryStore(), recorded, LiveReads(), SubAgent(), Stubs(), LiveTools(), Simulator(), Block()]
