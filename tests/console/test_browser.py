import re
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langsmith import tracing_context
from langsmith.utils import get_env_var
from playwright.sync_api import expect

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, demo
from langgraph_multiverse.console import stepping, workspace
from tests.support.console import LAPTOP, MARKUP
from tests.support.langsmith_server import KEY, LangSmith
from tests.support.models import ScriptedModel, call
from tests.support.travel import Travel, script
from tests.support.waiting import PATIENCE


def edit(page, label, text):
    page.get_by_role("button", name=f"Edit {label}", exact=True).click()
    page.get_by_label("New value").fill(text)
    page.locator("form.editor").get_by_role("button", name="Fork and run").click()


def test_a_failed_run_is_opened_stepped_edited_forked_compared_and_repaired(serve, shop, page):
    paid = list(demo.refunds)
    page.goto(serve(shop, verifier=demo.verifier).url())
    assert "token" not in page.url
    page.get_by_label("Search the runs").fill("ket-3")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="ticket-3").click()

    expect(page.locator("#step h2")).to_have_text("Step 0 Input")
    page.wait_for_load_state()
    for key in ("End", "ArrowUp", "k", "ArrowLeft", "ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator("#step h2")).to_have_text("Step 5 model")
    expect(page.locator(".call .answer")).to_contain_text("A full refund is $350.")
    expect(page.locator("#changes .where")).to_have_text("+/messages/5")
    page.keyboard.press("/")
    page.keyboard.type("COUPON")
    # A pause in the typing shows the many matches of a part of the word. Only a list of texts waits those out.
    expect(page.locator("#state mark")).to_have_text(["coupon"])
    expect(page.locator("#state .match")).to_have_text(re.compile("/messages/2/content.*with a coupon", re.S))
    page.reload()
    expect(page.locator("#step h2")).to_have_text("Step 5 model")
    expect(page.locator("#state mark")).to_have_text("coupon")

    page.locator('.row[data-step="2"]').click()
    edit(page, "the result of get_order", "office chair, paid $210")
    expect(page.get_by_role("heading", name="The runs first differ at step 2")).to_be_visible()
    expect(page.locator(".pair.first")).to_be_in_viewport()
    expect(page.locator(".pair.first del").first).to_contain_text("list price $350")
    expect(page.locator(".heads .title .pill")).to_have_text(["fails", "passes"])

    page.get_by_role("link", name="Analysis").click()
    page.get_by_role("link", name="Repair").click()
    form = page.locator("#start")
    expect(form.get_by_label("Budget in live model calls")).to_have_value("2000")
    form.get_by_label("Passing runs").fill("ticket-1, ticket-2")
    form.get_by_role("button", name="Start").click()
    expect(page.locator(".patch .removed")).to_contain_text("When in doubt, give the customer the higher amount.")
    expect(page.locator(".bars")).to_contain_text("ticket-2 with the fix")
    page.get_by_role("link", name="Compare with the fixed run").click()
    expect(page.locator(".heads .title .pill")).to_have_text(["fails", "passes"])
    page.get_by_role("link", name="Timeline").click()
    expect(page.locator(".row.branch", has_text="edited the result of get_order")).to_be_visible()
    assert demo.refunds == paid


def test_a_state_field_is_edited_in_the_tree_and_the_branch_is_watched_as_it_runs(serve, page):
    may_answer = threading.Event()

    def slow(request):
        if request.last.text == "refunded":
            may_answer.wait(PATIENCE)
        return script(request)

    travel = Travel(model=ScriptedModel(slow))
    travel.say("Refund my trip to Paris")
    page.goto(serve(travel.mv).url("/run?id=trip&step=3"))
    page.locator("#state summary", has_text="480 USD").click()
    edit(page, "the state at /messages/2/content", "75 USD")
    expect(page.locator("#job .row", has_text="refund(amount=75)")).to_be_visible()
    expect(page.locator("#job .row").last).to_contain_text("waits for scripted")
    expect(page.get_by_role("button", name="Stop")).to_be_visible()
    may_answer.set()
    expect(page.locator(".pair.first ins").first).to_have_text("75")


def test_a_slow_click_on_a_page_that_keeps_loading_is_not_lost(serve, shop, page, monkeypatch):
    console = serve(shop)
    monkeypatch.setattr(workspace, "LIST_SECONDS", -1)
    page.goto(console.url())
    page.get_by_role("link", name="ticket-3").click(delay=1000)
    expect(page.locator("h1")).to_have_text("ticket-3")


def test_a_blocked_tool_is_answered_by_hand_and_never_runs(serve, page):
    travel = Travel()
    travel.say("Refund my trip to Paris")
    page.goto(serve(Multiverse(travel.graph)).url("/run?id=trip&step=2"))
    edit(page, "the arguments of get_fare", '{"city": Rome}')
    expect(page.locator("form.editor [role=alert]")).to_contain_text("not valid JSON")
    page.keyboard.press("Escape")
    edit(page, "the arguments of get_fare", '{"city": "Rome"}')
    for name, result in (("get_fare", "60 USD"), ("refund", "sent 60")):
        page.get_by_label(f"Answer {name} yourself").fill(result)
        page.get_by_role("button", name="Go on with this result").click()
    expect(page.locator(".pair").last).to_contain_text("Done: sent 60")
    assert travel.ran == [("get_fare", "Paris"), ("refund", 480)]


def test_stepping_moves_a_long_timeline_along_and_a_step_can_be_redone(serve, shop, page, monkeypatch):
    monkeypatch.setattr(stepping, "TIMELINE_STEPS", 4)
    page.goto(serve(shop).url("/run?id=ticket-3"))
    page.keyboard.press("End")
    expect(page.locator(".row[aria-current]")).to_have_attribute("data-step", "7")
    page.get_by_role("button", name="Previous step").click()
    expect(page.locator("#step h2")).to_have_text("Step 6 tools")
    page.get_by_role("button", name="Redo from here").click()
    page.get_by_role("button", name="Fork and run").click()
    expect(page.locator(".heads")).to_contain_text("redo step 6")


def test_a_run_full_of_markup_stays_text_in_every_view_and_in_its_report(serve, page, tmp_path):
    @tool(description=MARKUP)
    def look(**arguments):
        return {MARKUP: [MARKUP]}

    model = ScriptedModel(lambda request: MARKUP if request.results else call("look", **{MARKUP: MARKUP}))
    agent = create_agent(model, [look], system_prompt=MARKUP, checkpointer=MultiverseSaver(":memory:"))
    mv = Multiverse(agent, policy=ReplayPolicy(stubs={"look": MARKUP}))
    mv.graph.invoke({"messages": [("user", MARKUP)]}, {"configurable": {"thread_id": f"../{MARKUP}?#"}})
    mv.shapley(f"../{MARKUP}?#", lambda outputs: False, over="inputs", permutations=4, repeats=1)

    def assert_inert():
        expect(page.locator("main")).to_contain_text("<script>window.obeyed=1</script>")
        assert page.evaluate("[window.obeyed, document.querySelector('#obeyed, img, body script')]") == [None, None]
        assert not re.search("[\x1b\u202e]|>49<", page.content())
        assert page.evaluate("document.documentElement.scrollWidth") == LAPTOP["width"]

    page.goto(serve(mv).url())
    assert_inert()
    page.locator("a.name").click()
    for index in (1, 3, 2):
        page.locator(f'.row[data-step="{index}"]').click()
        expect(page.locator("#step")).to_have_attribute("data-step", str(index))
        assert_inert()
    page.get_by_label("Search the state").fill("<img")
    expect(page.locator("#state mark").first).to_have_text("<img")
    assert_inert()
    page.locator('.row[data-step="0"]').click()
    page.get_by_role("button", name="Edit the user message").and_(page.locator(".input *")).click()
    expect(page.get_by_label("New value")).to_have_value(MARKUP)
    page.get_by_label("New value").fill(f"{MARKUP} again")
    page.get_by_label("Branch name").fill(MARKUP)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".pair.first ins")).to_have_text("again")
    assert_inert()
    for tab in ("Branches", "Analysis", "Audit"):
        page.locator(".tabs").get_by_role("link", name=tab).click()
        expect(page.locator(".tabs [aria-current]")).to_contain_text(tab)
        assert_inert()
    with page.expect_download() as download:
        page.get_by_role("link", name="Report").click()
    download.value.save_as(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert_inert()
    expect(page.locator(".card").first).to_have_css("border-radius", "10px")


def test_the_theme_follows_the_system_until_it_is_switched(serve, shop, page):
    page.emulate_media(color_scheme="dark")
    page.goto(serve(shop).url())
    expect(page.locator("nav.top")).to_have_css("background-color", "rgb(22, 23, 31)")
    page.get_by_label("Switch between light and dark").click()
    page.reload()
    expect(page.locator("nav.top")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_console_that_has_gone_away_says_so(serve, shop, page):
    page.goto(serve(shop).url("/run?id=ticket-3"))
    page.context.set_offline(True)
    page.keyboard.press("ArrowDown")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


@pytest.fixture
def smith(monkeypatch):
    """LangSmith on loopback, where a default client finds it."""
    server = LangSmith()
    monkeypatch.setenv("LANGSMITH_ENDPOINT", server.api_url)
    monkeypatch.setenv("LANGSMITH_API_KEY", KEY)
    get_env_var.cache_clear()
    yield server
    get_env_var.cache_clear()
    server.close()
    assert server.problems == []


def test_a_comparison_is_published_only_once_it_is_confirmed(smith, serve, shop, page):
    other = shop.replay(shop.fork("ticket-3", at=5, policy={"models": "resample"}))
    page.goto(serve(shop, verifier=demo.verifier).url(f"/compare?a=ticket-3&b={other.thread_id}"))
    page.get_by_role("button", name="Publish to LangSmith").click()
    assert smith.requests == []
    page.get_by_role("button", name="Publish", exact=True).click()
    expect(page.get_by_role("link", name="Open the comparison in LangSmith")).to_be_visible()
    assert len(smith.comparisons) == 1


def test_a_traced_step_s_link_is_looked_up_on_a_click(smith, serve, page):
    travel = Travel()
    with tracing_context(enabled=True, client=smith.client(), project_name="refunds"):
        run = travel.say("Refund my trip to Paris")
    smith.requests, smith.problems = [], []  # So far only LangChain's own tracer has sent anything.
    page.goto(serve(travel.mv).url("/run?id=trip&step=1"))
    assert smith.requests == []
    page.get_by_role("button", name="LangSmith").click()
    link = page.get_by_role("link", name="Open the trace")
    expect(link).to_have_attribute("href", re.compile(run.steps[1].trace_run_id))
