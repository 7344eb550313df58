"""A Python prompt inside a frozen state."""

import code
import io
import sys
from contextlib import redirect_stderr, redirect_stdout, suppress
from types import CodeType
from typing import Any, TextIO

from jsonpointer import escape

from langgraph_multiverse.cli import parsing, replaying, resolve
from langgraph_multiverse.cli.options import PolicyFlags, VerifierFlags
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views import run_views, step_views
from langgraph_multiverse.errors import MultiverseError, NotRecordedError, UsageError
from langgraph_multiverse.history.branches import Given, PolicyLike
from langgraph_multiverse.multiverse import Multiverse
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.changes import changes
from langgraph_multiverse.records.interventions import KINDS, Intervention, StatePatch, Target
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.render.formats import visible
from langgraph_multiverse.values.hashing import plain

GUIDE = [
    ("state, after", "Copies of the state before and after this step."),
    ("step, calls, run", "The step, its calls (.request, .response) and the run."),
    ("back(), forward(), goto(n)", "Move to another step."),
    ("show(), steps()", "Print this step, or list them all."),
    ("fork(*interventions)", "Branch here, with any changes that you made to state."),
    ("replay(branch)", "Run a branch, the last one unless given. Needs --graph."),
]


class _Visible(io.TextIOBase):
    """A stream that spells out control characters."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(visible(text))
        return len(text)

    def flush(self) -> None:
        self._stream.flush()


class _Prompt(code.InteractiveConsole):
    """Python's own prompt, made safe for recorded text.

    `print(message.content)` shows control characters too, and our own errors come without a traceback.
    """

    def runcode(self, code: CodeType) -> None:
        with redirect_stdout(_Visible(sys.stdout)), redirect_stderr(_Visible(sys.stderr)):
            super().runcode(code)

    def showtraceback(self) -> None:
        if isinstance(error := sys.exception(), MultiverseError):
            self.write(f"Error: {error}\n")
        else:
            super().showtraceback()


class Shell:
    """A Python prompt that stands at one step of a run."""

    def __init__(self, terminal: Terminal, reader: Reader, run: Run, flags: PolicyFlags) -> None:
        self.branches: list[Branch] = []
        # Under --json the conversation goes to standard error, which is where sys.stdout then leads.
        self._terminal = Terminal(sys.stdout)
        self._terminal.db_flag = terminal.db_flag
        self._reader, self._run, self._flags, self._index = reader, run, flags, 0
        commands: Any = self.back, self.forward, self.goto, self.show, self.steps, self.fork, self.replay
        self._names: dict[str, Any] = {
            **{kind.__name__: kind for kind in KINDS.values()},
            "ReplayPolicy": ReplayPolicy,
            **{command.__name__: command for command in commands},
            "run": run,
        }

    def interact(self, index: int) -> None:
        """Print the guide, and take input at this step until the user leaves."""
        self._terminal.facts(GUIDE)
        self._terminal.line()
        self.goto(index)
        with suppress(ImportError):
            if sys.stdin.isatty():
                import readline
                import rlcompleter

                readline.set_completer(rlcompleter.Completer(self._names).complete)
                readline.parse_and_bind("tab: complete")
        with suppress(SystemExit):
            _Prompt(self._names).interact(banner="", exitmsg="")

    def goto(self, step: int | str) -> None:
        """Move to a step, by its index or hash."""
        found = resolve.find_step(self._run, step)
        self._index = found.index
        self._names |= {"step": found, "calls": found.calls, "state": self._state(), "after": self._state(after=True)}
        self._terminal.line((step_views.title(self._run, found), "bold"))
        run_views.steps(self._terminal, [found], indent=2, header=False)

    def back(self, steps: int = 1) -> None:
        """Move back, as far as the first step."""
        self.goto(min(max(self._index - steps, 0), len(self._run.steps) - 1))

    def forward(self, steps: int = 1) -> None:
        """Move on, as far as the last step."""
        self.back(-steps)

    def show(self, full: bool = False) -> None:
        """Print this step with its state and calls."""
        step_views.step(
            self._terminal, self._run, self._run.steps[self._index], {"state": plain(self._state())}, full=full
        )

    def steps(self) -> None:
        """List the run's steps."""
        run_views.steps(self._terminal, self._run.steps)

    def fork(self, *interventions: Given, name: str | None = None, policy: PolicyLike = None) -> Branch:
        """Make a branch at this step, with these interventions and any changes that were made to `state`."""
        stated = policy or parsing.policy(self._flags, replaying.standing_policy(self._reader))
        # The run is read again, since the one in the namespace may have been played with.
        base = self._reader.run(self._run.model_copy(update={"tree": None}))
        branch = self._reader.fork(base, *self._edits(), *interventions, name=name, at=self._index, policy=stated)
        self.branches.append(branch)
        return branch

    def replay(self, branch: Branch | None = None) -> Run:
        """Run a branch, by default the last that was made here, and print how it went."""
        if not isinstance(self._reader, Multiverse):
            raise UsageError("Replaying needs your graph. Start the shell with --graph.")
        if not (chosen := branch or next(reversed(self.branches), None)):
            raise UsageError("There is no branch to replay yet. Make one with fork().")
        replaying.replay(self._terminal, self._reader, chosen, self._flags, VerifierFlags())
        return self._reader.run(self._reader.history.replays(chosen)[-1].thread_id)

    def _state(self, *, after: bool = False) -> Any:
        try:
            return self._reader.state(self._run, self._index, after=after)
        except NotRecordedError:
            return None

    def _edits(self) -> list[Intervention]:
        """The changes that were made to `state`, as interventions."""
        before, now = plain(self._state()), plain(self._names.get("state"))
        if before == now:
            return []
        if not (isinstance(before, dict) and isinstance(now, dict) and before.keys() <= now.keys()):
            raise UsageError(
                "A branch can change the fields of a state, but not remove them. goto(step.index) resets it."
            )
        return [
            StatePatch(
                target=Target(step=self._index, pointer=f"/{escape(key)}"), **_payload(before.get(key), now[key])
            )
            for key in now
            if key not in before or now[key] != before[key]
        ]


def _payload(before: object, now: object) -> dict[str, Any]:
    if isinstance(now, dict | list) and type(before) is type(now):
        return {"ops": [change.as_operation() for change in changes(before, now)]}
    return {"value": now}
