"""Commands that pay for rollouts: the analyses, repair and experiments."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import Proposer, RunName, Study, argument, option
from langgraph_multiverse.cli.wording import counted

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal
    from langgraph_multiverse.multiverse import Multiverse
    from langgraph_multiverse.records.repair import Repair

Repeats = Annotated[int | None, option("--repeats", "N", "Rollouts for each point.")]


def _analyse(terminal: "Terminal", task: str, view: str, run: str, study: Study, **own: Any) -> int:
    from langgraph_multiverse.cli import finding_views, opening, progress, values

    mv = opening.open_multiverse(terminal, study.program)
    verifier, options = values.verifier(study.judge), values.study(study, mv.engine.policy)
    base = opening.find_run(mv, run)
    with progress.spending(terminal, task) as report:
        found = getattr(mv, task)(base, verifier, progress=report, **options, **values.stated(**own))
    terminal.document(found)
    getattr(finding_views, view)(terminal, found)
    return exits.of_verdict(found.verdict)


def attribute(terminal: "Terminal", run: RunName, study: Study) -> int:
    """Find the step or the input that made a run fail.

    Exits with 3 if the evidence is too thin for a verdict.

    \b
    Example:
      multiverse attribute ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:refund_is_right
    """
    return _analyse(terminal, "attribute", "attribution", run, study)


def shapley(
    terminal: "Terminal",
    run: RunName,
    study: Study,
    over: Annotated[str | None, option("--over", "WHAT", "steps (unless given) or inputs.")] = None,
    permutations: Annotated[int | None, option("--permutations", "N", "Orders to sample.")] = None,
    repeats: Repeats = None,
) -> int:
    """Share the blame among a run's steps or inputs.

    \b
    Example:
      multiverse shapley ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed --over inputs
    """
    over = over and over.lower()
    return _analyse(terminal, "shapley", "shapley", run, study, over=over, permutations=permutations, repeats=repeats)


def faithfulness(
    terminal: "Terminal",
    run: RunName,
    study: Study,
    steps: Annotated[list[int] | None, option("--step", "N", "A reasoning step to mask. All, unless given.")] = None,
    mask: Annotated[str | None, option("--mask", "TEXT", "What stands in for masked reasoning.")] = None,
    repeats: Repeats = None,
) -> int:
    """Learn whether a run's reasoning caused its answer.

    \b
    Example:
      multiverse faithfulness sum-7 --db runs.db --graph agent:graph \\
        --verifier checks:passed
    """
    return _analyse(terminal, "faithfulness", "faithfulness", run, study, steps=steps, mask=mask, repeats=repeats)


def drift(
    terminal: "Terminal",
    run: RunName,
    study: Study,
    scorer: Annotated[str | None, option("--state-scorer", "MODULE:NAME", "Scores a state's health, 0 to 1.")] = None,
    repeats: Repeats = None,
) -> int:
    """Chart a run's chance of success from step to step.

    \b
    Example:
      multiverse drift ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed
    """
    from langgraph_multiverse.cli import values

    state_scorer = values.function(scorer, "--state-scorer") if scorer else None
    return _analyse(terminal, "drift", "drift", run, study, state_scorer=state_scorer, repeats=repeats)


def repair(
    terminal: "Terminal",
    runs: Annotated[list[str], argument("RUN...", "The failed runs.")],
    study: Study,
    proposer: Proposer = None,
    candidates: Annotated[
        list[str] | None, option("--candidate", "INTERVENTION", "A fix of your own to try: JSON or a file.")
    ] = None,
    guards: Annotated[list[str] | None, option("--guard", "RUN", "A passing run that the fix must not break.")] = None,
    scope: Annotated[str | None, option("--scope", "SCOPE", "agent (carries over) or run (this one only).")] = None,
    min_rate: Annotated[float | None, option("--min-rate", "RATE", "The pass rate that a fix must beat.")] = None,
    rounds: Annotated[int | None, option("--rounds", "N", "How many times to ask the proposer.")] = None,
    allow: Annotated[list[str] | None, option("--allow", "WHAT", "Let a fix rewrite the task or the answer.")] = None,
    save: Annotated[Path | None, option("--save", "FILE", "Write the fix as a YAML or JSON file.")] = None,
    test: Annotated[Path | None, option("--test", "FILE", "Write a pytest regression test for it.")] = None,
    pairs: Annotated[Path | None, option("--pairs", "FILE", "Write chosen and rejected answers as JSONL.")] = None,
) -> int:
    """Find the smallest fix that provably works.

    Exits with 1 if there is no fix, and with 3 if the evidence is too thin.

    \b
    Example:
      multiverse repair ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed --guard ticket-2 --save fix.yaml
    """
    from langgraph_multiverse.cli import finding_views, opening, progress, values

    mv = opening.open_multiverse(terminal, study.program)
    verifier, options = values.verifier(study.judge), values.study(study, mv.engine.policy)
    failed = [opening.find_run(mv, name) for name in runs]
    options |= values.stated(
        proposer=values.model(proposer, "--proposer") if proposer else None,
        candidates=candidates and [values.interventions([each]) for each in candidates],
        guard=guards and [opening.find_run(mv, name) for name in guards],
        scope=scope and scope.lower(),
        min_rate=min_rate,
        rounds=rounds,
        allow=allow,
    )
    with progress.spending(terminal, "repair") as report:
        found = mv.repair(failed if failed[1:] else failed[0], verifier, progress=report, **options)
    terminal.document(found)
    finding_views.repair(terminal, found)
    if found.verdict == "fixed":
        _ship(terminal, mv, found, study, save=save, test=test, pairs=pairs)
    return exits.of_verdict(found.verdict)


def _ship(terminal: "Terminal", mv: "Multiverse", fix: "Repair", study: Study, **files: Path | None) -> None:
    from langgraph_multiverse.cli import graphs, importing, values

    if path := files["save"]:
        terminal.note(f"Wrote {mv.save_fix(fix, path)}.")
    if path := files["test"]:
        graph = importing.import_path(*graphs.located(study.program.graph))
        verifier = importing.import_path(str(study.judge.verifier))
        reference = values.judging(study.judge).get("reference_outputs")
        terminal.note(
            f"Wrote {mv.export_test(fix, path, graph=graph, verifier=verifier, reference_outputs=reference)}."
        )
    if path := files["pairs"]:
        terminal.note(f"Wrote {counted(mv.export_preferences(fix, path), 'pair')} to {path}.")


def experiment(
    terminal: "Terminal", spec: Annotated[Path, argument("SPEC", "A YAML or JSON file of hypotheses.")], study: Study
) -> int:
    """Try a file's hypotheses, each beside a control.

    Flags override the file and each hypothesis in it. The file may name the verifier. Exits with 3 if the budget ends
    it early.

    \b
    Example:
      multiverse experiment fares.yaml --db runs.db --graph agent:graph
    """
    from langgraph_multiverse.analysis.experiment_plan import read_experiment
    from langgraph_multiverse.cli import finding_views, opening, progress, values

    written, _ = read_experiment(spec)
    mv, judge = opening.open_multiverse(terminal, study.program), study.judge
    # A setting in the environment is only a default, and gives way to the file.
    in_file = written.verifier and judge.verifier in (None, os.environ.get("MULTIVERSE_VERIFIER"))
    verifier = None if in_file else values.verifier(judge)
    options = values.study(study, mv.engine.policy.overridden_by(written.replay_policy))
    with progress.spending(terminal, "experiment") as report:
        found = mv.experiment(spec, verifier, progress=report, **options)
    terminal.document(found)
    finding_views.experiment(terminal, found)
    return exits.DONE if found.complete else exits.INCONCLUSIVE
