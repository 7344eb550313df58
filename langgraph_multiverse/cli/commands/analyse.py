"""Commands that pay for rollouts: the analyses and experiments."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import AnalysisFlags, DryRunFlag, OneStep, Repeats, RunName, argument, option

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal


def _analyse(terminal: "Terminal", task: str, run: str, flags: AnalysisFlags, dry_run: bool, **own: Any) -> int:
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand

    command = AnalysisCommand(terminal, flags)
    if dry_run:
        return command.preflight(task, command.find_run(run), **own)
    found = command.run_and_print(task, getattr(command.mv, task), command.find_run(run), command.verifier, **own)
    return exits.of_verdict(found.verdict)


def attribute(
    terminal: "Terminal",
    run: RunName,
    flags: AnalysisFlags,
    guess: Annotated[int | None, option("--guess", "STEP", "The step to look at first.")] = None,
    passing: Annotated[
        list[str] | None, option("--passing", "RUN", "A run of the same task that passed, as a hint.")
    ] = None,
    search_inputs: Annotated[
        bool | None, option("--search-inputs/--no-search-inputs", None, "Search the inputs in full, or not at all.")
    ] = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Find the step or the input that made a run fail.

    Exits with 3 if the evidence is too thin for a verdict.

    \b
    Example:
      multiverse attribute ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:refund_is_right
    """
    return _analyse(
        terminal, "attribute", run, flags, dry_run, guess=guess, passing=passing, search_inputs=search_inputs
    )


def shapley(
    terminal: "Terminal",
    run: RunName,
    flags: AnalysisFlags,
    over: Annotated[str | None, option("--over", "WHAT", "steps (unless given) or inputs.")] = None,
    among: Annotated[
        list[str] | None, option("--among", "WHICH", "A step, or words in an input. All, unless given.")
    ] = None,
    permutations: Annotated[int | None, option("--permutations", "N", "Orders to sample.")] = None,
    repeats: Repeats = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Share the blame among a run's steps or inputs.

    \b
    Example:
      multiverse shapley ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed --over inputs
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand

    command, over = AnalysisCommand(terminal, flags), over and over.lower()
    base = command.find_run(run)
    players: list[Any] = []
    for name in among or ():
        players += resolve.find_inputs(base, name) if over == "inputs" else [resolve.find_step(base, name)]
    options = {"over": over, "among": players or None, "permutations": permutations, "repeats": repeats}
    if dry_run:
        return command.preflight("shapley", base, **options)
    return exits.of_verdict(
        command.run_and_print("shapley", command.mv.shapley, base, command.verifier, **options).verdict
    )


def faithfulness(
    terminal: "Terminal",
    run: RunName,
    flags: AnalysisFlags,
    steps: Annotated[list[int] | None, option("--step", "N", "A reasoning step to mask. All, unless given.")] = None,
    mask: Annotated[str | None, option("--mask", "TEXT", "What stands in for masked reasoning.")] = None,
    answer: Annotated[str | None, option("--answer", "MODULE:NAME", "Picks the answer out of the final state.")] = None,
    repeats: Repeats = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Learn whether a run's reasoning caused its answer.

    \b
    Example:
      multiverse faithfulness sum-7 --db runs.db --graph agent:graph \\
        --verifier checks:passed
    """
    from langgraph_multiverse.cli import parsing

    picker = parsing.function(answer, "--answer") if answer else None
    return _analyse(
        terminal, "faithfulness", run, flags, dry_run, steps=steps, mask=mask, answer=picker, repeats=repeats
    )


def drift(
    terminal: "Terminal",
    run: RunName,
    flags: AnalysisFlags,
    scorer: Annotated[str | None, option("--state-scorer", "MODULE:NAME", "Scores a state's health, 0 to 1.")] = None,
    repeats: Repeats = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Chart a run's chance of success from step to step.

    \b
    Example:
      multiverse drift ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed
    """
    from langgraph_multiverse.cli import parsing

    state_scorer = parsing.function(scorer, "--state-scorer") if scorer else None
    return _analyse(terminal, "drift", run, flags, dry_run, state_scorer=state_scorer, repeats=repeats)


def experiment(
    terminal: "Terminal",
    spec: Annotated[Path, argument("SPEC", "A YAML or JSON file of hypotheses.")],
    flags: AnalysisFlags,
    step: OneStep = None,
) -> int:
    """Try a file's hypotheses, each beside a control.

    Flags override the file and each hypothesis in it. The file may name the verifier. Exits with 3 if the budget ends
    it early.

    \b
    Example:
      multiverse experiment fares.yaml --db runs.db --graph agent:graph
    """
    from langgraph_multiverse.analysis.experiment_plan import read_experiment
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand

    written, _ = read_experiment(spec)
    command = AnalysisCommand(terminal, flags, written.replay_policy)
    # A setting in the environment is only a default, and gives way to the file.
    in_file = written.verifier and flags.judge.verifier in (None, os.environ.get("MULTIVERSE_VERIFIER"))
    found = command.run_and_print(
        "experiment", command.mv.experiment, spec, None if in_file else command.verifier, step=step
    )
    return exits.DONE if found.complete else exits.INCONCLUSIVE
