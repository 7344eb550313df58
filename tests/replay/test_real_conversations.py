"""Public support conversations replay in another process, with no live call."""

import json
import subprocess
import sys

import langgraph_multiverse as lm
from tests.support.transcripts import Player, conversations

MODULE = "tests.replay.test_real_conversations"


def check(location):
    """Runs in a new process: replay each conversation, and fork it at its last tool result."""
    found = {}
    with lm.MultiverseSaver(location) as saver:
        for conversation in conversations():
            player = Player(conversation, saver)
            mv = lm.Multiverse(player.graph)
            run = mv.run(player.thread_id)
            same = mv.replay(run)
            facts = found[run.thread_id] = {"hash": same.root_hash, "live": player.model_calls + player.tool_calls}
            facts["same_state"] = same.model_dump(include={"values"}) == run.model_dump(include={"values"})
            if results := [call for call in run.calls if call.kind == "tool"]:
                patch = lm.ToolResultSubstitution(tool=results[-1].name, occurrence=-1, value="changed")
                other = mv.replay(mv.fork(run, patch))
                facts["diverges_there"] = mv.diff(run, other).first_divergence == run.steps[results[-1].step]
                facts["tools_run"] = player.tool_calls
    return found


def test_every_real_conversation_replays_in_a_new_process_and_forks_at_its_last_result(tmp_path, pytestconfig):
    expected = {}
    with lm.MultiverseSaver(tmp_path / "runs.db") as saver:
        for conversation in conversations():
            player = Player(conversation, saver)
            player.play(callbacks=[lm.MultiverseCallbackHandler(saver)])
            facts = {"hash": lm.Multiverse(player.graph).run(player.thread_id).root_hash, "live": 0, "same_state": True}
            expected[player.thread_id] = facts | ({"diverges_there": True, "tools_run": 0} if player.tool_calls else {})
    code = f"import json, sys; from {MODULE} import check; print(json.dumps(check(sys.argv[1])))"
    command = [sys.executable, "-c", code, tmp_path / "runs.db"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE, check=True)
    assert len(expected) == 100
    assert json.loads(done.stdout) == expected
