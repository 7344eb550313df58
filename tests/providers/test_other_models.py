"""Models' settings, text-completion models and embeddings, through their real clients."""

import pytest
from langchain_core.embeddings import Embeddings, FakeEmbeddings
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.vectorstores import InMemoryVectorStore

from langgraph_multiverse import (
    Budget,
    DivergenceError,
    MessagePatch,
    ModelConfigPatch,
    ModelResponseSubstitution,
    Multiverse,
    StatePatch,
)
from tests.support.local_providers import OtherProviders
from tests.support.models import ScriptedModel
from tests.support.providers import Provider
from tests.support.shapes import World, assert_reproduces
from tests.support.waiting import PATIENCE

# OpenAI's SDK says so of its whole completions API.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def server():
    with OtherProviders() as running:
        yield running


def text_of(reply):
    return getattr(reply, "text", reply)


def asking(world, model, how="invoke"):
    async def ainvoke(state):
        return {"log": [text_of(await model.ainvoke("Go on"))]}

    async def astream(state):
        return {"log": ["".join([text_of(chunk) async for chunk in model.astream("Go on")])]}

    async def abatch(state):
        return {"log": await model.abatch(["one", "two"])}

    nodes = {
        "invoke": lambda state: {"log": [text_of(model.invoke("Go on"))]},
        "stream": lambda state: {"log": ["".join(map(text_of, model.stream("Go on")))]},
        "batch": lambda state: {"log": model.batch(["one", "two"])},
        **{node.__name__: node for node in (ainvoke, astream, abatch)},
    }
    return world.chain(("ask", nodes[how]))


def record(world, model, how="invoke"):
    return world.record(asking(world, model, how), mode="ainvoke" if how.startswith("a") else "invoke")


@pytest.mark.parametrize(
    "client, how, change",
    [
        ("ollama", "invoke", {"model": "mistral"}),
        ("ollama", "ainvoke", {"top_k": 3}),
        ("ollama", "stream", {"temperature": 0}),
        ("ollama", "astream", {"format": "json"}),
        ("ollama_text", "invoke", {"model": "mistral"}),
        ("ollama_text", "ainvoke", {"top_k": 3}),
        ("ollama_text", "stream", {"num_predict": 3}),
        ("ollama_text", "astream", {"seed": 3}),
        ("bedrock", "invoke", {"temperature": 0.9}),
        ("bedrock", "ainvoke", {"additional_model_request_fields": {"top_k": 3}}),
        ("openai_text", "batch", {"temperature": 0.1}),
        ("openai_text", "abatch", {"top_p": 0.1}),
    ],
)
def test_a_model_is_served_its_answers_and_one_with_other_settings_is_not(server, client, how, change):
    world, make = World(), getattr(server, client)
    mv, run = record(world, make(), how)
    assert run.cost.tokens == 10
    assert_reproduces(mv.replay(run), run)
    with pytest.raises(DivergenceError, match=f"\\+{next(iter(change))}: "):
        Multiverse(asking(world, make(**change), how)).replay(run)
    assert server.live_calls == 1


@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_an_option_that_is_bound_to_a_text_model_is_part_of_its_request(server, how):
    world = World()
    _, run = record(world, server.openai_text().bind(top_p=0.5), how)
    with pytest.raises(DivergenceError, match=r"\+top_p: 0.6"):
        Multiverse(asking(world, server.openai_text().bind(top_p=0.6), how)).replay(run)


def test_anthropics_timeout_and_retries_are_no_part_of_a_request():
    world = World()
    with Provider() as provider:
        _, run = record(world, provider.anthropic(timeout=PATIENCE, max_retries=1))
        assert_reproduces(
            Multiverse(asking(world, provider.anthropic(timeout=2 * PATIENCE, max_retries=4))).replay(run), run
        )


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream", "astream"])
def test_a_live_text_model_counts_in_the_cost_and_the_limits(server, how):
    mv, run = record(World(), server.ollama_text(), how)
    again = mv.replay(run, policy={"models": "resample"})
    assert (again.cost.model_calls, again.cost.tokens, again.trust.live) == (1, 10, ("1.0",))
    assert again.values["log"] == [again.calls[0].response["content"]] != run.values["log"]
    assert mv.replay(run, policy={"models": "resample", "max_model_calls": 0}).status == "stopped"
    assert server.live_calls == 2


@pytest.mark.parametrize("how", ["invoke", "stream"])
def test_a_text_models_prompt_settings_and_answer_can_be_edited(server, how):
    mv, run = record(World(), server.ollama_text(), how)
    assert mv.replay(mv.fork(run, ModelResponseSubstitution(step=1, value="No"))).values["log"] == ["No"]
    mv.replay(mv.fork(run, ModelConfigPatch(value={"temperature": 0.25})))
    assert server.requests[-1]["options"]["temperature"] == 0.25
    mv.replay(mv.fork(run, MessagePatch(text="Go on", value="Stop")))
    assert server.requests[-1]["prompt"] == "Stop"


def searching(world, embeddings, awaited):
    shelf = InMemoryVectorStore.from_texts(["kettle", "lamp"], embeddings)

    async def asearch(state):
        return {"log": [(await shelf.asimilarity_search(state["topic"], k=1))[0].page_content]}

    def search(state):
        return {"log": [shelf.similarity_search(state["topic"], k=1)[0].page_content]}

    return world.chain(("search", asearch if awaited else search))


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_search_in_a_node_is_served_in_a_replay_and_live_in_a_branch(server, mode):
    world = World()
    mv, run = world.record(searching(world, server.embeddings(), mode == "ainvoke"), {"topic": "lamp"}, mode=mode)
    (call,) = run.calls
    assert (call.kind, call.name, call.request["text"], len(call.response)) == ("embedding", "embed_query", "lamp", 8)
    before, replay = server.live_calls, mv.replay(run)
    assert_reproduces(replay, run)
    assert (server.live_calls, replay.trust.served_nodes) == (before, ())
    branch = mv.replay(mv.fork(run, StatePatch(step=1, merge={"topic": "kettle"})))
    assert (branch.values["log"], branch.trust.live, server.live_calls) == (["kettle"], ("1.0",), before + 1)
    assert branch.cost.model_calls == 0
    with pytest.raises(DivergenceError, match="dimensions"):
        Multiverse(searching(world, server.embeddings(dimensions=8), mode == "ainvoke")).replay(run)


def test_embeddings_of_a_class_that_a_node_defines_or_of_numpys_numbers_are_recorded(tmp_path):
    def embed(state):
        class Lengths(Embeddings):
            def embed_documents(self, texts):
                return [[float(len(world.touch(text)))] for text in texts]

            def embed_query(self, text):
                return self.embed_documents([text])[0]

        return {"log": [*Lengths().embed_query(text="a"), float(FakeEmbeddings(size=2).embed_documents(["a"])[0][0])]}

    world = World()
    mv, run = world.record(world.chain(embed))
    assert [call.name for call in run.calls] == ["embed_query", "embed_documents"]
    assert_reproduces(mv.replay(run), run)
    assert world.live == ["a"]
    mv.export(run, tmp_path / "run.json")
    assert Multiverse(World().chain(embed)).load(tmp_path / "run.json").root_hash == run.root_hash


@pytest.mark.parametrize("how", ["invoke", "ainvoke"])
def test_a_chat_model_answers_for_the_text_model_that_it_wraps(server, how):
    inner = server.ollama_text()

    class Wrapper(ScriptedModel):
        async def _agenerate(self, messages, **options):
            return ChatResult(generations=[ChatGeneration(message=AIMessage(await inner.ainvoke("Go on")))])

    mv, run = record(World(), Wrapper(lambda request: inner.invoke("Go on")), how)
    assert [call.name for call in run.calls] == ["scripted"]
    assert_reproduces(mv.replay(run), run)
    assert mv.replay(run, policy={"models": "resample"}).trust.escaped == ()


def test_an_analysis_resamples_a_text_model_within_its_budget_and_searches_anew(server):
    world, model = World(), server.ollama_text()
    shelf = InMemoryVectorStore.from_texts(["kettle", "lamp"], server.embeddings())
    ask = ("ask", lambda state: {"topic": model.invoke("What for?")})
    search = ("search", lambda state: {"log": [shelf.similarity_search(state["topic"], k=1)[0].page_content]})
    mv, run = world.record(world.chain(ask, search))
    server.requests.clear()
    found = mv.attribute(run, lambda outputs: False, budget=Budget(calls=12))
    prompts = sum("prompt" in body for body in server.requests)
    assert 0 < prompts <= 12
    assert (found.cost.model_calls, found.cost.tokens, server.live_calls) == (prompts, 10 * prompts, 2 * prompts)
