"""How long the console's views take in Chromium, with 10,000 runs in the store and a run of 1,000 steps open.

python -m benchmarks.console [--backend sqlite|postgres] [--runs N] [--steps N] [--keep FILE|URL]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from urllib.parse import parse_qsl, urlencode, urlsplit

import psutil
from langgraph.graph import START, MessagesState, StateGraph
from playwright.sync_api import Page

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, ToolResultSubstitution, demo, listing
from tests.support.console import LAPTOP, chromium
from tests.support.postgres import new_database
from tests.support.transcripts import Player, conversations, joined

LONG = "long"
REPAIRED = "ticket-3"
FIRST_PAGE = 30
KEY_PRESSES = 60
SERVE = sys.executable, "-m", "langgraph_multiverse", "serve", "--port", "0", "--db"
WITH_GRAPH = "--graph", "langgraph_multiverse.demo:graph", "--verifier", "langgraph_multiverse.demo:verifier"
PAINTED = "() => new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
PRESS = """key => new Promise(done => {
  const start = performance.now();
  const watcher = new MutationObserver(() => {
    watcher.disconnect();
    requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
  });
  watcher.observe(document.querySelector(".debugger"), { childList: true });
  document.body.dispatchEvent(new KeyboardEvent("keydown", { key, bubbles: true }));
})"""


def fill(location: str, runs: int, steps: int) -> None:
    """The list's first page is real conversations and the long run. The runs behind them are short."""
    with MultiverseSaver(location) as saver:
        builder = StateGraph(MessagesState).add_node("reply", lambda state: {"messages": [("ai", "Done.")]})
        short = Multiverse(builder.add_edge(START, "reply").compile(checkpointer=saver)).graph
        for number in range(runs - FIRST_PAGE - 1):
            short.invoke({"messages": f"Task {number}"}, {"configurable": {"thread_id": f"task-{number}"}})
        for conversation in conversations()[:FIRST_PAGE]:
            player = Player(conversation, saver)
            player.play(graph=Multiverse(player.graph).graph)
        player = Player(joined(steps + 10), saver)
        mv = Multiverse(player.graph)
        player.play(LONG, graph=mv.graph)
        calls = [call for call in mv.run(LONG).calls if call.kind == "tool"]
        mv.replay(mv.fork(LONG, ToolResultSubstitution(call=calls[len(calls) // 2].id, value="Error: try again")))


def add_results(location: str) -> None:
    """The demo's three tickets, with a repair and a backtest."""
    with MultiverseSaver(location) as saver:
        if saver.store.thread(REPAIRED) is None:
            tickets = list(demo.handle_tickets(mv := demo.graph(saver, seed=demo.SEED)))
            mv.repair(REPAIRED, demo.verifier, concurrency=1)
            mv.backtest(tickets)


def triaged(page: Page, origin: str, token: str) -> dict[str, str]:
    """Groups last only as long as their server, so it triages the tickets first."""
    page.goto(f"{origin}/triage?q=ticket-&{token}")
    page.get_by_role("button", name="Start").click()
    page.wait_for_url("**/groups?*")
    return {"id": dict(parse_qsl(urlsplit(page.url).query))["id"]}


def cpu(server: subprocess.Popen) -> float:
    """Milliseconds spent so far by the console and the browser, not by PostgreSQL. Load changes this little."""
    browser = [each for each in psutil.Process().children(recursive=True) if "chromium" in each.name()]
    return 1000 * sum(sum(each.cpu_times()[:2]) for each in (psutil.Process(server.pid), *browser))


def measure(location: str) -> None:
    with (reader := Reader.open(location)).saver:
        steps, total = len(reader.run(LONG).steps), reader.saver.store.count_threads(roots_only=True)
        repair, backtest = listing.results(reader, REPAIRED, "repair")[0], listing.backtests(reader)[0]
    print(f"{total:,} runs, and one of {steps:,} steps. Milliseconds until painted, each view in a new server.")
    print(f"{'view':34}{'first':>8}{'again':>8}{'first, CPU':>12}")
    late = {"id": LONG, "step": steps - KEY_PRESSES - 1}
    views = {
        "list of runs": ("", {}),
        "list, last page": ("", {"page": total // 25}),
        "list, searched": ("", {"q": "task-99"}),
        "list, searched for a rare word": ("", {"q": "A-1043"}),
        "list, filtered": ("", {"status": "completed", "tool": "get_order", "since": "month"}),
        "timeline, late step": ("run", late),
        "timeline, state searched": ("run", {**late, "q": "economy"}),
        "branches": ("branches", {"id": LONG}),
        "comparison": ("compare", {"a": LONG}),
        "analysis": ("analysis", {"id": LONG}),
        "audit trail": ("audit", {"id": LONG}),
        "form of a repair": ("start", {"id": LONG, "task": "repair"}),
        "repair, with its downloads": ("result", {"id": repair.id}),
        "form of a triage, filtered": ("triage", {"status": "completed"}),
        "groups of a triage": ("groups", {}),
        "backtests": ("backtests", {}),
        "one backtest": ("result", {"id": backtest.id}),
    }
    with chromium() as browser:
        page = browser.new_page(viewport=LAPTOP)
        for name, (view, query) in views.items():
            flags = WITH_GRAPH if view in ("start", "triage", "groups") else ()
            with subprocess.Popen(
                [*SERVE, location, *flags], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            ) as server:
                try:
                    origin, _, token = server.stdout.readline().split()[-1].partition("/?")
                    page.goto(f"{origin}/static/icon.svg?{token}")
                    asked = triaged(page, origin, token) if view == "groups" else query
                    times, spent = [], [cpu(server)]
                    for _ in range(2):
                        assert page.goto(f"{origin}/{view}?{urlencode(asked)}&{token}").ok
                        times.append(page.evaluate(PAINTED))
                        spent.append(cpu(server))
                    print(f"{name:34}{times[0]:8.0f}{times[1]:8.0f}{spent[1] - spent[0]:12.0f}")
                    if query is late:
                        presses = sorted(page.evaluate(PRESS, "ArrowDown") for _ in range(KEY_PRESSES))
                        each = (cpu(server) - spent[-1]) / KEY_PRESSES
                finally:
                    server.terminate()
    median, high = statistics.median(presses), presses[int(0.95 * KEY_PRESSES) - 1]
    print(
        f"Stepping through the last {KEY_PRESSES}: median {median:.0f}, 95% within {high:.0f}, most {presses[-1]:.0f}"
    )
    print(f"CPU for a step: {each:.0f}. Load average: {psutil.getloadavg()[0]:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--steps", type=int, default=1_000)
    parser.add_argument("--keep", help="a database to fill once, and measure again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = options.keep or (f"{folder}/runs.db" if options.backend == "sqlite" else new_database())
        with MultiverseSaver(location) as saver:
            is_filled = saver.store.thread(LONG) is not None
        if not is_filled:
            fill(location, options.runs, options.steps)
        add_results(location)
        measure(location)


if __name__ == "__main__":
    main()
