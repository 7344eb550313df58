"""Each feature through Python, the command line and the console, at the usual size and at ten times it.

python -m benchmarks.features [FEATURE ...]
"""

import asyncio
import json
import os
import resource
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import NamedTuple

from langchain.agents import create_agent
from langchain_core.messages import convert_to_openai_messages
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, Sandbox
from tests.support.models import ScriptedModel, call

TURNS, RUNS = 6, 20
"""The usual size: a conversation of 12 decisions, as in `benchmarks.airline`, and a day's tickets of a small shop."""
TODAY = "Refund what the customer paid. Confirm it in one sentence."
EARLIER = f"{TODAY} Round up."
AGENT = "from benchmarks.features import agent, paid_right\ngraph = lambda: agent({!r}, {})\n"


@tool
def refund(order: int, amount: int) -> str:
    """Refund an order."""
    return f"Refunded {amount} on order {order}. " + "The money arrives within five working days. " * 10


def answer(request):
    """Told to round up, it pays too much for every third order. No two of its sentences are the same."""
    if request.last.type == "tool":
        return f"Done, under reference {secrets.token_hex(4)}."
    order = int(request.last.text.split()[1])
    return call("refund", order=order, amount=99 if "Round up" in request.system and order % 3 == 0 else 10)


def paid_right(outputs):
    return [each for said in outputs["messages"] for each in getattr(said, "tool_calls", ())][-1]["args"][
        "amount"
    ] == 10


@contextmanager
def sandbox(run):
    yield Sandbox(tools=["refund"])


def agent(prompt, has_sandbox=True, saver=None):
    graph = create_agent(
        ScriptedModel(answer), [refund], system_prompt=prompt, checkpointer=saver or MultiverseSaver(":memory:")
    )
    policy = ReplayPolicy(sandbox=sandbox, user=lambda recorded: recorded[0] if recorded else None)
    return Multiverse(graph, policy if has_sandbox else None)


class Feature(NamedTuple):
    """One job as each interface spells it. `arguments` gives those of the Python `method`."""

    method: str
    arguments: Callable[[Multiverse], tuple[list, dict]]
    command: str
    request: tuple[str, dict] | None = None
    prompt: str = EARLIER
    has_sandbox: bool = True


def features(step):
    judged, form = "--verifier agent:paid_right", {"id": "long", "budget": 1_000}
    return {
        "import": Feature("import_run", lambda _: (["chat.json"], {}), "import chat.json"),
        "rebase": Feature("rebase", lambda _: (["long"], {}), "rebase long", ("/api/rebase", {"id": "long"}), TODAY),
        "export": Feature("export", lambda _: (["long", "out.json"], {"redact": True}), "export long --redact"),
        "search": Feature("runs", lambda _: (["ann17@"], {}), "runs --search ann17@", ("/?q=ann17@", None)),
        "triage": Feature(
            "triage",
            lambda _: ([None, paid_right], {}),
            f"triage {judged}",
            ("/api/triage", {"filters": {}, "budget": 0}),
        ),
        "backtest": Feature(
            "backtest",
            lambda mv: ([mv.runs("ticket"), paid_right, agent(EARLIER, saver=mv.saver)], {}),
            f"backtest --search ticket --baseline HEAD {judged}",
            prompt=TODAY,
        ),
        "preflight": Feature(
            "preflight",
            lambda _: (["long", paid_right], {}),
            f"attribute long --dry-run {judged}",
            ("/api/preflight", {**form, "task": "attribute"}),
        ),
        "replay": Feature(
            "replay",
            lambda _: (["long"], {"policy": ReplayPolicy(models="resample")}),
            "replay long --models resample",
            ("/api/redo", {"id": "long", "step": 1}),
        ),
        "step": Feature(
            "repair",
            lambda _: (["long", paid_right], {"step": step}),
            f"repair long --step {step} {judged}",
            ("/api/analyse", {**form, "task": "repair", "step": step}),
            has_sandbox=False,
        ),
    }


def record(turns, runs):
    """Fill the folder with the runs, one's messages, and a repository. Returns the long run's last decision."""
    with MultiverseSaver("recorded.db") as saver:
        mv = agent(EARLIER, saver=saver)
        for thread_id, order in [*((f"ticket-{n}", n) for n in range(runs)), *(("long", n + 1) for n in range(turns))]:
            said = f"Order {order} arrived broken. Write to ann{order}@example.com."
            mv.graph.invoke({"messages": [("user", said)]}, {"configurable": {"thread_id": thread_id}})
        run = mv.run("long")
        Path("chat.json").write_text(json.dumps(convert_to_openai_messages(run.values["messages"])))
    Path("agent.py").write_text(AGENT.format(EARLIER, True))
    for command in ("init -q", "add agent.py", "-c user.name=b -c user.email=b@example.com commit -qm Baseline"):
        subprocess.run(["git", *command.split()], check=True)
    return len(run.steps) - 3


def in_python(feature, prefix=""):
    with MultiverseSaver("runs.db") as saver:
        mv = agent(feature.prompt, feature.has_sandbox, saver)
        if method := getattr(mv, prefix + feature.method, None):
            (given, options), began = feature.arguments(mv), time.process_time()
            asyncio.run(method(*given, **options)) if prefix else method(*given, **options)
            return time.process_time() - began
    return None


def in_a_process(feature):
    Path("agent.py").write_text(AGENT.format(feature.prompt, feature.has_sandbox))
    settings = {
        "MULTIVERSE_DB": "runs.db",
        "MULTIVERSE_GRAPH": "agent:graph",
        "PYTHONPATH": str(Path(__file__).parents[1]),
    }
    command, began = [sys.executable, "-m", "langgraph_multiverse", *feature.command.split()], children_cpu()
    subprocess.run(command, env=os.environ | settings, stdout=subprocess.DEVNULL, check=True)
    return children_cpu() - began


def children_cpu():
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def in_the_console(feature):
    """Until the page that shows the result has arrived."""
    from tests.support.console import running  # The command line imports this file too, and needs no browser.

    if feature.request is None:
        return None
    with (
        MultiverseSaver("runs.db") as saver,
        running(agent(feature.prompt, feature.has_sandbox, saver), verifier=paid_right) as console,
    ):
        (path, body), client, jobs = feature.request, console.client, console.workspace.jobs
        began = time.process_time()
        sent = (client.post(path, json=body) if body else client.get(path)).raise_for_status()
        url = sent.json()["url"] if "json" in sent.headers["content-type"] else None
        if url and url.startswith("/job"):
            jobs.wait(job := jobs.get(url.partition("=")[2]), 600)
            url = job.destination or sys.exit(job.error)
        if url:
            client.get(url).raise_for_status()
        return time.process_time() - began


INTERFACES = {
    "Python": in_python,
    "Async": lambda feature: in_python(feature, "a"),
    "CLI": in_a_process,
    "Console": in_the_console,
}


def measure(turns, runs, names, interfaces):
    """CPU seconds by feature and interface. Each gets its own copy of the database, so that none reuses a result."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        every = features(record(turns, runs))
        for name in names:
            for interface in interfaces:
                shutil.copy("recorded.db", "runs.db")
                seconds[name, interface] = INTERFACES[interface](every[name])
    return seconds


def main(names):
    names = names or list(features(0))
    measure(3, 6, names, INTERFACES.keys() - {"CLI"})  # Loads what is imported late.
    sizes = [measure(TURNS * times, RUNS * times, names, INTERFACES) for times in (1, 10)]
    print(f"| Feature | {' | '.join(f'{each} | 10x' for each in INTERFACES)} |\n|---|{'---:|' * 2 * len(INTERFACES)}")
    for name in names:
        cells = (size[name, interface] for interface in INTERFACES for size in sizes)
        print(f"| {name} | {' | '.join('' if each is None else f'{each:.3f}' for each in cells)} |")


if __name__ == "__main__":
    main(sys.argv[1:])
