"""Commands that take a run elsewhere: to a browser, a file, another database or LangSmith."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli.options import (
    AnalysisFlags,
    Db,
    GraphFlags,
    ProposerFlag,
    Reference,
    RunName,
    VerifierName,
    argument,
    option,
)

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal

Output = Annotated[
    Path | None, option("--output --out -o", "FILE", "Where to write. Named after the run, unless given.")
]

Redacting = Annotated[bool, option("--redact", None, "Replace emails, phone and card numbers too.")]
Patterns = Annotated[
    list[str] | None, option("--redact-pattern", "REGEX", "As --redact, and what this matches. May be repeated.")
]


def serve(
    terminal: "Terminal",
    flags: AnalysisFlags,
    port: Annotated[int, option("--port", "PORT", "0 takes any free one.", min=0, max=65_535)] = 8765,
    open_browser: Annotated[bool, option("--open", None, "Open it in your browser.")] = False,
    proposer: ProposerFlag = None,
) -> None:
    """Explore the database in your browser.

    It listens on loopback only, and prints a URL with a one-off token. With --graph you can edit and fork there; with
    --assistant or --verifier too, attribute and repair.

    \b
    Example:
      multiverse serve --db runs.db --graph agent:graph --verifier checks:passed
    """
    from langgraph_multiverse import console
    from langgraph_multiverse.cli import graphs, parsing, replaying, resolve

    def announce(url: str) -> None:
        terminal.document({"url": url}, exact=True)
        terminal.line("The Multiverse Console is at ", (url, "cyan"))
        terminal.note("Press Ctrl-C to stop it.")

    reader = resolve.open_either(terminal, flags.program)
    console.serve(
        reader,
        port=port,
        verifier=parsing.verifier(flags.judge) if flags.judge.verifier else None,
        proposer=parsing.model(proposer, "--proposer") if proposer else None,
        import_paths=graphs.import_paths(flags.program.graph, flags.judge.verifier) if flags.program.graph else None,
        open_browser=open_browser,
        announce=announce,
        **parsing.analysis_options(flags, replaying.standing_policy(reader)),
    )


def report(
    terminal: "Terminal",
    run: RunName,
    db: Db = None,
    output: Output = None,
    redact: Redacting = False,
    patterns: Patterns = None,
) -> None:
    """Write a run and its results as one HTML file.

    \b
    Example:
      multiverse report ticket-3 --db runs.db -o ticket-3.html
    """
    from langgraph_multiverse import console
    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.records.files import write_bytes

    reader = resolve.open_reader(terminal, db)
    found = resolve.find_run(reader, run)
    path = parsing.output_path(output, found.thread_id, ".html")
    write_bytes(path, console.report(reader, found, redact=patterns or redact).encode(errors="backslashreplace"))
    _wrote(terminal, found.thread_id, path)


def export(
    terminal: "Terminal",
    run: RunName,
    db: Db = None,
    output: Output = None,
    redact: Redacting = False,
    patterns: Patterns = None,
) -> None:
    """Write a run to a file that replays elsewhere.

    The file holds its branches and replays too. Secrets are withheld; the rest is not encrypted.

    \b
    Example:
      multiverse export ticket-3 --db runs.db -o ticket-3.json
    """
    from langgraph_multiverse.cli import parsing, resolve

    reader = resolve.open_reader(terminal, db)
    found = resolve.find_run(reader, run)
    _wrote(
        terminal,
        found.thread_id,
        reader.export(found, parsing.output_path(output, found.thread_id, ".json"), redact=patterns or redact),
    )


def _wrote(terminal: "Terminal", thread_id: str, path: Path) -> None:
    size = path.stat().st_size
    terminal.document({"thread_id": thread_id, "path": str(path), "bytes": size})
    terminal.line(f"Wrote {path} ({size:,} bytes).")


def load(
    terminal: "Terminal",
    file: Annotated[Path, argument("FILE", "An exported run.")],
    db: Db = None,
    trusted: Annotated[bool, option("--trusted", None, "Let its classes be built and its models be called.")] = False,
) -> None:
    """Add an exported run to a database, new or not.

    \b
    Example:
      multiverse load ticket-3.json --db runs.db
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.reader import Reader
    from langgraph_multiverse.render.formats import count

    # A trial first, so that a bad file leaves no new database behind.
    with (trial := Reader.open(":memory:", create=True)).saver:
        trial.load(file, trusted=trusted)
    reader = resolve.open_reader(terminal, db, create=True)
    found = reader.load(file, trusted=trusted)
    terminal.document(found.model_dump(mode="json", include={"thread_id", "status", "root_hash"}))
    terminal.text("Loaded ", (found.thread_id, "bold"), f": {count(len(found.steps), 'step')}, {found.status}.")
    terminal.suggest("Look at it", "show", found.thread_id)


def publish(
    terminal: "Terminal",
    run: RunName,
    program: GraphFlags,
    verifier: VerifierName = None,
    reference: Reference = None,
    others: Annotated[
        list[str] | None, argument("[OTHER]...", "What to compare it with. Its replayed branches, unless given.")
    ] = None,
    name: Annotated[str | None, option("--name", "NAME", "What to call the comparison.")] = None,
) -> None:
    """Send a run and its branches to LangSmith, to compare.

    It runs nothing again, and needs LANGSMITH_API_KEY. Add --graph if the verifier needs your own classes.

    \b
    Example:
      multiverse publish ticket-3 --db runs.db --verifier checks:passed
    """
    from langgraph_multiverse.adapters.langsmith import publish_comparison
    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.cli.views import progress

    reader = resolve.open_either(terminal, program)
    base, compared = resolve.find_run(reader, run), [resolve.find_run(reader, each) for each in others or ()]
    judge = parsing.function(verifier, "--verifier") if verifier else None
    expected = parsing.reference(reference)
    terminal.if_interrupted = "The same command finishes it, and makes no duplicates."
    with progress.bar(terminal, "publishing"):
        done = publish_comparison(reader, base, compared or None, judge, name=name, reference_outputs=expected)
    terminal.document(done)
    rows = [("" if each.scores[0] is None else f"{each.scores[0]:g}", each.label) for each in done.experiments]
    terminal.table([">score" if judge else "", "published"], rows)
    terminal.line((done.url, "cyan"))
