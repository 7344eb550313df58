"""Write this version's database and export: `python -m tests.released.write`.

Run it once for each release. The files of earlier ones stay as they are, so that every later one must read them.
"""

import json
from importlib.metadata import version
from pathlib import Path

from langgraph.types import Command

from langgraph_multiverse import MultiverseSaver, ToolResultSubstitution, plain
from tests.released.shop import Order, shop

CONFIG = {"configurable": {"thread_id": "order-1", "customer": "Zoë"}}


def contents(reader):
    """What a later release must read back."""
    run = reader.run("order-1")
    return {
        "runs": {
            each.thread_id: {"root_hash": each.root_hash, "steps": len(each.steps), "values": plain(each.values)}
            for each in (run, *reader.replays(run))
        },
        "branches": {
            branch.name: [each.to_mapping() for each in branch.interventions] for branch in reader.branches(run)
        },
    }


def write(folder):
    folder.mkdir()
    with MultiverseSaver(folder / "runs.sqlite") as saver:
        mv = shop(saver)
        for item in ("kettle", "lamp"):
            mv.graph.invoke({"messages": [("user", item)], "order": Order(id=item, photo=bytes(range(8)))}, CONFIG)
            mv.graph.invoke(Command(resume="yes"), CONFIG)
        mv.graph.update_state(CONFIG, {"approved": "checked"})
        run = mv.run(CONFIG)
        mv.snapshot(run, at=2, name="before the price")
        mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_price", value="5 €", occurrence=-1), name="cheap"))
        mv.export(run, folder / "export.json")
        (folder / "contents.json").write_text(json.dumps(contents(mv), indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write(Path(__file__).with_name(version("langgraph-multiverse")))
