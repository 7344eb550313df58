import subprocess
import sys
from html.parser import HTMLParser

import pytest

from langgraph_multiverse import Case, Multiverse, MultiverseSaver, PromptClauseMask, UsageError, demo
from langgraph_multiverse.console import report
from tests.support.console import MARKUP
from tests.support.transcripts import Player, joined

CLAUSE = "When in doubt, give the customer the higher amount."


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(source)
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.lasttag != "style":
            self._texts.append(data)

    def with_class(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]

    def assert_stands_alone(self):
        assert not {tag for tag, _ in self.elements} & {"script", "link", "img", "iframe"}
        assert all(attributes.get("href", "#").startswith("#") for _, attributes in self.elements)


@pytest.fixture(scope="module")
def shop():
    mv = demo.graph(seed=demo.SEED)
    *_, run = demo.handle_tickets(mv)
    in_turn = {"concurrency": 1}  # So that the seeded dice fall the same way each time.
    fix = mv.repair(run, demo.verifier, **in_turn)
    spec = {
        "base_run_id": run.id,
        "hypotheses": [{"name": "no clause", "interventions": PromptClauseMask(text=CLAUSE)}],
    }
    return mv, {
        "run": run,
        "diff": mv.diff(run, fix.passing),
        "repair": fix,
        "attribution": mv.attribute(run, demo.verifier, **in_turn),
        "validation": mv.validate(fix, demo.verifier, [Case(name="again", run=run)], **in_turn),
        "shapley": mv.shapley(run, demo.verifier, budget=150, **in_turn),
        "drift": mv.drift(run, demo.verifier, state_scorer=lambda outputs: 0.5, **in_turn),
        "faithfulness": mv.faithfulness(run, demo.verifier, repeats=4, **in_turn),
        "experiment": mv.experiment(spec, demo.verifier, **in_turn),
    }


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("run", 'issue_refund(order_id="A-1043", amount=350)'),
        ("diff", "First divergence"),
        ("repair", CLAUSE),
        ("attribution", "lost at step 5"),
        ("validation", "Pass rate over 1 case"),
        ("shapley", "Shares of the blame"),
        ("drift", "health 0.50"),
        ("faithfulness", "A full refund is $350."),
        ("experiment", "10 of 10 passed"),
    ],
)
def test_a_record_draws_itself_in_a_file_and_in_a_notebook(shop, tmp_path, name, words):
    record = shop[1][name]
    assert record.to_html(tmp_path / "page.html") == (tmp_path / "page.html").read_text(encoding="utf-8")
    for page in (Page(record.to_html()), Page(record._repr_html_())):
        assert words in page.text
        page.assert_stands_alone()


@pytest.mark.parametrize("task", ["attribute", "shapley", "drift", "faithfulness", "repair"])
def test_a_result_with_nothing_to_chart_says_what_it_needs(task):
    mv = demo.graph(seed=demo.SEED)
    *_, run = demo.handle_tickets(mv)
    assert "budget" in Page(getattr(mv, task)(run, demo.verifier, budget=0).to_html()).text


def test_a_chart_puts_each_estimate_at_its_height(shop):
    found = shop[1]["attribution"]
    page = Page(found.to_html())
    bottom, *_, top = (float(line["d"].split()[1].partition("H")[0]) for line in page.with_class("grid")[:5])
    heights = [(bottom - float(point["cy"])) / (bottom - top) for point in page.with_class("point")]
    assert heights == pytest.approx([point.success.value for point in found.curve], abs=0.001)


def test_a_result_s_text_stays_text(shop):
    fix = shop[1]["repair"]
    page = Page(fix.model_copy(update={"summary": MARKUP, "diff": f"-{MARKUP}\ud800", "thread_id": MARKUP}).to_html())
    page.assert_stands_alone()
    assert "<script>window.obeyed=1</script>" in page.text and r"\x1b[31m\u202e\ud800" in page.text


def test_a_report_has_the_results_the_fixed_run_and_the_audit_trail(shop):
    mv, records = shop
    page = Page(report(mv, records["run"].thread_id))
    page.assert_stands_alone()
    assert len(page.with_class("result")) == 7
    assert all(words in page.text for words in (records["repair"].summary, "Beside “fix”", "Audit trail"))


def test_a_run_s_page_grows_no_faster_than_the_run():
    sizes = []
    for length in (100, 200):
        player = Player(joined(length), MultiverseSaver(":memory:"))
        mv = Multiverse(player.graph)
        player.play(graph=mv.graph)
        page = mv.run(player.thread_id).to_html()
        assert page.count("you must list the action details") == 1
        sizes.append(len(page))
    assert sizes[1] < 2.3 * sizes[0]


def test_a_path_that_cannot_be_written_is_named(shop, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(UsageError, match="taken"):
        shop[1]["run"].to_html(tmp_path / "taken")


def test_templates_and_the_web_server_load_only_when_they_are_used():
    program = (
        "import sys; from langgraph_multiverse import Multiverse; assert 'langgraph_multiverse.render.pages' not in "
        "sys.modules; from langgraph_multiverse.console import report; assert 'uvicorn' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
