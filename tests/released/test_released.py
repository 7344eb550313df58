"""Every release reads the databases and exports of those before it."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from langgraph_multiverse import CheckpointResume, MultiverseSaver, Reader
from tests.released.shop import LIVE, Order, shop
from tests.released.write import CONFIG, contents

RELEASES = {path.parent.name: path.parent for path in Path(__file__).parent.glob("*/contents.json")}


def test_this_version_has_left_its_files():
    assert version("langgraph-multiverse") in RELEASES, "python -m tests.released.write"


@pytest.mark.parametrize("kind", ["database", "export"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_file_opens_whole_verifies_and_replays(release, kind, tmp_path):
    folder, path = RELEASES[release], tmp_path / "runs.db"
    expected = json.loads((folder / "contents.json").read_text(encoding="utf-8"))
    if kind == "database":
        shutil.copy(folder / "runs.sqlite", path)
    reader = Reader.open(path, create=kind == "export")
    with reader.saver:
        if kind == "export":
            reader.load(folder / "export.json")
        assert contents(reader) == expected
        assert reader.saver.store.verify().problems == []
        assert [entry["action"] for entry in reader.audit()] == (["load"] if kind == "export" else ["fork", "replay"])
    with MultiverseSaver(path) as saver:
        mv = shop(saver)
        LIVE.clear()
        for thread_id, recorded in expected["runs"].items():
            assert mv.run(thread_id).model_dump_json()
            assert mv.replay(thread_id).root_hash == recorded["root_hash"]
        assert LIVE == []
        *later, first = mv.graph.get_state_history(CONFIG)
        assert first.values == {"messages": []} and {type(state.values["order"]) for state in later} == {Order}
        assert mv.fork("order-1", CheckpointResume(snapshot="before the price")).step == 2
        assert mv.replay(mv.branch("cheap")).values["messages"][-1].text == "Refunded 5 €."
