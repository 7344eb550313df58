"""Commands that find a fix, and try it further."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import AnalysisFlags, DryRunFlag, OneStep, ProposerFlag, Repeats, argument, option
from langgraph_multiverse.render.formats import count

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal
    from langgraph_multiverse.multiverse import Multiverse
    from langgraph_multiverse.records.repair import Repair


def repair(
    terminal: "Terminal",
    runs: Annotated[list[str], argument("RUN...", "The failed runs.")],
    study: AnalysisFlags,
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
    save: Annotated[Path | None, option("--save", "FILE", "Write the fix as a YAML or JSON file.")] = None,
    test: Annotated[Path | None, option("--test", "FILE", "Write a pytest regression test for it.")] = None,
    pairs: Annotated[Path | None, option("--pairs", "FILE", "Write chosen and rejected answers as JSONL.")] = None,
    dry_run: DryRunFlag = False,
) -> int:
    """Find the smallest fix that provably works.

    Exits with 1 if there is neither a fix nor an improvement, and with 3 if the evidence is too thin.

    \b
    Example:
      multiverse repair ticket-3 --db runs.db --graph agent:graph \\
        --verifier checks:passed --guard ticket-2 --save fix.yaml
    """
    from langgraph_multiverse.cli import values
    from langgraph_multiverse.cli.analyst import Analyst

    analyst = Analyst(terminal, study)
    failed = [analyst.run(name) for name in runs]
    if dry_run:
        return analyst.preflight("repair", failed, guard=guards and [analyst.run(name) for name in guards], step=step)
    found = analyst.tell(
        "repair",
        analyst.mv.repair,
        failed if failed[1:] else failed[0],
        analyst.verifier,
        proposer=values.model(proposer, "--proposer") if proposer else None,
        candidates=candidates and [values.interventions([each]) for each in candidates],
        guard=guards and [analyst.run(name) for name in guards],
        scope=scope and scope.lower(),
        min_rate=min_rate,
        rounds=rounds,
        allow=allow,
        step=step,
    )
    if found.interventions:
        _ship(terminal, analyst.mv, found, study, save=save, test=test, pairs=pairs)
    return exits.of_verdict(found.verdict)


def _ship(terminal: "Terminal", mv: "Multiverse", fix: "Repair", study: AnalysisFlags, **files: Path | None) -> None:
    from langgraph_multiverse.cli import graphs, importing, values

    if path := files["save"]:
        terminal.note(f"Wrote {mv.save_fix(fix, path)}.")
    if path := files["test"]:
        graph = importing.import_path(*graphs.located(study.program.graph))
        verifier = importing.import_path(str(study.judge.verifier))
        reference = values.reference(study.judge.reference)
        terminal.note(
            f"Wrote {mv.export_test(fix, path, graph=graph, verifier=verifier, reference_outputs=reference)}."
        )
    if path := files["pairs"]:
        terminal.note(f"Wrote {count(mv.export_preferences(fix, path), 'pair')} to {path}.")


def validate(
    terminal: "Terminal",
    run: Annotated[str, argument("RUN", "A repaired run. Its latest fix is tried.")],
    study: AnalysisFlags,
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
    from langgraph_multiverse.cli import resolve, values
    from langgraph_multiverse.cli.analyst import Analyst
    from langgraph_multiverse.errors import UsageError
    from langgraph_multiverse.records.validation import Case

    if bool(dataset) == bool(others or cases):
        raise UsageError("Say what to try the fix on: other runs and --cases FILE, or else --dataset NAME.")
    analyst = Analyst(terminal, study)
    fix = resolve.find_fix(analyst.mv, analyst.run(run))
    if dataset:
        from langgraph_multiverse.adapters.langsmith import validate_on_dataset

        validation = partial(validate_on_dataset, analyst.mv, fix, dataset, analyst.verifier)
    else:
        recorded = [Case(name=name, run=analyst.run(name)) for name in others or ()]
        validation = partial(analyst.mv.validate, fix, analyst.verifier, recorded + values.cases(cases))
    return exits.of_verdict(analyst.tell("validate", validation, repeats=repeats, step=step).verdict)
