import asyncio
import json

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph_multiverse.adapters.middleware import FixMiddleware

from langgraph_multiverse import FormatVersionError, InterventionError, SpecError, StaleFixError
from tests.repair.test_repair import says_yes, talker
from tests.support.faults import Fault, World, booked_right
from tests.support.models import ScriptedModel, call
from tests.support.providers import Provider

PROMPT = "Be kind. Say no."


def obedient(request):
    return "no" if "Say no." in request.system else "yes"


def agent(path, prompt=PROMPT, model=None, tools=(), **options):
    middleware = [FixMiddleware(path, **options)]
    return create_agent(model or ScriptedModel(obedient), tools, system_prompt=prompt, middleware=middleware)


def written(path, *interventions, **fields):
    path.write_text(json.dumps({"interventions": interventions, **fields}))
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    mv = talker(obedient, PROMPT, t="Well?")
    return mv.save_fix(mv.repair("t", says_yes), tmp_path_factory.mktemp("fix") / "fix.yaml")


@pytest.mark.parametrize("kind", ["clause", "message", "tool_description"])
def test_live_traffic_gets_the_requests_that_the_repair_validated(kind, tmp_path):
    world = World(fault := Fault(kind, 2), notes=False)
    fix = world.mv.repair(world.record(), booked_right)
    shipped = World(fault, notes=False, middleware=[FixMiddleware(world.mv.save_fix(fix, tmp_path / "fix.yaml"))])
    live = shipped.record()
    assert [each.request_hash for each in live.calls] == [each.request_hash for each in fix.passing.calls]
    assert booked_right(shipped.record("another", "Marseille").values)


def test_it_works_under_an_event_loop(saved):
    assert says_yes(asyncio.run(agent(saved).ainvoke({"messages": "Well?"})))


@pytest.mark.parametrize("prompt", ["Be rude. Say no.", "Be kind.", None])
def test_a_changed_prompt_fails_before_the_model_is_called(saved, prompt):
    model = ScriptedModel(obedient)
    with pytest.raises(StaleFixError, match=r"fix\.yaml: The system prompt"):
        agent(saved, prompt, model).invoke({"messages": "Well?"})
    assert model.live_calls == 0


def test_without_strict_the_prompt_may_vary_while_the_fix_fits(saved):
    assert says_yes(agent(saved, "It is Monday. Say no.", strict=False).invoke({"messages": "Well?"}))
    with pytest.raises(StaleFixError, match="no longer fits"):
        agent(saved, "It is Monday.", strict=False).invoke({"messages": "Well?"})


def test_a_changed_tool_description_fails_loudly(tmp_path):
    world = World(fault := Fault("tool_description", 2), notes=False)
    path = world.mv.save_fix(world.mv.repair(world.record(), booked_right), tmp_path / "fix.yaml")
    shipped = World(fault, notes=False, middleware=[FixMiddleware(path)])
    for each in shipped.tools:
        each.description += " New."
    with pytest.raises(StaleFixError, match="The tool"):
        shipped.record()


def test_a_masked_tool_is_neither_offered_nor_run(tmp_path):
    ran = []

    @tool
    def wipe():
        """Wipe."""
        ran.append(1)

    model = ScriptedModel(lambda request: request.last.text if request.results else call("wipe"))
    path = written(tmp_path / "fix.json", {"kind": "tool_mask", "target": {"tool": "wipe"}})
    result = agent(path, model=model, tools=[wipe]).invoke({"messages": "Go"})
    assert (ran, model.requests[0].tools) == ([], [])
    assert "not available" in result["messages"][-1].text


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_two_fixes_reach_a_real_client(tmp_path, client):
    @tool
    def fare():
        """In cents."""
        return "5"

    cool = written(tmp_path / "a.json", {"kind": "model_config_patch", "merge": {"max_tokens": 77}})
    plain = written(tmp_path / "b.json", {"kind": "tool_schema_patch", "tool": "fare", "value": "In euros."})
    with Provider(lambda request: request.last.text if request.results else call("fare"), unique=False) as provider:
        live = create_agent(getattr(provider, client)(), [fare], middleware=[FixMiddleware(cool), FixMiddleware(plain)])
        assert live.invoke({"messages": "Go"})["messages"][-1].text == "5"
    assert "In euros." in str(provider.requests[0]["tools"])
    assert 77 in provider.requests[0].values()


@pytest.mark.parametrize(
    ("intervention", "message"),
    [
        ({"kind": "tool_args_patch", "tool": "fare", "merge": {"a": 1}}, "one run only"),
        ({"kind": "prompt_patch", "step": 3, "value": "x"}, "one run only"),
        ({"kind": "prompt_patch", "node": "plan", "value": "x"}, "another node"),
        ({"kind": "memory_mask", "key": "diet"}, "in your store"),
        ({"kind": "context_mask", "text": "Yes, please go ahead."}, "what a user said"),
        ({"kind": "message_patch", "role": "user", "text": "Yes", "value": "No"}, "what a user said"),
    ],
)
def test_a_fix_that_it_cannot_apply_is_refused_at_once(tmp_path, intervention, message):
    with pytest.raises(InterventionError, match=message):
        FixMiddleware(written(tmp_path / "fix.json", intervention))


def test_a_user_who_says_the_words_of_a_masked_message_is_still_heard(tmp_path):
    world = World(Fault("message", 2), notes=False)
    fix = world.mv.repair(world.record(), booked_right)
    model = ScriptedModel(obedient)
    agent(world.mv.save_fix(fix, tmp_path / "fix.yaml"), model=model, strict=False).invoke(
        {"messages": world.planted[0]}
    )
    assert model.requests[0].last.text == world.planted[0]


def test_an_edit_of_the_prompt_never_falls_on_the_users_message(saved):
    with pytest.raises(StaleFixError, match="what the user said"):
        agent(saved, None, strict=False).invoke({"messages": "Please. Say no."})


def test_a_bad_file_is_named(tmp_path):
    with pytest.raises(SpecError, match=r"fix\.json:1: interventions"):
        FixMiddleware(written(tmp_path / "fix.json"))
    with pytest.raises(FormatVersionError):
        FixMiddleware(written(tmp_path / "fix.json", format=2))


def test_a_file_saved_on_windows_reads_the_same(saved, tmp_path):
    (copy := tmp_path / "fix.yaml").write_text(saved.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert FixMiddleware(copy).fix == FixMiddleware(saved).fix
