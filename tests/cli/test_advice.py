"""Advice is a flag on the command line."""

import ast
import json
import re
from pathlib import Path

import pytest
import typer.main

import langgraph_multiverse
from langgraph_multiverse.advice import WAYS_OUT
from langgraph_multiverse.cli.main import app

PACKAGE = Path(langgraph_multiverse.__file__).parent
FLAGS = {flag for command in typer.main.get_command(app).commands.values() for p in command.params for flag in p.opts}
CHEAPER = json.dumps({"kind": "tool_result_substitution", "tool": "get_order", "value": "paid $7"})


def test_a_command_that_the_console_names_has_the_flag():
    commands = typer.main.get_command(app).commands
    named = [pair for row in WAYS_OUT.values() for pair in re.findall(r"multiverse (\w+) (--[\w-]+)", row.console)]
    assert (
        named and [(name, flag) for name, flag in named if all(flag not in p.opts for p in commands[name].params)] == []
    )


def texts(node):
    """The strings in some code, but for docstrings. `x` stands for what an f-string fills in."""
    if isinstance(node, ast.JoinedStr):
        filled = {ord("r"): "'x'"}
        yield "".join(p.value if isinstance(p, ast.Constant) else filled.get(p.conversion, "x") for p in node.values)
    elif isinstance(node, ast.Constant):
        yield from [node.value] if isinstance(node.value, str) else []
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts(child)


def files():
    every = [*PACKAGE.rglob("*.py"), *(Path(__file__).parents[2] / "adapters").rglob("*.py")]
    return [file for file in every if file != PACKAGE / "advice.py" and PACKAGE / "cli" not in file.parents]


@pytest.mark.parametrize("audience", ["cli", "console"])
def test_every_way_out_gives_flags_that_exist_and_no_python(audience):
    said = " ".join(getattr(wording, audience) for wording in WAYS_OUT.values())
    assert set(re.findall(r"--[a-z-]+", said)) <= FLAGS
    assert not re.search(r"ReplayPolicy|\bmv\.|\w=[ ,.:]", said)


def test_the_table_has_the_rows_that_messages_name_and_no_others():
    named = {row for file in files() for row in re.findall(r'way_out\(\s*"(\w+)"', file.read_text(encoding="utf-8"))}
    assert named == set(WAYS_OUT)


def test_no_message_spells_a_policy_or_a_keyword_that_has_a_flag():
    def is_python(advice):
        keywords = re.findall(r"\b(\w+)=(?=[ ,:;)]|\.(?!\.)|$)", advice)
        return "ReplayPolicy(" in advice or any(f"--{name.replace('_', '-')}" in FLAGS for name in keywords)

    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in files())
    assert [message for tree in trees for message in texts(tree) if " " in message and is_python(message)] == []


@pytest.fixture
def bare(tickets, monkeypatch, multiverse):
    """The demo's agent without its policy, and a branch in which it refunds another amount."""
    Path("agent.py").write_text(
        "from langgraph_multiverse import demo\n"
        "graph, verifier = demo.graph(seed=1).engine.graph, demo.verifier\n"
        "def is_amount(outputs, reference_outputs): return False\n"
    )
    monkeypatch.setenv("MULTIVERSE_GRAPH", "agent:graph")
    monkeypatch.setenv("MULTIVERSE_VERIFIER", "agent:verifier")
    multiverse("fork", "ticket-3", CHEAPER, "--name", "cheaper")
    multiverse("fork", "ticket-3", CHEAPER, "--name", "stubbed", "--stub", "issue_refund=agent:verifier")


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("replay cheaper", "--stub issue_refund=RESULT"),
        ("replay cheaper", "--live-tool issue_refund"),
        ("replay stubbed", "--stub, --sandbox, --user, --simulator or --human"),
        ("drift ticket-3 --repeats 4 --concurrency 1", "--stub issue_refund=RESULT"),
        ("drift ticket-3 --repeats 4 --concurrency 1", "--live-tool or --live-node"),
        ("attribute ticket-3 --budget 0", "--budget"),
        ("attribute ticket-3 --verifier agent:is_amount", "--reference"),
        ("repair ticket-3 --budget 0", "--budget"),
        ("repair ticket-3 --allow all", "--allow takes"),
        ("repair ticket-3 --guard ticket-3", "--guard takes"),
        ("repair ticket-3 --proposer agent:demo.SEED", "--proposer takes"),
        (f"fork ticket-3 {CHEAPER.replace(' ', '')} --at 6", "leave out --at"),
        ("load absent.json", "that `multiverse export` wrote"),
    ],
)
def test_a_real_error_gives_its_advice_in_flags(multiverse, bare, command, advice):
    done = multiverse(*command.split())
    assert advice in done.out + done.err
    assert not re.search(r"ReplayPolicy|\bmv\.|\w=[ ,.:]", done.out + done.err)


def test_advice_from_stored_rollouts_is_in_flags_too(multiverse, bare):
    command = ["drift", "ticket-3", "--repeats", "4", "--concurrency", "1"]
    multiverse(*command)
    again = multiverse(*command).out
    assert "reused" in again
    assert "--stub issue_refund=RESULT" in again
    assert "ReplayPolicy" not in again


def test_what_the_user_wrote_is_never_reworded(multiverse, bare):
    assert "a larger budget= or mv.drift" in multiverse("show", "a larger budget= or mv.drift").err
