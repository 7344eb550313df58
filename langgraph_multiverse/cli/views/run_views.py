"""A run, a replay and a diff, as text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from langgraph_multiverse.advice import worded
from langgraph_multiverse.cli.terminal import Cell, Terminal, styled
from langgraph_multiverse.cli.views.wording import local_time, spent, toned
from langgraph_multiverse.listing import Result
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.diff import Diff
from langgraph_multiverse.records.origin import in_short
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.render.digests import compact, gist, shorten
from langgraph_multiverse.render.formats import count

MOST_STEPS = 200
MOST_CALLS = 6
_MARKED = re.compile(r"\[-.*?-\]|\{\+.*?\+\}")


def run(terminal: Terminal, found: Run, *, start: int = 0, full: bool = False) -> None:
    """Print a run's facts, and its steps from `start` on."""
    kinds = Counter(call.kind for call in found.calls)
    sizes = [count(len(found.steps), "step"), *(count(number, f"{kind} call") for kind, number in kinds.items())]
    if (turns := len({step.turn for step in found.steps})) > 1:
        sizes.insert(0, count(turns, "turn"))
    terminal.line("Run ", (found.thread_id, "bold"), ": ", toned(found.status))
    terminal.facts(
        [
            ("error", found.error and (found.error, "red")),
            ("replay of", found.base_thread_id),
            ("rebase of", found.rebased_from),
            ("imported from", found.imported_from),
            ("differs", in_short(found.differences) if found.differences else None),
            ("branch", found.branch_id),
            ("started", local_time(found.steps[0].time)),
            ("size", ", ".join(sizes)),
            ("live", spent(found.cost)),
            ("root hash", found.root_hash),
            *cautions(found),
        ]
    )
    terminal.line()
    shown = found.steps[start:]
    if not full and len(shown) > MOST_STEPS:
        terminal.text((f"The last {MOST_STEPS} steps. --full lists all {len(shown):,}.", "dim"))
        shown = shown[-MOST_STEPS:]
    steps(terminal, shown, full=full)


def steps(
    terminal: Terminal, shown: Sequence[Step], *, indent: int = 0, full: bool = False, header: bool = True
) -> None:
    """Print steps as a table, a row for each call. A subgraph's are indented, and parallel ones marked."""
    layers = Counter(layer for layer, task in {(step.layer, step.task) for step in shown} if task)
    rows: list[Sequence[Cell]] = []
    for step in shown:
        name = "  " * (len(step.path) - 1) + ("| " if layers[step.layer] > 1 else "") + node_of(step)
        for position, (source, line) in enumerate(_lines(step, full)):
            lead = ["", ""] if position else [str(step.index), (name, "bold" if step.kind == "node" else "bold cyan")]
            rows.append([*lead, toned(source), line])
    terminal.table([">step", "node", "", "what happened"] if header else [">", "", "", ""], rows, indent)


def node_of(step: Step) -> str:
    """A step's node, or its kind if no node made it."""
    return step.node if step.kind == "node" else step.kind


def _lines(step: Step, full: bool) -> Iterator[tuple[str, Cell]]:
    """What a step did, and where each answer came from unless it was live or as recorded."""
    if step.patch:
        yield "patched", f"state: {', '.join(step.patch)}"
    for call in step.calls[: None if full else MOST_CALLS]:
        yield "" if call.source in ("live", "recorded") else call.source, _call_line(call)
    if not full and len(step.calls) > MOST_CALLS:
        yield "", (f"and {count(len(step.calls) - MOST_CALLS, 'more call')}", "dim")
    for begun in step.under_way:
        yield "running", f"{begun.kind} {begun.name}"
    if step.error:
        yield step.status, (shorten(step.error), "red")
    elif step.status != "completed":
        yield step.status, gist(step.update)
    elif not step.calls:
        yield "", gist(step.update)
    if step.paused:
        yield "paused", ("the run paused after this step", "dim")


def _call_line(call: Call) -> Cell:
    if call.kind == "model":
        return (shorten(call.error), "red") if call.error else gist(call.response)
    asked = shorten(compact(call.request), 60) if call.kind == "human" else call.name
    answer: Cell = (shorten(call.error), "red") if call.error else shorten(compact(call.response)) or '""'
    return styled((f"{asked} -> ", "dim"), answer, one_line=True)


def cautions(found: Run) -> Iterator[tuple[str, Cell]]:
    """Each reason not to take a run at face value."""
    listed: dict[str, Sequence[object]] = {"not recorded": found.gaps}
    if trust := found.trust:
        listed |= {
            "blocked": [trust.blocked] if trust.blocked else [],
            "model error": [trust.live_error] if trust.live_error else [],
            "no outcome": [worded(trust.undecided, "cli")] if trust.undecided else [],
            "never fired": [f"intervention {position + 1}" for position in trust.unfired],
            "may be stale": [f"the recorded result of {name}" for name in trust.stale_tools],
            "invented": [f"the result of call {id}" for id in trust.simulated],
            "not run": [f"node {name}, whose recorded output was served" for name in trust.served_nodes],
            "not recorded": [*found.gaps, *trust.escaped],
        }
        asked = (call for call in found.calls if call.kind == "human" and call.source == "stub")
        listed["policy answered"] = [f"the new question at step {call.step}" for call in asked]
        if late := trust.turns_after_divergence:
            listed["fed as recorded"] = [f"{count(len(late), 'later turn')}, although the run had changed by then"]
        if spoken := trust.simulated_turns:
            listed["simulated user"] = [f"spoke in {count(len(spoken), 'turn')}"]
    for label, reasons in listed.items():
        if reasons:
            yield label, ("; ".join(map(str, reasons)), "yellow")


def attachments(terminal: Terminal, found: Run, branches: Sequence[Branch], results: Sequence[Result]) -> None:
    """Print the branches and stored results of a run."""
    if branches:
        terminal.heading("Branches")
        terminal.table(["", "", ""], [((b.id, "dim"), f"step {b.step}", b.name) for b in branches], indent=2)
    if results:
        terminal.heading("Results")
        rows = [(each.kind, toned(each.data.get("verdict", "")), each.data.get("summary", "")) for each in results]
        terminal.table(["", "", ""], rows, indent=2)


def replay(terminal: Terminal, found: Run, compared: Diff, of: Run | Branch, passed: bool | None) -> None:
    """Print how a replay went, and the steps in which it differs from its base run."""
    first, base = compared.first_divergence, compared.a.thread_id
    what = f"branch {of.name}" if isinstance(of, Branch) else of.thread_id
    same = (f"the same as {base}, in all {count(len(found.steps), 'step')}", "green")
    is_left_asking = found.status == "interrupted" and first is not None
    terminal.line(f"Replayed {what} as ", (found.thread_id, "bold"), ": ", toned(found.status))
    terminal.facts(
        [
            ("error", found.error and (found.error, "red")),
            ("result", same if first is None else f"differs from {base} from step {first.index} ({node_of(first)}) on"),
            ("waits for", "an answer that is not on record; --human gives one" if is_left_asking else None),
            ("verifier", None if passed is None else toned("passed" if passed else "failed")),
            ("live", spent(found.cost)),
            (
                "ran for real",
                ", ".join(sorted({c.name for c in found.calls if c.source == "live" and c.kind == "tool"})),
            ),
            *cautions(found),
        ]
    )
    if first is not None:
        changed = [aligned.b for aligned in compared.changed if aligned.b]
        if changed:
            terminal.line()
            steps(terminal, changed[:20])
        if changed[20:]:
            terminal.text((f"and {count(len(changed) - 20, 'more changed step')}", "dim"))
        terminal.suggest("Compare", "diff", found.thread_id)


def diff(terminal: Terminal, found: Diff, *, full: bool = False) -> None:
    """Print a diff, with its changed words in colour."""
    for line in found.describe(None if full else 20).splitlines() if not terminal.as_json else ():
        shown: Text = styled(line.lstrip())
        is_step = line[:1] in ("!", "~", "+", "-")
        shown.stylize({"+": "green", "-": "red"}.get(line[:1], "bold") if is_step else "")
        for marked in _MARKED.finditer(shown.plain):
            shown.stylize("red" if marked[0][0] == "[" else "green", *marked.span())
        terminal.text(shown, indent=len(line) - len(line.lstrip()))
