"""Arguments and groups of options that several commands share."""

from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option


def option(name: str, metavar: str | None, help: str, section: str | None = None, **settings: Any) -> Any:
    """A Typer option. `name` may hold several spellings, and `section` is its heading in the help."""
    return Option(*name.split(), metavar=metavar, help=help, rich_help_panel=section, **settings)


def argument(metavar: str, help: str) -> Any:
    """A Typer argument."""
    return Argument(metavar=metavar, help=help, show_default=False)


_GRAPH, _POLICY, _VERIFIER, _SPENDING = "Your graph", "What a replay may do", "Judging a run", "Spending"
_FILTERS = "Which runs"

RunName = Annotated[str, argument("RUN", "A thread id, a LangSmith trace, or a branch for its latest replay.")]
RunNames = Annotated[
    list[str] | None, argument("[RUN]...", "Thread ids. Without any, the runs that match the filters.")
]
Db = Annotated[str | None, option("--db", "PATH", "A SQLite file or a postgresql:// URL.", envvar="MULTIVERSE_DB")]
Reference = Annotated[
    str | None, option("--reference", "VALUE", "The verifier's reference_outputs: JSON, text or @file.", _VERIFIER)
]
VerifierName = Annotated[
    str | None,
    option(
        "--verifier",
        "FUNCTION|SENTENCE",
        "module:function that judges a run, or a sentence for the assistant that says what should have happened.",
        _VERIFIER,
        envvar="MULTIVERSE_VERIFIER",
    ),
]
OneStep = Annotated[int | None, option("--step", "N", "Redo only this step, and judge the run as it then stands.")]
Repeats = Annotated[int | None, option("--repeats", "N", "Rollouts for each point or case.")]
ProposerFlag = Annotated[
    str | None, option("--proposer", "MODEL", "The model that suggests fixes: provider:name, or module:attribute.")
]


@dataclass(frozen=True)
class FilterFlags:
    """The flags that choose runs."""

    search: Annotated[
        str | None, option("--search --text", "WORDS", "All of them, in a message, tool call or thread id.", _FILTERS)
    ] = None
    status: Annotated[str | None, option("--status", "STATUS", "completed, failed, interrupted...", _FILTERS)] = None
    error: Annotated[
        str | None, option("--error", "TEXT", "Part of an exception in any turn; '' for any.", _FILTERS)
    ] = None
    tool: Annotated[str | None, option("--tool", "NAME", "A tool that it called.", _FILTERS)] = None
    label: Annotated[str | None, option("--label", "VERDICT", "passed or failed, as you labelled it.", _FILTERS)] = None
    since: Annotated[
        str | None, option("--since", "WHEN", "Written since a date, or within an age such as 7d.", _FILTERS)
    ] = None
    metadata: Annotated[
        list[str] | None, option("--metadata", "KEY=VALUE", "A metadata or configurable value.", _FILTERS)
    ] = None


@dataclass(frozen=True)
class PolicyFlags:
    """The flags that make a `ReplayPolicy`."""

    models: Annotated[
        str | None,
        option("--models", "MODE", "recorded (none live), reuse (live if new) or resample (all live).", _POLICY),
    ] = None
    stubs: Annotated[
        list[str] | None,
        option("--stub", "TOOL=RESULT", "Answer a tool's new calls: JSON, text, @file or module:function.", _POLICY),
    ] = None
    live_tools: Annotated[
        list[str] | None, option("--live-tool", "TOOL", "Let a tool's new calls run for real.", _POLICY)
    ] = None
    pure_tools: Annotated[
        list[str] | None, option("--pure-tool", "TOOL", "Its result depends on its arguments alone.", _POLICY)
    ] = None
    live_nodes: Annotated[
        list[str] | None, option("--live-node", "NODE", "Let a node connect or start a process.", _POLICY)
    ] = None
    simulator: Annotated[
        str | None,
        option("--simulator", "MODEL", "A model, or 'assistant', that invents the other tools' results.", _POLICY),
    ] = None
    sandbox: Annotated[
        str | None,
        option(
            "--sandbox",
            "MODULE:NAME",
            "The function that yields each replay's Sandbox.",
            _POLICY,
            envvar="MULTIVERSE_SANDBOX",
        ),
    ] = None
    user: Annotated[
        str | None,
        option("--user", "USER", "Who answers a new reply: module:function, a model, or 'recorded'.", _POLICY),
    ] = None
    human: Annotated[
        str | None, option("--human", "MODULE:NAME", "A function that answers new interrupt() questions.", _POLICY)
    ] = None
    drift: Annotated[
        str | None, option("--drift", "MODE", "continue, or stop at the first call that is not on record.", _POLICY)
    ] = None
    max_model_calls: Annotated[
        int | None, option("--max-model-calls", "N", "The most live model calls in one replay.", _POLICY)
    ] = None
    max_tokens: Annotated[int | None, option("--max-tokens", "N", "The most tokens in one replay.", _POLICY)] = None
    max_steps: Annotated[int | None, option("--max-steps", "N", "The most steps in one replay.", _POLICY)] = None


@dataclass(frozen=True)
class GraphFlags:
    """The flags that name the database, the graph and what it is given."""

    db: Db = None
    graph: Annotated[
        str | None,
        option(
            "--graph",
            "MODULE:NAME",
            "module:attribute, file.py:attribute or langgraph.json[:name].",
            _GRAPH,
            envvar="MULTIVERSE_GRAPH",
        ),
    ] = None
    context: Annotated[
        str | None, option("--context", "VALUE", "Its runtime context: JSON, @file or module:attribute.", _GRAPH)
    ] = None
    assistant: Annotated[
        str | None,
        option(
            "--assistant",
            "MODEL",
            "The model that serves as judge, user and proposer: provider:name, or module:attribute.",
            _GRAPH,
            envvar="MULTIVERSE_ASSISTANT",
        ),
    ] = None
    server: Annotated[
        str | None, option("--server", "URL", "A LangGraph server whose store answers reads not on record.", _GRAPH)
    ] = None


@dataclass(frozen=True)
class VerifierFlags:
    """The flags that say how a run is judged."""

    verifier: VerifierName = None
    reference: Reference = None
    threshold: Annotated[
        float | None, option("--threshold", "SCORE", "The lowest score that passes: 0.5 unless given.", _VERIFIER)
    ] = None


DryRunFlag = Annotated[
    bool, option("--dry-run", None, "Say what it would cost and lack, with no live call.", _SPENDING)
]


@dataclass(frozen=True)
class SpendingFlags:
    """The flags that limit and pace an analysis."""

    budget: Annotated[int | None, option("--budget", "CALLS", "The most live model calls in all.", _SPENDING)] = None
    budget_tokens: Annotated[int | None, option("--budget-tokens", "N", "The most tokens in all.", _SPENDING)] = None
    budget_dollars: Annotated[
        float | None, option("--budget-dollars", "N", "The most dollars in all, at list prices.", _SPENDING)
    ] = None
    budget_seconds: Annotated[float | None, option("--budget-seconds", "N", "The longest time.", _SPENDING)] = None
    concurrency: Annotated[int | None, option("--concurrency", "N", "Rollouts at a time.", _SPENDING)] = None
    seed: Annotated[int | None, option("--seed", "N", "Seeds the search, not your model.", _SPENDING)] = None
    fresh: Annotated[bool, option("--fresh", None, "Reuse no stored rollouts.", _SPENDING)] = False
    trace: Annotated[bool, option("--trace", None, "Trace every rollout in LangSmith.", _SPENDING)] = False


@dataclass(frozen=True)
class AnalysisFlags:
    """What every analysis takes."""

    program: GraphFlags
    judge: VerifierFlags
    spending: SpendingFlags
    policy: PolicyFlags
