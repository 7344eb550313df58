"""What analyses and repairs found, as text."""

from collections.abc import Callable, Sequence

from rich.text import Text

from langgraph_multiverse.advice import worded
from langgraph_multiverse.cli.terminal import Cell, Terminal, styled
from langgraph_multiverse.cli.views import run_views
from langgraph_multiverse.cli.views.wording import need_rows, passes, spent, toned
from langgraph_multiverse.records.analysis import (
    Attribution,
    Drift,
    Estimate,
    Faithfulness,
    Point,
    Preflight,
    Shapley,
)
from langgraph_multiverse.records.experiment import Experiment
from langgraph_multiverse.records.repair import Repair, Trial
from langgraph_multiverse.records.validation import Validation
from langgraph_multiverse.render.digests import shorten
from langgraph_multiverse.render.formats import count

Finding = Attribution | Shapley | Faithfulness | Drift | Repair | Validation | Experiment

BAR = 16
MOST_ATTEMPTS = 8
MOST_CASES = 40


def _bar(estimate: Estimate) -> Text:
    """A rate as a bar. Solid up to the value, and light from there to the top of its interval."""
    value, high = (round(min(max(share, 0), 1) * BAR) for share in (estimate.value, estimate.high))
    return styled(("█" * value, "cyan"), ("░" * (high - value) + "·" * (BAR - max(high, value)), "dim"))


def finding(terminal: Terminal, found: Finding) -> None:
    """Print any analysis's result: its verdict, the details of its kind, what it needs and what it spent."""
    terminal.line((f"{type(found).__name__} of {found.thread_id}: ", "bold"), toned(found.verdict))
    terminal.text(worded(found.summary, "cli"), indent=2)
    _DETAILS[type(found)](terminal, found)
    reused = f"; {count(found.reused, 'stored rollout')} reused" if found.reused else ""
    terminal.line()
    terminal.facts(
        [
            *need_rows(found.needs, found.summary),
            ("undecided", count(found.undecided, "rollout") if found.undecided else None),
            ("may be stale", ", ".join(found.stale_tools)),
            ("spent", spent(found.cost) + reused),
        ],
        indent=0,
    )
    if isinstance(found, Attribution | Repair) and found.passing_thread_id:
        terminal.suggest("Compare with a rollout that passed", "diff", found.passing_thread_id)


def preflight(terminal: Terminal, found: Preflight) -> None:
    """Print what a dry run found."""
    terminal.line((f"Dry run of {found.task} on {found.thread_id}", "bold"))
    terminal.text(found.summary, indent=2)
    terminal.facts(need_rows(found.needs), indent=2)


def _curve(terminal: Terminal, points: Sequence[Point], notes: Sequence[Cell], title: str = "") -> None:
    rows = [
        (
            f"{point.step} {point.node}" if point.node else "the end",
            passes(point.tally),
            _bar(point.success),
            str(point.success),
            note,
        )
        for point, note in zip(points, notes, strict=True)
    ]
    if rows:
        terminal.line()
        terminal.table(["redone from", ">passed", "", "95% interval", title], rows, indent=2)


def _attribution(terminal: Terminal, found: Attribution) -> None:
    if found.culprit:
        terminal.line()
        run_views.steps(terminal, [found.culprit], indent=2)
    marks = dict.fromkeys(found.suspects[:1], ("suspect", "yellow"))
    if found.culprit:
        marks = {found.culprit.index: ("culprit", "red")}
    _curve(terminal, found.curve, [marks.get(point.step, "") for point in found.curve])
    if found.causes:
        terminal.heading("Causes")
        terminal.facts([(f"step {cause.input.step} {cause.kind}", shorten(cause.text, 400)) for cause in found.causes])


def _shapley(terminal: Terminal, found: Shapley) -> None:
    shares = sorted(found.shares, key=lambda share: -share.blame.value)
    if shares:
        terminal.line()
        rows = [(_bar(share.blame), str(share.blame), shorten(share.label)) for share in shares]
        terminal.table(["blame", ">95% interval", found.over.removesuffix("s")], rows, indent=2)


def _faithfulness(terminal: Terminal, found: Faithfulness) -> None:
    if found.steps:
        terminal.line()
        rows = [(str(each.step), str(each.shift), str(each.progressive), shorten(each.text)) for each in found.steps]
        terminal.table([">step", ">shift if masked", ">with all later", "reasoning"], rows, indent=2)


def _drift(terminal: Terminal, found: Drift) -> None:
    health = ["" if point.health is None else f"{point.health:.2f}" for point in found.points]
    _curve(terminal, found.points, health, "health" if any(health) else "")


def _experiment(terminal: Terminal, found: Experiment) -> None:
    rows = [
        (toned(each.verdict), passes(each.patched.tally), passes(each.control.tally), str(each.difference), each.name)
        for each in found.hypotheses
    ]
    terminal.line()
    terminal.table(["verdict", ">passed", ">control", ">difference", "hypothesis"], rows, indent=2)


def _validation(terminal: Terminal, found: Validation) -> None:
    cases = sorted(found.cases, key=lambda case: (case.change != "broken", case.change == "same"))
    rows = [(toned(case.change), passes(case.patched), passes(case.control), case.name) for case in cases]
    terminal.line()
    _first_rows(terminal, ["", ">with the fix", ">without", "case"], rows, MOST_CASES)


def _first_rows(terminal: Terminal, header: Sequence[str], rows: Sequence[Sequence[Cell]], most: int) -> None:
    terminal.table(header, rows[:most], indent=2)
    if rows[most:]:
        terminal.text((f"and {len(rows) - most:,} more; --json has them all", "dim"), indent=2)


def _repair(terminal: Terminal, found: Repair) -> None:
    if found.interventions:
        terminal.heading(
            "The fix", (" carries over to other runs" if found.scope == "agent" else " mends this run only", "not bold")
        )
        fix(terminal, found)
        terminal.heading("The evidence")
        evidence(terminal, found)
    elif found.attempts:
        terminal.heading("Tried")
        rows = [
            (toned(each.result), passes(each.tally), shorten(" + ".join(map(str, each.interventions))))
            for each in found.attempts
        ]
        _first_rows(terminal, ["result", ">passed", "candidate"], rows, MOST_ATTEMPTS)


def fix(terminal: Terminal, found: Repair) -> None:
    """Print a repair's interventions, and what they change as a diff."""
    for each in found.interventions:
        terminal.text((str(each), "cyan"), indent=2)
    for line in found.diff.split("\n") if found.diff else ():
        terminal.text((line, {"@": "dim", "-": "red", "+": "green"}.get(line[:1], "")), indent=2)


def evidence(terminal: Terminal, found: Repair) -> None:
    """Print each run's pass rate with a fix and without, and how the guards did."""
    rows = [row for trial in found.trials for row in _arms(trial)]
    terminal.table(["run", "", ">passed", "", "interval"], rows, indent=2)
    notes = [*(trial for trial in found.trials if trial.result not in ("fixed", "improved")), *found.guards]
    terminal.facts([(trial.thread_id, worded(trial.note, "cli")) for trial in notes])


def _arms(trial: Trial) -> list[Sequence[Cell]]:
    arms = ("as it was", trial.control, trial.control_rate), ("with the fix", trial.patched, trial.rate)
    return [(trial.thread_id, label, passes(tally), _bar(rate), str(rate)) for label, tally, rate in arms if rate]


_DETAILS: dict[type, Callable[..., None]] = {
    Attribution: _attribution,
    Shapley: _shapley,
    Faithfulness: _faithfulness,
    Drift: _drift,
    Experiment: _experiment,
    Repair: _repair,
    Validation: _validation,
}
