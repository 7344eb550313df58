import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from langgraph_multiverse.cli.main import app
from tests.support.waiting import PATIENCE, interruptible, until

COMMANDS = typer.main.get_command(app).commands
MULTIVERSE = sys.executable, "-m", "langgraph_multiverse"


def test_help_loads_neither_langgraph_nor_rich():
    code = "import sys, atexit, langgraph_multiverse.cli as c; atexit.register(lambda: print(*sys.modules)); c.main()"
    loaded = subprocess.run(
        [sys.executable, "-c", code, "repair", "--help"], capture_output=True, text=True
    ).stdout.split()
    assert "--verifier" in loaded
    assert {"langgraph", "langchain_core", "rich"}.isdisjoint(loaded)


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_json_examples_that_parse_and_a_place_in_the_manual(multiverse, name):
    told = multiverse(name, "--help").out
    examples = re.findall(rf"^ +multiverse {name}\b(.*)", told.replace("\\\n", ""), re.MULTILINE)
    assert "--json" in told
    assert examples
    for example in examples:
        COMMANDS[name].make_context(name, shlex.split(re.sub(r" > \S+$", "", example)))  # Less a redirection.
    assert f"`{name}" in (Path(__file__).parents[2] / "docs" / "cli.md").read_text(encoding="utf-8")


def test_no_arguments_list_the_commands(multiverse):
    done = multiverse()
    assert done.code == 0
    assert all(f"\n  {name} " in done.out for name in COMMANDS)


@pytest.mark.parametrize(
    "command",
    [
        "runs",
        "show t",
        "branches t",
        "diff a b",
        "targets t",
        "shell t",
        "fork t",
        "snapshot t s",
        "report t",
        "export t",
        "verify",
        "prune --older-than 1d",
        "audit",
        "serve",
        "publish t",
        "replay t --graph langgraph_multiverse.demo:graph",
        "load absent.json",
        "migrate absent.db",
    ],
)
def test_a_mistyped_path_is_a_short_error_and_creates_nothing(multiverse, command):
    done = multiverse(*command.split(), "--db", "typo/runs.db", "--json")
    assert (done.code, done.out, os.listdir()) == (2, "", [])
    assert re.fullmatch(r"Error: .*(typo/runs\.db|absent\.\w+).*\n", done.err)


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("runs --db=", "--db PATH"),
        ("show tickt-3", "Did you mean 'ticket-3'"),
        ("show ticket-3 --step 99", "steps 0 to 7"),
        ("diff ticket-3", "second run"),
        ("targets ticket-3 --kind claws", "'clause'"),
        ("fork ticket-3 {nope", "the argument"),
        ("fork ticket-3 absent.yaml", "absent.yaml"),
        ("replay ticket-3 --stub refund", "TOOL=RESULT"),
        ("replay ticket-3 --stub refund={oops", "starts like JSON"),
        ("replay ticket-3 --models sometimes", "resample"),
        ("attribute ticket-3", "--verifier"),
        ("attribute ticket-3 --verifier langgraph_multiverse.demo:PROMPT", "takes a function"),
        ("attribute ticket-3 --verifier langgraph_multiverse.demo:verifier --budget -1", "budget"),
        ("report ticket-3 -o runs.db", "is a database"),
        ("report ticket-3 -o runs.db/inside.html", "runs.db"),
        ("shwo", "Did you mean 'show'"),
    ],
)
def test_a_mistake_is_told_with_its_way_out(multiverse, tickets, command, advice):
    done = multiverse(*command.split())
    assert (done.code, done.out) == (2, "")
    assert advice in done.err
    assert "Traceback" not in done.err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_closed_pipe_is_quiet(tickets, flags):
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run([*MULTIVERSE, "show", "ticket-3", *flags], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_what_the_users_code_prints_stays_out_of_the_json(tickets):
    Path("noisy.py").write_text(
        "import os\nfrom langgraph_multiverse.demo import graph\nprint('printed')\nos.write(1, b'written')\n"
    )
    done = subprocess.run([*MULTIVERSE, "replay", "ticket-3", "--graph", "noisy:graph", "--json"], capture_output=True)
    assert json.loads(done.stdout)["trust"]["faithful"]
    assert b"printed" in done.stderr
    assert b"written" in done.stderr


def test_ctrl_c_keeps_the_finished_rollouts(multiverse, tickets):
    Path("checks.py").write_text(
        "import itertools, pathlib, time\n"
        "judged = itertools.count()\n"
        "def verifier(outputs):\n"
        "    if next(judged) == 40 and pathlib.Path('hold').exists():\n"
        "        pathlib.Path('held').touch()\n"
        "        while pathlib.Path('hold').exists(): time.sleep(0.01)\n"
        "    return False\n"
    )
    Path("hold").touch()
    command = "drift", "ticket-3", "--verifier", "checks:verifier", "--json"
    with interruptible("from langgraph_multiverse.cli import main; main()", *command, "--repeats", "500") as process:
        until(lambda: process.poll() is not None or os.path.exists("held"))
        process.send_signal(signal.SIGINT)
        os.remove("hold")
        told = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 130
    assert told.splitlines()[-1].startswith("Stopped. The finished rollouts are stored")
    assert multiverse(*command, "--repeats", "6").json["reused"] > 0
