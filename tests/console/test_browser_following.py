"""Pages that keep up with a run, and keep what the user was doing."""

import threading

from playwright.sync_api import expect

from langgraph_multiverse import Multiverse
from tests.console.test_browser import edit
from tests.support.models import ScriptedModel
from tests.support.travel import Travel, script
from tests.support.waiting import PATIENCE, until

PHONE = {"width": 390, "height": 800}
OFF_SCREEN = """() => [...document.querySelectorAll("button, a.button, a.name, input, textarea")]
  .filter((each) => each.checkVisibility() && !each.closest(".tabs"))
  .filter((each) => each.getBoundingClientRect().right > innerWidth || each.getBoundingClientRect().width < 8)
  .map((each) => each.outerHTML)"""


def test_a_running_run_is_followed_to_its_end_past_a_failed_poll(serve, page):
    turns = threading.Semaphore(0)
    travel = Travel(model=ScriptedModel(lambda request: turns.acquire(timeout=PATIENCE) and script(request)))
    console = serve(travel.mv)
    thread = threading.Thread(target=travel.say, args=["Refund my trip to Paris"])
    turns.release()
    thread.start()
    try:
        until(lambda: travel.ran)
        page.goto(console.url("/run?id=trip"))
        expect(page.locator("#step")).to_contain_text("model call, under way")
        expect(page.locator("#head .title .pill")).to_have_text("running")
        page.context.set_offline(True)
        expect(page.get_by_role("alert")).to_contain_text("does not answer")
        page.context.set_offline(False)
        turns.release()
        expect(page.locator("#step h2")).to_have_text("Step 5 model")
        expect(page.get_by_role("alert")).to_be_hidden()
        page.locator('.row[data-step="2"]').click()
        expect(page.locator("#step h2")).to_have_text("Step 2 tools")
    finally:
        turns.release(3)
        thread.join()
    expect(page.locator("#head .title .pill")).to_have_text("completed")
    expect(page.get_by_role("button", name="Edit the result of get_fare")).to_be_visible()
    assert "at=" in page.url


def test_stepping_keeps_the_focus_the_opened_state_and_an_edit_which_is_sent_once(serve, shop, page):
    page.goto(serve(shop).url("/run?id=ticket-3&step=3"))
    page.locator('#state [data-pointer="/messages/2"] > summary .key').click()
    inner = page.locator("#state .line", has_text="tool_call_id")
    expect(inner).to_be_visible()
    page.get_by_role("button", name="Next step").focus()
    for step in (4, 5):
        page.keyboard.press("Enter")
        expect(page.locator("#step")).to_have_attribute("data-step", str(step))
    expect(inner).to_be_visible()

    page.get_by_label("Search the state").fill("coupon")
    expect(page.locator("#state mark")).to_have_text(["coupon"])
    page.keyboard.press("Escape")
    expect(page.locator("#state mark")).to_have_count(0)

    page.locator('.row[data-step="2"]').click()
    page.get_by_role("button", name="Edit the result of get_order").click()
    page.get_by_label("New value").fill("paid $210")
    page.locator('.row[data-step="1"]').click()
    expect(page.locator("#step")).to_have_attribute("data-step", "1")
    page.locator('.row[data-step="2"]').click()
    expect(page.get_by_label("New value")).to_have_value("paid $210")
    page.evaluate("() => [1, 2].forEach(() => document.querySelector('form.editor').requestSubmit())")
    expect(page.locator(".pair.first")).to_be_visible()
    assert len(shop.branches("ticket-3")) == 1
    page.get_by_role("link", name="Timeline").click()
    page.locator('.row[data-step="2"]').click()
    expect(page.locator("#step")).to_have_attribute("data-step", "2")
    assert page.evaluate("sessionStorage.length") == 0


def test_on_a_phone_a_blocked_branch_is_answered_from_its_list_and_nothing_is_off_the_screen(serve, page):
    travel = Travel()
    travel.say("Refund my trip to Paris")
    page.set_viewport_size(PHONE)
    page.goto(serve(Multiverse(travel.graph)).url())
    assert page.evaluate(OFF_SCREEN) == [] and page.locator("a.name").bounding_box()["width"] > 100
    page.locator("a.name").click()
    page.locator('.row[data-step="2"]').click()
    expect(page.locator("#step h2")).to_have_text("Step 2 tools")
    assert page.evaluate(OFF_SCREEN) == []
    edit(page, "the result of get_fare", "60 USD")
    expect(page.get_by_label("Answer refund yourself")).to_be_visible()
    page.get_by_role("link", name="Branches").click()
    page.get_by_label("Answer refund yourself").fill('{"sent": 60}')
    assert page.evaluate(OFF_SCREEN) == []
    page.get_by_label("Send JSON as text").check()
    page.get_by_role("button", name="Go on with this result").click()
    expect(page.locator(".pair").last).to_contain_text('Done: {"sent": 60}')
    assert page.evaluate(OFF_SCREEN) == []
    assert travel.mv.branches("trip")[0].answers[0].value == '{"sent": 60}'
