"""A refund agent for `langgraph dev`, on the demo's tools and its scripted model. See docs/server.md."""

from dataclasses import dataclass

from langchain.agents import create_agent
from langchain.agents.middleware import ModelRequest, dynamic_prompt
from langgraph_multiverse.adapters.server import recorded

from langgraph_multiverse import demo


@dataclass
class Context:
    shop: str = "main"


@dynamic_prompt
async def with_house_rule(request: ModelRequest) -> str:
    """Each shop may keep a rule of its own in the server's store."""
    context = request.runtime.context or Context()
    rule = await request.runtime.store.aget(("shops", context.shop), "rule")
    return f"You are the refund agent of an online shop. {rule.value['text'] if rule else ''}".strip()


graph = recorded(
    create_agent(
        demo.ScriptedModel(),
        [demo.get_order, demo.get_policy, demo.issue_refund],
        middleware=[with_house_rule],
        context_schema=Context,
    )
)
