"""Commands that find a fix, and try it further."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import (
    AnalysisFlags,
    DryRunFlag,
    GraphFlags,
    OneStep,
    ProposerFlag,
    Repeats,
    VerifierFlags,
    argument,
    option,
)
from langgraph_multiverse.render.formats import count

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal
    from langgraph_multiverse.reader import Reader
    from langgraph_multiverse.records.repair import Repair

SaveFlag = Annotated[Path | None, option("--save", "FILE", "Write the fix as a YAML or JSON file.")]
TestFlag = Annotated[Path | None, option("--test", "FILE", "Write a pytest regression test for it.")]
PairsFlag = Annotated[Path | None, option("--pairs", "FILE", "Write chosen and rejected answers as JSONL.")]


def repair(
    terminal: "Terminal",
    runs: Annotated[list[str], argument("RUN...", "The failed runs.")],
    flags: AnalysisFlags,
    proposer: ProposerFlag = None,
    candidates: Annotated[
        list[str] | None, option("--candidate", "INTERVENTION", "A fix of your own to try: JSON or a file.")
    ] = None,
    guards: Annotated[list[str] | None, option("--guard", "RUN", "A passing run that the fix must not break.")] = None,
    scope: Annotated[str | None, option("--scope", "SCOPE", "agent (carries over) or run (this one only).")] = None,
    min_rate: Annotated[float | None, option("--min-rate", "RATE", "The pass rate that a fix must beat.")] = None,
    rounds: Annotated[int | None, option("--rounds", "N", "How many times to ask the proposer.")] = None,
    allow: Annotated[list[str] | None, option("--allow", "WHAT", "Let a fix rewrite the task or the answer.")] = None,
    step: OneStep = None,
    save: SaveFlag = None,
    test: TestFlag = None,
    pairs: PairsFlag = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Find the smallest fix that provably works.

    Exits with 1 if there is neither a fix nor an improvement, and with 3 if the evidence is too thin.

    \b
    Example:
      multiverse repair ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed --guard ticket-2 --save fix.yaml
    """
    from langgraph_multiverse.cli import parsing
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand

    command = AnalysisCommand(terminal, flags)
    failed = [command.find_run(name) for name in runs]
    if dry_run:
        return command.preflight(
            "repair", failed, guard=guards and [command.find_run(name) for name in guards], step=step
        )
    found = command.run_and_print(
        "repair",
        command.mv.repair,
        failed if failed[1:] else failed[0],
        command.verifier,
        proposer=parsing.model(proposer, "--proposer") if proposer else None,
        candidates=candidates and [parsing.interventions([each]) for each in candidates],
        guard=guards and [command.find_run(name) for name in guards],
        scope=scope and scope.lower(),
        min_rate=min_rate,
        rounds=rounds,
        allow=allow,
        step=step,
    )
    if found.interventions:
        _ship(terminal, command.mv, found, flags.program, flags.judge, save=save, test=test, pairs=pairs)
    return exits.of_verdict(found.verdict)


def export_fix(
    terminal: "Terminal",
    name: Annotated[str, argument("RUN|REPAIR", "A repaired run, for its latest fix, or a stored repair's id.")],
    program: GraphFlags,
    judge: VerifierFlags,
    save: SaveFlag = None,
    test: TestFlag = None,
    pairs: PairsFlag = None,
) -> None:
    """Write out a stored fix, without running the repair again.

    It prints the repair, and the code that puts its fix file to work. Only --test needs the graph.

    \b
    Example:
      multiverse export-fix ticket-3 --db runs.db --save fix.yaml
    """
    from langgraph_multiverse import listing
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import finding_views
    from langgraph_multiverse.repair.export import snippet

    reader = resolve.open_multiverse(terminal, program) if test else resolve.open_reader(terminal, program.db)
    is_id = reader.saver.store.document("repair", name) is not None
    fix = listing.repair(reader, name) if is_id else resolve.find_fix(reader, resolve.find_run(reader, name))
    _ship(terminal, reader, fix, program, judge, save=save, test=test, pairs=pairs)
    terminal.document(fix)
    finding_views.finding(terminal, fix)
    for line in ("", *snippet(fix, str(save or "fix.yaml")).splitlines()) if fix.interventions else ():
        terminal.line(line)


def _ship(
    terminal: "Terminal",
    reader: "Reader",
    fix: "Repair",
    program: GraphFlags,
    judge: VerifierFlags,
    **files: Path | None,
) -> None:
    from langgraph_multiverse.cli import graphs, parsing

    if path := files["save"]:
        terminal.note(f"Wrote {reader.save_fix(fix, path)}.")
    if path := files["test"]:
        names = graphs.import_paths(program.graph, judge.verifier)
        reference = parsing.reference(judge.reference) if "verifier" in names else None
        terminal.note(f"Wrote {reader.export_test(fix, path, **names, reference_outputs=reference)}.")
    if path := files["pairs"]:
        terminal.note(f"Wrote {count(reader.export_preferences(fix, path), 'pair')} to {path}.")


def validate(
    terminal: "Terminal",
    run: Annotated[str, argument("RUN", "A repaired run. Its latest fix is tried.")],
    flags: AnalysisFlags,
    others: Annotated[list[str] | None, argument("[OTHER]...", "Recorded runs to try it on.")] = None,
    cases: Annotated[
        Path | None, option("--cases", "FILE", "A YAML or JSON list, each with name, inputs and reference_outputs.")
    ] = None,
    dataset: Annotated[str | None, option("--dataset", "NAME", "A LangSmith dataset, in place of those.")] = None,
    repeats: Repeats = None,
    step: OneStep = None,
) -> int:
    """Try a fix on other runs and on new inputs.

    Each case is rolled out with the fix and without. Exits with 1 if the fix does worse, and with 3 if the evidence is
    too thin.

    \b
    Example:
      multiverse validate ticket-3 ticket-1 --cases tickets.yaml --db runs.db \\
        --graph agent:graph --verifier checks:passed
    """
    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand
    from langgraph_multiverse.errors import UsageError
    from langgraph_multiverse.records.validation import Case

    if bool(dataset) == bool(others or cases):
        raise UsageError("Say what to try the fix on: other runs and --cases FILE, or else --dataset NAME.")
    command = AnalysisCommand(terminal, flags)
    fix = resolve.find_fix(command.mv, command.find_run(run))
    if dataset:
        from langgraph_multiverse.adapters.langsmith import validate_on_dataset

        validation = partial(validate_on_dataset, command.mv, fix, dataset, command.verifier)
    else:
        recorded = [Case(name=name, run=command.find_run(name)) for name in others or ()]
        validation = partial(command.mv.validate, fix, command.verifier, recorded + parsing.cases(cases))
    return exits.of_verdict(command.run_and_print("validate", validation, repeats=repeats, step=step).verdict)
