import zipfile

from langchain.agents import create_agent
from langgraph_multiverse.adapters.middleware import FixMiddleware
from playwright.sync_api import expect

from langgraph_multiverse import MultiverseSaver, demo
from tests.support.tickets import SENTENCE, handle_tickets, with_assistant


def test_a_database_and_a_sentence_lead_to_a_downloaded_fix_that_works(serve, page, tmp_path):
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        mv = with_assistant(demo.graph(saver, seed=demo.SEED))
        thread_ids = handle_tickets(mv)
        paid = list(demo.refunds)
        page.goto(serve(mv).url())
        page.get_by_label("Status").select_option("failed")
        expect(page.get_by_role("heading", name="No run matches with these filters")).to_be_visible()
        page.get_by_label("Status").select_option("completed")
        page.get_by_label("Search the runs").fill("a-1043")
        expect(page.locator("tbody .name")).to_have_text([thread_ids["A-1043"]])
        page.locator("tbody .name").click()

        page.get_by_role("button", name="Label").click()
        page.get_by_label("Note").fill(SENTENCE)
        page.get_by_role("button", name="Save").click()
        expect(page.locator(".head")).to_contain_text("labelled failed")

        page.get_by_role("link", name="Analysis").click()
        page.get_by_role("link", name="The smallest fix").click()
        expect(page.get_by_label("What should have happened?")).to_have_value(SENTENCE)
        expect(page.locator("#preflight")).to_contain_text("Nothing seems to be missing.")
        page.get_by_label("Budget in live model calls").fill("7")
        expect(page.locator("#preflight")).to_contain_text("The budget would stop it at about 7 live calls")
        assert mv.engine.assistant.given.live_calls == 0
        page.get_by_label("Budget in live model calls").fill("2000")
        page.get_by_role("button", name="Start").click()

        expect(page.locator(".result > header .pill")).to_have_text("fixed")
        expect(page.locator("#snippet")).to_contain_text("FixMiddleware('fix.yaml')")
        with page.expect_download() as fix:
            page.get_by_role("link", name="Fix file").click()
        fix.value.save_as(tmp_path / fix.value.suggested_filename)
        page.get_by_label("It imports the graph from").fill("shop.agent:graph")
        with page.expect_download() as test:
            page.get_by_role("button", name="Test and record").click()
        assert demo.refunds == paid

    with zipfile.ZipFile(test.value.path()) as archive:
        source, record = archive.namelist()
        assert f"'shop.agent:graph',\n        {record!r}," in archive.read(source).decode()
    tools, middleware = [demo.get_order, demo.get_policy, demo.issue_refund], [FixMiddleware(tmp_path / "fix.yaml")]
    fixed = create_agent(demo.ScriptedModel(), tools, system_prompt=demo.PROMPT, middleware=middleware)
    assert all(demo.verifier(fixed.invoke({"messages": "Order A-1042 arrived broken."})) for _ in range(12))
