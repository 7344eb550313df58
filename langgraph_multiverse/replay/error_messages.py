"""What a replay says when it cannot go on."""

import difflib
import json
import re
from importlib.metadata import version

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.history.diff import final_state, live_calls
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import canonical

_CLOCK_OR_CHANCE = re.compile(
    r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d)?|\b1\d{9}(\.\d+|\d{3})?\b|[0-9a-f]{8}-?[0-9a-f]{4}-?[0-9a-f]{4}|\b0\.\d{10,}"
)
_MAX_LINES = 40
_MAX_WIDTH = 240
"""Of a diff, about one screen is shown: so many lines, each of at most two rows of a terminal."""

VIRTUAL_TIME_HINT = (
    "The difference looks like a timestamp, a uuid or a random number. Record with "
    "Multiverse(graph, virtual_time=True), or use now(), uuid4() and rng() from langgraph_multiverse."
)


def signature(name: str, arguments: object) -> str:
    """A call as it would be written in Python, with long values cut short."""
    given = arguments.items() if isinstance(arguments, dict) else ()
    return f"{name}({', '.join(f'{key}={_clip(repr(value))}' for key, value in given)})"


def request_diff(recorded: object, actual: object) -> str:
    """The lines in which two plain requests differ, with a little context."""
    lines = list(difflib.unified_diff(_lines(recorded), _lines(actual), "recorded", "actual", n=1, lineterm=""))
    shown = [_clip(line, _first_difference(lines, i)) for i, line in enumerate(lines[:_MAX_LINES]) if line[:2] != "@@"]
    return "\n".join(f"  {line}" for line in [*shown, *(["..."] if len(lines) > _MAX_LINES else [])])


def hint(recorded: object, actual: object) -> list[str]:
    """`VIRTUAL_TIME_HINT`, if two requests differ only in what a clock or chance would give."""
    then, now = ("\n".join(_lines(request)) for request in (recorded, actual))
    changed = {m.group() for m in _CLOCK_OR_CHANCE.finditer(then)} != {
        m.group() for m in _CLOCK_OR_CHANCE.finditer(now)
    }
    without = [re.sub(r"[0-9a-f-]{8,}|\d+", "", text) for text in (then, now)]
    return (
        [VIRTUAL_TIME_HINT]
        if then != now and without[0] == without[1] and (changed or _CLOCK_OR_CHANCE.search(now))
        else []
    )


def diverged(where: str, what: str, recorded: object, actual: object) -> Advice:
    """For a request that is not on record, in a replay that makes no live call."""
    if recorded is None:
        lines = [f"{where} asked {what}, and the record has no such call there.", "  recorded: nothing"]
        lines += [f"  actual:   {_clip(line)}" for line in _lines(actual)[-3:]]
    else:
        lines = [f"{where} sent {what} a request that is not in the record.", request_diff(recorded, actual)]
        lines += hint(recorded, actual)
    problem = "\n".join(lines)
    remedy = "\nThis replay makes no live call. If the change is meant, go on with live calls from here:\n  "
    return Advice(problem, remedy, way_out("live_models"), code="diverged", facts={"problem": problem})


def unfaithful(base: Run, replayed: Run) -> str:
    """For a run that today's code does not repeat. It shows the first thing that differs."""
    pairs = zip(base.steps, replayed.steps, strict=False)
    differing = [
        (then, now) for then, now in pairs if (then.node, then.update, then.error) != (now.node, now.update, now.error)
    ]
    lines = [f"Run {base.thread_id!r} does not replay with today's code, so rollouts would say nothing about it."]
    if replayed.root_hash == base.root_hash:
        lines += _beyond_steps(base, replayed)
    elif differing:
        then, now = ({"node": step.node, "update": step.update, "error": step.error} for step in differing[0])
        lines += [f"Step {differing[0][0].index} differs:", request_diff(then, now), *hint(then, now)]
    else:
        lines += [
            f"It has {len(base.steps)} steps and {len(base.calls)} calls; "
            f"the replay, {len(replayed.steps)} and {len(replayed.calls)}."
        ]
    return "\n".join([*lines, "Check out the code that made the run, or record it again."])


def _beyond_steps(base: Run, replayed: Run) -> list[str]:
    """Why a replay that took the recorded steps is not faithful."""
    if replayed.trust and replayed.trust.escaped:
        return [f"{replayed.trust.escaped[0]} escaped the record."]
    if live := live_calls(replayed):
        return [f"Call {live[0].id} of {live[0].name} ran live."]
    then, now = final_state(base.values), final_state(replayed.values)
    return [
        "It takes the same steps, but ends in another state:",
        request_diff(then, now),
        *hint(then, now),
        "Look for a reducer, a message's id, or a tool that changes the state in place: a served tool does not run.",
    ]


def unanswered_model(name: str) -> str:
    """For a model whose own code was reached although no hook had seen its call."""
    return (
        f"{name} was about to run without the replay having been asked, so it was stopped before it sent anything. "
        "Either its class goes round LangChain's own way of calling a model, "
        f"or this release does not work with langchain-core {version('langchain-core')}."
    )


def blocked_action(where: str, name: str, arguments: object, recorded: object, why: str) -> Advice:
    """For a tool or an effect that no responder may answer. `why` is a clause that follows the call."""
    lines = [f"{where} called {signature(name, arguments)}, {why}."]
    lines += [f"  recorded: {'no call of it' if recorded is None else signature(name, recorded)}"]
    lines += [] if recorded is None else hint(recorded, arguments)
    problem = "\n".join(lines)
    remedy = "\nA replay runs no tool for real unless you allow it. Either:\n"
    return Advice(problem, remedy, way_out("stub_or_run", name=name), code="blocked", facts={"problem": problem})


def blocked_node(where: str, node: str, action: str, why: str) -> Advice:
    """For a node whose own code was about to reach outside, and whose recorded output does not fit."""
    return Advice(
        f"{where} was stopped before {action}, and its recorded output cannot stand in: {why}.\n"
        "A replay repeats no side effect unless you allow it. Either:\n"
        "  put that code in a function marked @effect, and record again\n  ",
        way_out("live_node", name=node),
        "    let it happen",
        code="blocked",
    )


def left_sandbox(where: str, name: str, action: str) -> Advice:
    """For code in a sandbox that was about to touch what the sandbox does not allow."""
    problem = f"In {where}, {name} was stopped before {action}, which is outside its sandbox."
    remedy = (
        "If that is production, have the code take its client from the runtime context, or give a stand-in. "
        "If it is the sandbox's own, add it to Sandbox(allow=[...])."
    )
    return Advice(f"{problem}\n{remedy}", code="outside_sandbox")


def other_world(where: str, what: str, recorded: object, actual: object) -> str:
    """For a sandbox whose result, before the fork point, is not the recorded one."""
    then, now = (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in (recorded, actual)
    )
    focus = _parting(then, now)
    return (
        f"The sandbox is not the world that the run saw. In {where}, {what} gave another result:\n"
        f"  recorded: {_clip(then, focus)}\n  sandbox:  {_clip(now, focus)}\n"
        "Build it from the data as it was when the run began, at run.steps[0].time. "
        "If the difference does not matter, give Sandbox(check=False)."
    )


def sandbox_missed(name: str) -> str:
    """For a sandbox's tool that the base run called inside something that is served whole."""
    return (
        f"The run called {name} inside a tool or node that this replay serves whole, so the sandbox would miss that "
        "call. Name that tool in Sandbox(tools=...) too, or that node in Sandbox(nodes=...)."
    )


def lacks_user() -> Advice:
    """For a rollout whose agent replied otherwise, with nobody to answer it."""
    return Advice(
        "The agent replied otherwise than in the record, so the user's next recorded turn may not fit. Give ",
        way_out("user"),
        " a function or a model to answer it, or name an ",
        way_out("assistant"),
        ". If the later inputs do not depend on the replies, give ",
        way_out("recorded_user"),
        ".",
        code="lacks_user",
    )


def lacks_context(error: BaseException) -> Advice:
    """For a graph that failed without the runtime context that its base run had."""
    return Advice(
        f"The run was given a runtime context, which is not recorded, and without one the graph raised {error!r}.\n"
        "Give it again: ",
        way_out("context"),
        ".",
    )


def resumed_otherwise(where: str, name: str, arguments: object, recorded: object, why: str | None = None) -> str:
    """For a resume in which a finished tool call comes again with other arguments."""
    turn = f"{why}. Before" if why else "but before"
    return (
        f"{where} called {signature(name, arguments)}, {turn} it was cut off it had finished\n"
        f"  {signature(name, recorded)}\n"
        "Running the new call could do the same thing twice. If that is safe, go on with\n"
        "  mv.graph.invoke(None, config)    which makes all of this step's calls again"
    )


def escaped(where: str, what: str) -> str:
    """For a call that was made where no callback could see it."""
    return (
        f"{where} called {what} outside the graph's context, from a thread of its own. "
        "Such calls are not recorded, so this replay cannot be faithful.\n"
        "Pass the node's config to the call, or use langchain_core.runnables.config.ContextThreadPoolExecutor, "
        "and record again."
    )


def _lines(request: object) -> list[str]:
    """A request as the lines to compare: a model's by setting, tool and line of text, and any other as JSON."""
    if not (isinstance(request, dict) and "messages" in request and "params" in request):
        return json.dumps(canonical(request), indent=1, ensure_ascii=False, sort_keys=True).splitlines()
    lines = [f"{key}: {json.dumps(value, sort_keys=True)}" for key, value in sorted(request["params"].items())]
    lines += [f"tool: {json.dumps(tool, ensure_ascii=False, sort_keys=True)}" for tool in request["tools"]]
    for message in map(canonical, request["messages"]):
        role, content = message.pop("role"), message.pop("content")
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        lines += [f"{role}: {line}" for line in text.split("\n") if line or text]
        lines += [f"{role}: {key}={json.dumps(value, ensure_ascii=False)}" for key, value in message.items()]
    return lines


def _first_difference(lines: list[str], at: int) -> int:
    """Where a changed line parts from its twin next to it, so that clipping keeps that part."""
    twin = at + 1 if lines[at].startswith("-") else at - 1
    if lines[at][:1] not in "+-" or not 0 <= twin < len(lines):
        return 0
    return _parting(lines[at][1:], lines[twin][1:])


def _parting(one: str, other: str) -> int:
    """The first position at which two texts differ."""
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), 0)


def _clip(text: str, focus: int = 0) -> str:
    """One printable line of limited width, which includes the position `focus`."""
    if focus > _MAX_WIDTH // 2 and len(text) > _MAX_WIDTH:
        text = f"{text[:20]}...{text[focus - 60 :]}"
    shown = text if len(text) <= _MAX_WIDTH else f"{text[:_MAX_WIDTH]}..."
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in shown)
