"""The demo's story: record a failing agent, replay it, find the cause, fix it."""

import os
import random
import shlex
import tempfile
from pathlib import Path
from typing import Any

from langgraph_multiverse import demo
from langgraph_multiverse.advice import worded
from langgraph_multiverse.analysis.rollouts.outcomes import asked_for
from langgraph_multiverse.cli import exits, parsing, resolve
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.user_code import users_code
from langgraph_multiverse.cli.views import finding_views, progress, run_views
from langgraph_multiverse.cli.views.wording import command_line, toned
from langgraph_multiverse.records.analysis import Attribution
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Cost, Run, Step
from langgraph_multiverse.render.formats import count, money
from langgraph_multiverse.saver import MultiverseSaver

GRAPH, VERIFIER = f"{demo.__name__}:graph", f"{demo.__name__}:verifier"


class Tour:
    """The demo, told part by part in a terminal."""

    def __init__(self, terminal: Terminal, db: str, model: str | None, budget: int) -> None:
        chat_model = parsing.chat_model(model) if model else demo.ScriptedModel(dice=random.Random(demo.SEED))
        if Path(db).name == db and not os.access(".", os.W_OK):
            db = str(Path(tempfile.mkdtemp(prefix="multiverse-"), db))
        saver = resolve.hold_open(terminal, MultiverseSaver(db, serde=resolve.with_encryption(None)), None)
        self.terminal, self.model, self.mv = terminal, model, demo.graph(saver, chat_model)
        # One rollout at a time makes the scripted model's dice, and so the whole story, the same each time.
        self.options: dict[str, Any] = {"budget": budget, "concurrency": None if model else 1}
        self.cost = Cost()
        self.facts: dict[str, Any] = dict.fromkeys(["thread_id", "replay_matches", "attribution", "repair"])

    def run(self) -> int:
        """Tell the whole story. Returns the exit code."""
        ledger = len(demo.refunds)
        *passing, last = runs = self.record()
        paid, code = len(demo.refunds), exits.DONE
        if demo.verifier(last.values):
            self.terminal.line()
            self.terminal.text(
                f"{self.model} got all {len(runs)} tickets right, so there is nothing to blame or fix. "
                "Leave out --model to see a failure, or fork one of these runs to provoke one."
            )
            self.replay(last)
        else:
            self.show_failure(last)
            self.replay(last)
            culprit = self.attribute(last).culprit
            code = exits.of_verdict(self.repair(last, passing[-2:], culprit).verdict)
        refunds = {"recording": paid - ledger, "afterwards": len(demo.refunds) - paid}
        self.conclude(last, refunds)
        about = {"db": self.mv.saver.store.location, "model": self.model or "scripted", "cost": self.cost}
        self.terminal.document(
            {**about, "runs": [run.thread_id for run in runs], **self.facts, "real_refunds": refunds}
        )
        return code

    def record(self) -> list[Run]:
        """Let the agent handle tickets until it gets one wrong."""
        self.terminal.line(("1. Record", "bold"))
        model = self.model or "a scripted model that rolls dice"
        self.terminal.text(
            f"A stock create_agent handles refund tickets, on {model}. It should refund what the customer paid.",
            indent=2,
        )
        self.terminal.line()
        runs = []
        with users_code(f"The agent on {model}"):
            for run in demo.handle_tickets(self.mv):
                runs.append(run)
                self.cost += run.cost
                verdict = toned("passed" if demo.verifier(run.values) else "failed")
                self.terminal.table(["", "", ""], [(run.thread_id, verdict, _outcome(run))], indent=2)
        return runs

    def show_failure(self, run: Run) -> None:
        """List the failed run's steps."""
        self.facts["thread_id"] = run.thread_id
        self.terminal.line()
        run_views.steps(self.terminal, run.steps, indent=2)

    def replay(self, run: Run) -> None:
        """Replay it, to show that nothing is live."""
        same = self.mv.replay(run)
        self.cost += same.cost
        matches = self.facts["replay_matches"] = same.root_hash == run.root_hash
        self.terminal.heading("2. Replay")
        self.terminal.text(
            f"{run.thread_id} ran again from its record with {count(same.cost.model_calls, 'live call')}, "
            f"and {'the same' if matches else 'another'} root hash.",
            indent=2,
        )

    def attribute(self, run: Run) -> Attribution:
        """Find the step that lost it."""
        with progress.spending(self.terminal, "attribute") as report:
            found: Attribution = self.mv.attribute(run, demo.verifier, progress=report, **self.options)
        self.cost += found.cost
        self.facts["attribution"] = found
        self.terminal.heading("3. Attribute: ", toned(found.verdict))
        self.terminal.text(worded(found.summary, "cli"), indent=2)
        return found

    def repair(self, run: Run, guards: list[Run], culprit: Step | None) -> Repair:
        """With the guilty step known, a rollout is one call: the verifier can judge a run that ends at its refund."""
        terminal = self.terminal
        is_decisive = culprit and all(_asks_for_refund(each, culprit.index) for each in (run, *guards))
        options = {**self.options, "step": culprit if is_decisive else None}
        proposer = parsing.chat_model(self.model) if self.model else None
        with progress.spending(terminal, "repair") as report:
            found: Repair = self.mv.repair(
                run, demo.verifier, guard=guards, proposer=proposer, progress=report, **options
            )
        self.cost += found.cost
        self.facts["repair"] = found
        terminal.heading("4. Repair: ", toned(found.verdict))
        terminal.text(worded(found.summary, "cli"), indent=2)
        if found.interventions:
            terminal.line()
            finding_views.fix(terminal, found)
            terminal.line()
            finding_views.evidence(terminal, found)
        if found.passing:
            terminal.line()
            terminal.facts([("before", (_outcome(run), "red")), ("after", (_outcome(found.passing), "green"))])
        return found

    def conclude(self, run: Run, refunds: dict[str, int]) -> None:
        """Say what was spent, and which commands to try next."""
        terminal, rollouts = self.terminal, count(self.cost.rollouts, "rollout")
        terminal.heading("Spent")
        terminal.facts(
            [
                ("live model calls", f"{self.cost.model_calls:,}"),
                ("at list prices", money(self.cost.dollars) if self.cost.dollars else None),
                (
                    "real refunds",
                    f"{refunds['recording']} while recording, {refunds['afterwards']} in the replay and {rollouts}",
                ),
            ]
        )
        terminal.heading(f"Every command works on {self.mv.saver.store.location}")
        model = f"{demo.MODEL_SETTING}={shlex.quote(self.model)} " if self.model else ""
        terminal.line("  ", (command_line("show", run.thread_id, *terminal.db_flag), "cyan"))
        terminal.line("  ", (f"{model}{command_line('serve', *terminal.db_flag)} \\", "cyan"))
        terminal.line("    ", (f"--graph {GRAPH} \\", "cyan"))
        terminal.line("    ", (f"--verifier {VERIFIER}", "cyan"))


def _asks_for_refund(run: Run, step: int) -> bool:
    return step < len(run.steps) and "issue_refund" in dict(asked_for(run.steps[step]))


def _outcome(run: Run) -> str:
    made = demo.refunds_in(run.values)
    told = []
    for refund in made:
        order = demo.ORDERS.get(str(refund.get("order_id")))
        told.append(
            f"refunded ${refund.get('amount')}" + (f" for the {order.item}, bought for ${order.paid}" if order else "")
        )
    return "; ".join(told) or "refunded nothing"
