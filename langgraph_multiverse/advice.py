"""Messages that say what to do next, worded for Python, the command line or the console.

The same way out is `budget=` in Python, `--budget` in a terminal and a field on a page. So a message does not spell
it, but names a row of `WAYS_OUT`:

    raise UsageError(Advice("Too many steps. Choose some with ", way_out("steps"), "."))

To add one, add its row. Everything else in a message is shown as it is, so recorded text is never reworded.
Join advice with `Advice(...)`, `+` or `joined`: an f-string keeps only the Python wording.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

Audience = Literal["python", "cli", "console"]
Code = Literal["out_of_budget", "diverged", "blocked", "outside_sandbox", "lacks_user"]
"""The problems that other code tells apart. Nothing may do that by reading a message."""


class Wording(NamedTuple):
    """One way out, for each audience. `{name}` stands for a fact that is given to `way_out`."""

    python: str
    cli: str
    console: str


def _flag(python: str, flag: str, command: str = "serve") -> Wording:
    """An option that the console has no field for: it is given when the console starts, or to another command."""
    return Wording(python, flag, f"`multiverse {command} {flag}`")


def _command(name: str, console: str = "") -> Wording:
    return Wording(f"mv.{name}", f"`multiverse {name}`", console or f"`multiverse {name}`")


# Stored results name these rows. One that is renamed or reworded is shown as the Python text that was stored.
WAYS_OUT: dict[str, Wording] = {
    # Options of an analysis or a repair.
    "allow": _flag("allow=", "--allow", "repair"),
    "allow_one": _flag('allow="{what}"', "--allow {what}", "repair"),
    "among": _flag("among=", "--among", "shapley"),
    "answer": _flag("answer=", "--answer", "faithfulness"),
    "budget": Wording("budget=", "--budget", "budget"),
    "budget_dollars": Wording("Budget(dollars=...)", "--budget-dollars", "budget in dollars"),
    "candidates": _flag("candidates=", "--candidate", "repair"),
    "guard": Wording("guard=", "--guard", "The list of guards"),
    "mask": _flag("mask=", "--mask", "faithfulness"),
    "min_rate": _flag("min_rate=", "--min-rate", "repair"),
    "proposer": _flag("proposer=", "--proposer"),
    "reference_outputs": _flag("reference_outputs=", "--reference"),
    "rounds": _flag("rounds=", "--rounds", "repair"),
    "steps": _flag("steps=", "--step", "faithfulness"),
    "baseline": _flag("baseline=", "--baseline", "backtest"),
    "margin": _flag("margin=", "--margin", "backtest"),
    "verifier": _flag("verifier=", "--verifier"),
    "agent_scope": _flag("mv.repair(..., scope='agent')", "--scope agent", "repair"),
    "pass_agent_scope": Wording(
        "pass scope='agent' to mv.repair",
        "pass --scope agent to `multiverse repair`",
        "run `multiverse repair --scope agent`",
    ),
    # What a replay may do.
    "at": Wording("at=", "--at", "the fork point"),
    "context": _flag("Multiverse(graph, context=...)", "--context"),
    "assistant": _flag("Multiverse(graph, assistant=...)", "--assistant"),
    "sandbox": _flag("ReplayPolicy(sandbox=...)", "--sandbox"),
    "user": _flag("ReplayPolicy(user=...)", "--user"),
    "recorded_user": _flag('ReplayPolicy(user="recorded")', "--user recorded"),
    "human": _flag("ReplayPolicy(human=...)", "--human"),
    "live_models": _flag('mv.replay(run, policy=ReplayPolicy(models="reuse"))', "--models reuse"),
    "live_node": _flag('ReplayPolicy(live_nodes=["{name}"])', "--live-node {name}"),
    "live_tool": _flag('ReplayPolicy(live_tools=["{name}"])', "--live-tool {name}"),
    "pure_tool": _flag("ReplayPolicy(pure_tools=[{name!r}])", "--pure-tool {name}"),
    "stub": _flag("ReplayPolicy(stubs={{{name!r}: ...}})", "--stub {name}=RESULT"),
    "in_live_lists": Wording(
        "in live_tools or live_nodes",
        "with --live-tool or --live-node",
        "with `multiverse serve --live-tool` or `--live-node`",
    ),
    "policy_objects": Wording(
        "mv.replay(branch, policy=ReplayPolicy(...))",
        "--stub, --sandbox, --user, --simulator or --human",
        "start the console with --stub, --sandbox, --user, --simulator or --human",
    ),
    "server": Wording(
        "Pass the server's URL, or a store, as adapters.server.local(graph, saver, store=...).",
        "Pass the server's URL, as --server URL.",
        "Start the console with the server's URL, as --server URL.",
    ),
    "stub_or_run": Wording(
        '  ReplayPolicy(stubs={{"{name}": lambda **args: "ok"}})    answer it yourself\n'
        '  ReplayPolicy(live_tools=["{name}"])                    run it',
        "  --stub {name}=RESULT    answer it yourself\n  --live-tool {name}      run it",
        "  answer it yourself, below\n  start the console with --live-tool {name}, to run it",
    ),
    # Other commands.
    "drift": _command("drift", "charting the drift"),
    "shapley": _command("shapley", "sharing the blame"),
    "repair": _command("repair", "a repair"),
    "export": Wording("`mv.export`", "`multiverse export`", "`multiverse export`"),
    "trusted": _flag("trusted=True", "--trusted", "load"),
}


class WayOut(NamedTuple):
    """A row of `WAYS_OUT`, and the facts that its wording needs."""

    row: str
    facts: dict[str, str]

    def worded(self, audience: Audience) -> str:
        """This way out as the audience would type or click it."""
        wording: str = getattr(WAYS_OUT[self.row], audience)
        return wording.format_map(self.facts)


class Advice(str):
    """A message. As a string it is the Python wording, and `worded` gives any other.

    `code` and `facts` are for code that has to know what went wrong.
    """

    parts: tuple[str | WayOut, ...]
    code: Code | None
    facts: dict[str, str]

    def __new__(cls, *parts: str | WayOut, code: Code | None = None, facts: Mapping[str, str] | None = None) -> Self:
        flat = tuple(each for part in parts for each in (part.parts if isinstance(part, Advice) else [part]))
        advice = super().__new__(cls, _spelled(flat, "python"))
        advice.parts, advice.code, advice.facts = flat, code, dict(facts or {})
        return advice

    def __add__(self, other: str) -> "Advice":
        return Advice(self, other) if isinstance(other, str) else NotImplemented

    def __radd__(self, other: str) -> "Advice":
        return Advice(other, self) if isinstance(other, str) else NotImplemented

    def to_data(self) -> dict[str, Any]:
        """As JSON, for `from_data`."""
        parts = [part if isinstance(part, str) else part._asdict() for part in self.parts]
        return {"parts": parts, "code": self.code, "facts": self.facts}


def way_out(row: str, /, **facts: str) -> Advice:
    """One row of `WAYS_OUT`, as a part of a message."""
    return Advice(WayOut(row, facts))


def joined(separator: str, texts: Iterable[str]) -> Advice:
    """As `str.join`, which would keep only the Python wording."""
    return Advice(*[part for text in texts for part in (separator, text)][1:])


def advice_of(message: str | BaseException) -> Advice:
    """The advice that a string or an exception carries. Plain text is advice with no code and no way out."""
    if isinstance(message, BaseException):
        message = message.args[0] if message.args and isinstance(message.args[0], Advice) else str(message)
    return message if isinstance(message, Advice) else Advice(message)


def worded(message: str | BaseException, audience: Audience) -> str:
    """A message, or an exception's, as this audience should read it."""
    return _spelled(advice_of(message).parts, audience)


def from_data(text: str, data: Any) -> str:
    """The advice that was stored beside this text. Data that does not spell the text is ignored: a file may lie."""
    try:
        parts = [part if isinstance(part, str) else WayOut(**part) for part in data["parts"]]
        advice = Advice(*parts, code=data["code"], facts=data["facts"])
    except (LookupError, TypeError, ValueError):
        return text
    return advice if advice == text else text


def _spelled(parts: Iterable[str | WayOut], audience: Audience) -> str:
    return "".join(part if isinstance(part, str) else part.worded(audience) for part in parts)
