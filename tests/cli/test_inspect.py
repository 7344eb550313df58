import io
import json
import operator
import os
import re
import sys
from pathlib import Path
from typing import TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.graph import START, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader
from langgraph_multiverse.render.formats import visible
from tests.support.models import ScriptedModel, call
from tests.support.transcripts import Player, joined

MARKUP = "[bold red]x[/] [/oops] :smile: \x1b]0;title\x07\x1b[2J\r\x9b\u202e"
SHOWN = r"[bold red]x[/] [/oops] :smile: \x1b]0;title\x07\x1b[2J"


def test_runs_lists_the_latest_first_and_says_when_there_are_more(multiverse, tickets):
    assert [run["thread_id"] for run in multiverse("runs", "--json").json] == ["ticket-3", "ticket-2", "ticket-1"]
    assert [run["thread_id"] for run in multiverse("runs", "--search", "T-2", "--json").json] == ["ticket-2"]
    page = multiverse("runs", "-n", 1, "--offset", 1)
    assert re.search(r"^ticket-2 +completed +8 .* desk lamp", page.out, re.MULTILINE)
    assert "--offset 2" in page.err


def test_show_gives_each_step_a_line_and_one_step_its_whole_request(multiverse, tickets):
    assert '5  model  issue_refund(order_id="A-1043", amount=350)' in multiverse("show", "ticket-3").out
    assert "give the customer the higher amount" in multiverse("show", "ticket-3", "--step", 5).out
    step = multiverse("show", "ticket-3", "--step", -3, "--json").json
    sizes = [len(held["messages"]) for held in (step["state"], step["calls"][0]["request"], step["state_after"])]
    assert (step["index"], sizes) == (5, [5, 6, 6])


def test_a_checkpoint_after_an_at_sign_ends_the_run_there(multiverse, tickets):
    with MultiverseSaver("runs.db") as saver:
        earlier = list(saver.list({"configurable": {"thread_id": "ticket-3"}}))[2].checkpoint["id"]
    assert len(multiverse("show", f"ticket-3@{earlier}", "--json").json["values"]["messages"]) == 6


def test_every_listed_target_of_a_kind_can_be_forked(multiverse, tickets):
    clauses = multiverse("targets", "ticket-3", "--kind", "clause", "--search", "HIGHER", "--json").json
    mask = json.dumps({"kind": "prompt_clause_mask", "target": clauses[0]["target"]})
    assert len(clauses) == 1
    assert json.dumps(clauses[0]["target"]) in multiverse("targets", "ticket-3").out
    assert multiverse("fork", "ticket-3", mask, "--json").json["step"] == 1


def test_diff_exits_with_1_only_when_asked_to(multiverse, tickets):
    assert "first differ at step 0" in multiverse("diff", "ticket-2", "ticket-3").out
    pairs = [("ticket-2", "ticket-3"), ("ticket-2", "ticket-3", "--exit-code"), ("ticket-3", "ticket-3", "--exit-code")]
    assert [multiverse("diff", *pair).code for pair in pairs] == [0, 1, 0]


def test_the_json_of_a_conversation_grows_no_faster_than_the_conversation(multiverse):
    sizes = []
    for length in (60, 120):
        with MultiverseSaver("runs.db") as saver:
            player = Player(joined(length), saver)
            state = player.play(graph=Multiverse(player.graph).graph)
        done = multiverse("show", player.thread_id, "--db", "runs.db", "--json")
        assert len(done.json["values"]["messages"]) == len(state["messages"])
        sizes.append(len(done.out) / len(json.dumps(done.json["values"])))
    assert sizes[1] < 1.3 * sizes[0]


def test_a_list_that_a_node_returns_whole_is_given_by_its_new_items(multiverse):
    builder = StateGraph(TypedDict("State", {"items": list}))
    builder.add_node("grow", lambda state: {"items": operator.add(state["items"], [len(state["items"])])})
    builder.add_edge(START, "grow").add_conditional_edges(
        "grow", lambda s: "grow" if len(s["items"]) < 9 else "__end__"
    )
    with MultiverseSaver("runs.db") as saver:
        Multiverse(builder.compile(saver)).graph.invoke({"items": []}, {"configurable": {"thread_id": "t"}})
    steps = multiverse("show", "t", "--db", "runs.db", "--json").json["steps"]
    assert steps[-1]["update"] == {"items": {"$kept": 8, "$added": [8]}}


def test_reading_imports_no_class_that_the_database_names(multiverse):
    Path("shop.py").write_text(
        "import dataclasses, typing\nfrom langgraph.graph import StateGraph\n"
        "@dataclasses.dataclass\nclass Cart:\n    total: int\n"
        "builder = StateGraph(typing.TypedDict('State', {'cart': Cart}))\n"
        "builder.add_node('fill', lambda state: {'cart': Cart(7)}).set_entry_point('fill')\n"
    )
    sys.path.insert(0, os.getcwd())
    with MultiverseSaver("runs.db") as saver:
        Multiverse(__import__("shop").builder.compile(saver)).graph.invoke({}, {"configurable": {"thread_id": "t"}})
    del sys.modules["shop"]
    os.environ["MULTIVERSE_DB"] = "runs.db"
    assert multiverse("show", "t", "--json").json["values"] == {"cart": {"total": 7}}
    for command in ("runs", "show t --step 1", "diff t t", "targets t", "fork t", "report t", "export t", "verify"):
        assert multiverse(*command.split()).code == 0
    assert "shop" not in sys.modules


@pytest.fixture
def marked_up(monkeypatch):
    """A run with markup and control characters in every place that holds text, and a terminal with colours."""

    def script(request):
        if request.results:
            raise RuntimeError(MARKUP)
        return call("echo", text=MARKUP)

    echo = StructuredTool.from_function(lambda text: text, name="echo", description=MARKUP)
    with MultiverseSaver("runs.db") as saver:
        mv = Multiverse(create_agent(ScriptedModel(script), [echo], system_prompt=MARKUP, checkpointer=saver))
        with pytest.raises(RuntimeError):
            mv.graph.invoke({"messages": MARKUP}, {"configurable": {"thread_id": MARKUP}})
        branch = mv.fork(
            MARKUP, {"kind": "tool_result_substitution", "tool": "echo", "value": f"new {MARKUP}"}, name=f"b {MARKUP}"
        )
        mv.replay(branch)
    os.environ.update(MULTIVERSE_DB="runs.db", FORCE_COLOR="1", TERM="xterm", COLUMNS="400")
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("print(state['messages'][0].content)\nraise ValueError(step.error)\n")
    )


@pytest.mark.parametrize(
    "command",
    [
        "runs",
        "show RUN",
        "show RUN --step 2",
        "show RUN --step 3 --full",
        "branches RUN",
        "diff BRANCH",
        "targets RUN",
        "audit",
        "shell RUN",
        "fork RUN",
        "show absent",
        "prune --older-than 0s --dry-run",
        "snapshot RUN s",
    ],
)
def test_control_characters_and_markup_are_shown_and_not_obeyed(multiverse, marked_up, command):
    arguments = [{"RUN": MARKUP, "BRANCH": f"b {MARKUP}"}.get(word, word) for word in command.split()]
    done = multiverse(*arguments)
    told = re.sub(r"\x1b\[([\d;]*m|\?25[hl]|2K|1A)|\r(?=\x1b)", "", done.out + done.err)
    assert SHOWN in told
    assert told.replace("\n", "").isprintable()
    assert multiverse(*arguments, "--json").out.replace("\n", "").isprintable()


def test_a_thread_id_does_not_choose_the_folder_of_an_export(multiverse, tickets):
    with MultiverseSaver("runs.db") as saver:
        graph = create_agent(ScriptedModel(lambda request: "hi"), checkpointer=saver)
        Multiverse(graph).graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "../up/.here"}})
    assert multiverse("export", "../up/.here", "--json").json["path"] == "_up_here.json"


@given(st.text(st.characters()))
def test_visible_text_keeps_all_that_is_printable_and_no_control_character(text):
    shown = visible(text)
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", shown)
    assert shown == text or not text.isprintable()


def test_in_a_terminal_lines_fit_the_window_and_in_a_pipe_they_stay_whole(multiverse, tickets):
    assert "I would like my money back." in multiverse("show", "ticket-3").out
    os.environ.update(FORCE_COLOR="1", TERM="xterm", COLUMNS="60")
    for arguments in (["show", "ticket-3"], ["show", "ticket-3", "--step", 5]):
        assert max(map(len, re.sub(r"\x1b\[[\d;]*m", "", multiverse(*arguments).out).splitlines())) <= 60


def typing(monkeypatch, *lines):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines) + "\n"))


def test_the_shell_steps_through_frozen_states_and_alters_no_record(multiverse, tickets, monkeypatch):
    before = multiverse("show", "ticket-3", "--json").out
    count = "print('messages:', len(state['messages']), step.index)"
    typing(monkeypatch, count, "state['messages'].clear()", "back()", count, "forward()", count, "goto(99)", "exit()")
    done = multiverse("shell", "ticket-3", "--step", 5)
    assert re.findall(r"messages: (\d) (\d)", done.out) == [("5", "5"), ("4", "4"), ("5", "5")]
    assert (done.code, done.err.strip()) == (0, "Error: Run 'ticket-3' has steps 0 to 7, and no step 99.")
    assert multiverse("show", "ticket-3", "--json").out == before


def test_the_shell_shows_the_step_at_which_it_stands(multiverse, tickets, monkeypatch):
    typing(monkeypatch, "show()", "steps()")
    done = multiverse("shell", "ticket-3", "--step", 5)
    assert (done.err.strip(), "State before" in done.out, "5 messages" in done.out) == ("", True, True)


def test_the_shell_forks_with_the_edits_made_to_the_state(multiverse, tickets, monkeypatch):
    typing(monkeypatch, "state['messages'][2].content = 'paid $9'", "_ = fork(name='edited')", "_ = replay()")
    [branch] = multiverse("shell", "ticket-3", "--step", 5, "--json").json
    with (reader := Reader.open("runs.db")).saver:
        [replay] = reader.replays(reader.branch(branch["id"]))
        assert replay.steps[5].calls[0].response["tool_calls"][0]["args"]["amount"] == 9
