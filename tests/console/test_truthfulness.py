"""What the pages say of a run is so: its causes, its shape, and what is not known."""

import contextlib
import operator
import re
import threading
from typing import Annotated, TypedDict

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, UsageError, demo, plain
from langgraph_multiverse.cli.main import main
from langgraph_multiverse.console import actions, report
from langgraph_multiverse.values.hashing import digest
from tests.console.test_actions import finished
from tests.console.test_views import loaded_later, text_of
from tests.support.models import ScriptedModel, call
from tests.support.travel import Travel
from tests.support.waiting import PATIENCE, until

T = {"configurable": {"thread_id": "t"}}


class Log(TypedDict):
    log: Annotated[list, operator.add]


def chain(*nodes, state=Log, db=":memory:", policy=None, retry=None, **options):
    builder = StateGraph(state)
    for before, node in zip([START, *(node.__name__ for node in nodes)], nodes, strict=False):
        builder.add_node(node, retry_policy=retry).add_edge(before, node.__name__)
    return Multiverse(builder.compile(checkpointer=MultiverseSaver(db), **options), policy=policy)


def everywhere(serve, mv, step, capsys):
    """The step in the console, in the report and in `multiverse show`."""
    location = str(mv.saver.store.location)
    with contextlib.suppress(SystemExit):
        main(["show", "t", "--step", str(step), "--db", location])
    page = serve(Reader.open(location)).client.get(f"/step?id=t&step={step}")
    return text_of(page), report(mv, "t").replace("&#34;", '"'), " ".join(capsys.readouterr().out.split())


def test_what_a_reply_says_beside_its_text_is_shown_and_changes_no_hash(serve, tmp_path, capsys):
    reply = AIMessage(
        "",
        invalid_tool_calls=[{"name": "refund", "args": '{"amount": 4', "id": "c", "error": "cut off"}],
        additional_kwargs={"refusal": "I will not.", "reasoning_content": "Let me see."},
        response_metadata={"finish_reason": "length"},
    )
    model = ScriptedModel(lambda request: reply)

    def ask(state):
        return {"messages": [model.invoke(state["messages"])]}

    mv = chain(ask, state=MessagesState, db=tmp_path / "runs.db")
    mv.graph.invoke({"messages": "hi"}, T)
    (made,) = mv.run("t").calls
    assert (made.response["refusal"], made.response["reasoning"]) == ("I will not.", "Let me see.")
    assert (made.response["finish_reason"], made.response["invalid_tool_calls"][0]["name"]) == ("length", "refund")
    assert made.response_hash == digest(reply) and "refusal" not in plain(reply)
    for shown in everywhere(serve, mv, 1, capsys):
        assert all(part in shown for part in ('{"amount": 4', "I will not.", "Let me see.", "length")), shown
        assert "(empty)" not in shown


def test_an_exception_is_shown_with_its_cause_its_members_and_where_it_was_raised(serve, tmp_path, capsys):
    def look_up():
        raise KeyError("no such fare")

    def book(state):
        try:
            look_up()
        except KeyError:
            group = ExceptionGroup("two failed", [OSError("disk"), TimeoutError("slow")])
            try:
                raise ValueError("handling")
            except ValueError as error:
                group.__cause__ = error
        raise RuntimeError("booking failed") from group

    mv = chain(book, db=tmp_path / "runs.db")
    with pytest.raises(RuntimeError):
        mv.graph.invoke({"log": []}, T)
    assert mv.run("t").steps[1].exception["traceback"][-1].endswith("in book")
    for shown in everywhere(serve, mv, 1, capsys):
        assert all(part in shown for part in ("OSError: disk", "TimeoutError: slow", "no such fare", "in look_up"))
    assert mv.replay("t").trust.faithful


def test_a_send_s_input_is_shown(serve, tmp_path, capsys):
    builder = StateGraph(Log).add_node("quote", lambda given: {"log": [1]})
    builder.add_conditional_edges(START, lambda state: [Send("quote", {"city": city}) for city in ("Oslo", "Rome")])
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(tmp_path / "runs.db")))
    mv.graph.invoke({"log": []}, T)
    page, whole, printed = everywhere(serve, mv, 2, capsys)
    assert all("Rome" in shown for shown in (page, whole, printed)) and "Oslo" not in page + printed


def test_attempts_follow_one_another_and_a_breakpoint_is_marked(serve):
    tries = []

    def book(state):
        tries.append(1)
        if len(tries) < 3:
            raise ConnectionError("again")

    def pay(state):
        return {"log": list(range(60))}

    mv = chain(book, pay, retry=RetryPolicy(initial_interval=0, jitter=False), interrupt_before=["pay"])
    mv.graph.invoke({"log": []}, T)
    client = serve(mv).client
    shown = text_of(client.get("/run?id=t"))
    assert "Step 3 book" in shown and "attempt 3 then paused" in shown
    assert "parallel" not in shown and "beside it" not in shown
    mv.graph.invoke(None, T)
    assert [step.paused for step in mv.run("t").steps] == [False, False, False, True, False]

    answers = [client.get("/step?id=t&step=4")]
    for answer in answers:
        answers += [client.get(url) for url in loaded_later(answer) if "/written?" in url]
    assert re.findall(r"\d+", " ".join(map(text_of, answers[:0:-1]))) == [
        *map(str, range(10)),
        "10",
        *map(str, range(10, 50)),
    ]


def test_a_run_that_hit_the_recursion_limit_opens_at_its_end(serve):
    builder = StateGraph(Log).add_node("spin", lambda state: None).add_edge(START, "spin").add_edge("spin", "spin")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    with pytest.raises(GraphRecursionError):
        mv.graph.invoke({"log": []}, T | {"recursion_limit": 5})
    assert f"Step {len(mv.run('t').steps) - 1} spin" in text_of(serve(mv).client.get("/run?id=t"))


def test_a_delta_channel_is_unknown_without_its_reducer(serve, tmp_path):
    def last_two(kept, writes):
        return [*kept, *(item for write in writes for item in write)][-2:]

    class Window(TypedDict):
        log: Annotated[list, DeltaChannel(last_two)]

    def write(state):
        return {"log": ["a", "b"]}

    mv = chain(write, state=Window, db=tmp_path / "runs.db")
    mv.graph.invoke({"log": ["0"]}, T)
    reader = Reader.open(tmp_path / "runs.db")
    assert mv.state("t", 1, after=True) == {"log": ["a", "b"]}
    for state in (reader.run("t").values, reader.state("t", 1, after=True)):
        assert plain(state)["log"]["writes"] == [["0"], ["a", "b"]]
        with pytest.raises(UsageError, match="with its graph"):
            list(state["log"])
    assert "Only the graph's reducer" in text_of(serve(reader).client.get("/step?id=t&step=1&after=1"))


def test_a_report_shows_a_prompt_that_changes_back():
    prompts, model = iter(["Be kind.", "Be curt.", "Be kind.", "Be kind."]), ScriptedModel(lambda request: "ok")

    def ask(state):
        model.invoke([("system", next(prompts)), ("user", "hi")])

    mv = chain(ask)
    for _ in range(4):
        mv.graph.invoke({"log": []}, T)
    assert re.findall(r"System prompt</b><span>(.*?)<", report(mv, "t")) == ["Be kind.", "Be curt.", "Be kind."]


@pytest.mark.parametrize("result", ['{"fare": 10.50}', '{"a": 1, "a": 2}', '{"fare":1e3}', '{"fare":10}'])
def test_json_text_can_be_read_as_it_was_given(serve, result):
    travel = Travel()
    travel.tools[0].func = lambda city: result
    travel.say("Refund my trip to Paris")
    shown = text_of(serve(travel.mv).client.get("/step?id=trip&step=2")).partition("What changed")[0]
    assert result in shown and "10.5 " not in shown


def test_an_inconclusive_result_does_not_displace_an_answer(serve, shop):
    shop.attribute("ticket-3", demo.verifier, concurrency=1)
    assert shop.attribute("ticket-3", demo.verifier, budget={"calls": 1}, reuse=False).verdict == "inconclusive"
    assert "Step 5 model culprit" in text_of(serve(shop).client.get("/run?id=ticket-3"))


def test_sub_agents_go_by_their_names(serve):
    inner = create_agent(ScriptedModel(lambda request: "found"), [])

    @tool
    def task(subagent_type: str):
        """Delegate."""
        return inner.invoke({"messages": "go"})["messages"][-1].text

    asks = [call("task", subagent_type=name) for name in ("researcher", "critic")]
    model = ScriptedModel(lambda request: "done" if request.results else asks)
    mv = Multiverse(create_agent(model, [task], checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "go"}, T)
    shown = text_of(serve(mv).client.get("/run?id=t"))
    assert all(f"sub-agent {name}" in shown and f"{name} \u203a model" in shown for name in ("researcher", "critic"))


def test_another_answer_stands_beside_the_first_and_the_policy_s_is_pointed_out(serve):
    def ask_again(state):
        while interrupt("Pay?") != "yes":
            pass

    mv = chain(ask_again, policy={"human": lambda question: "yes"})
    mv.graph.invoke({"log": []}, T)
    waiting = mv.attribute("t", lambda outputs: False)
    assert waiting.verdict == "inconclusive" and "no outcome yet" in waiting.needs[0]
    mv.graph.invoke(Command(resume="yes"), T)
    other = mv.replay(mv.fork("t", {"kind": "human_decision_substitution", "target": {"call": "2.0"}, "value": "no"}))
    first = mv.diff("t", other).divergence
    assert [step.calls[0].response for step in (first.a, first.b)] == ["yes", "no"]
    shown = text_of(serve(mv).client.get("/compare", params={"a": "t", "b": other.thread_id}))
    assert "The policy answered a new question at step 4" in shown


def test_a_running_run_shows_its_call_and_a_step_s_link_outlasts_its_number(serve, tmp_path):
    may_answer = threading.Event()
    model = ScriptedModel(lambda request: may_answer.wait(PATIENCE) and "ok", model="slow-model")

    def think(state):
        model.invoke("hi")

    inner = StateGraph(Log).add_sequence([think, ("more", lambda state: None)]).add_edge(START, "think").compile()
    builder = StateGraph(Log).add_node("a", inner).add_node("b", lambda state: None)
    db = tmp_path / "runs.db"
    mv = Multiverse(builder.add_edge(START, "a").add_edge(START, "b").compile(checkpointer=MultiverseSaver(db)))
    client = serve(Reader.open(db)).client
    thread = threading.Thread(target=mv.graph.invoke, args=({"log": []}, T))
    thread.start()
    try:
        until(lambda: "under way since" in client.get("/run?id=t").text)
        page = client.get("/run?id=t")
    finally:
        may_answer.set()
        thread.join()
    shown = text_of(page)
    assert (
        "Step 2 a \u203a think running" in shown and "waits for slow-model" in shown and "data-unfinished" in page.text
    )
    assert "stopped" not in shown and "Took" not in shown
    link = re.search(r'href="(/run\?id=t&amp;step=3[^"]*)"', page.text)[1].replace("&amp;", "&")
    assert "Step 4 b" in text_of(client.get(link)) and "data-unfinished" not in client.get(link).text


def test_a_branch_s_crash_its_stop_and_the_verifier_s_exception_are_told_apart(serve):
    def divide(state):
        return {"log": [1 / state["log"][0]]}

    mv = chain(divide)
    mv.graph.invoke({"log": [1]}, T)
    console = serve(mv, verifier=lambda outputs: outputs["missing"])
    client, place = console.client, {"id": "t", "step": 0, "part": "input"}
    answer = client.post("/api/fork", json={"place": place, "text": '{"log": [2]}'})
    finished(console, answer)
    shown = text_of(client.get(answer.json()["url"]))
    assert "the verifier raised" in shown and "KeyError" in shown and "failed" not in shown
    finished(console, client.post("/api/fork", json={"place": place, "text": '{"log": [0]}'}))
    shown = text_of(client.get("/branches?id=t"))
    assert "ZeroDivisionError" in shown and shown.count("failed") == 1

    stream = mv.graph.stream({"log": [1]}, {"configurable": {"thread_id": "left"}}, stream_mode="tasks")
    next(stream)
    stream.close()
    assert "GeneratorExit" not in client.get("/run?id=left").text and "stopped from outside" in mv.run("left").error


def test_an_analysis_that_is_running_is_not_started_again(serve, shop):
    may_judge = threading.Event()
    console = serve(shop, verifier=lambda outputs: may_judge.wait(PATIENCE))
    start = {"id": "ticket-3", "task": "attribute", "budget": 1}
    first, second = (console.client.post("/api/analyse", json=start) for _ in range(2))
    may_judge.set()
    assert first.json() == second.json() and finished(console, first).destination


def test_a_publish_that_hangs_has_a_page_and_can_be_left(serve, shop, monkeypatch):
    from langgraph_multiverse.adapters import langsmith

    gives_up = threading.Event()
    monkeypatch.setattr(actions, "PROMPT_SECONDS", 0)
    monkeypatch.setattr(langsmith, "publish_comparison", lambda *_, **__: gives_up.wait(PATIENCE) and {}["url"])
    console = serve(shop)
    page = console.client.post("/api/publish", json={"a": "ticket-3", "b": "ticket-1"}).json()["url"]
    assert "No answer yet" in text_of(console.client.get(page))
    console.workspace.jobs.stop(PATIENCE)
    assert "no longer waits" in text_of(console.client.get(page))
    gives_up.set()
