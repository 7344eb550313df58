"""The likely size of an analysis: how many rollouts it draws, times what redoing the recorded calls would cost."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from langgraph_multiverse.analysis.options import (
    COALITION_REPEATS,
    DRIFT_REPEATS,
    FAITHFULNESS_REPEATS,
    PERMUTATIONS,
    whole_number,
)
from langgraph_multiverse.analysis.rollouts.analysed_run import JUDGE_CHECKS
from langgraph_multiverse.analysis.rollouts.outcomes import chosen, decisions, own_model_calls
from langgraph_multiverse.analysis.rollouts.token_limits import text_size
from langgraph_multiverse.journal.merkle import call_usage
from langgraph_multiverse.providers.prices import Usage
from langgraph_multiverse.records.run import Run, Step

SEARCH_ROLLOUTS = 45
"""An attribution's mean in `benchmarks.airline`: about 290 calls, on runs of about 12 decisions."""
REPAIR_ROLLOUTS = 64
"""A repair's mean in `benchmarks.repair`: 160 calls, where a rollout is taken to make two and a half."""
GUARD_ROLLOUTS = 9
"""The passes in a row that a guard needs."""
BYTES_A_TOKEN = 4
"""The usual rule for English, for calls that were recorded with no usage."""


class Forecast(NamedTuple):
    """Live calls, with their tokens and their list price."""

    calls: float
    tokens: float
    dollars: float | None


def forecast(run: Run, task: str, options: Mapping[str, Any], *, is_judged: bool, pays_user: bool) -> Forecast:
    """What `task` will probably spend on one run.

    A judge and a model that plays the user are priced as the agent's model is: they read the same conversation.
    """
    step = options.get("step")
    redone = decisions(run) if step is None else chosen(run, [step], "step")
    if not redone:
        return Forecast(0, 0, 0.0)
    rollouts, reach = _design(task, len(redone), options)
    if task == "experiment":
        at = whole_number("at", options.get("at") or 0, least=0)
        reach = [float(each.index >= at) for each in redone]
    turns = [each.index for each in run.steps if each.kind == "input" and pays_user and step is None]
    # A rollout redoes the decisions from its fork on, so later ones, whose prompts are longer, are paid for more often.
    weights = [rollouts * share for share in reach]
    weighted = [
        (weight * (1 + sum(each.index < turn < after for turn in turns)), usage)
        for each, weight, after in zip(redone, weights, [*(s.index for s in redone[1:]), len(run.steps)], strict=True)
        for usage in _usages(run, each)
    ]
    if is_judged:
        weighted.append((rollouts + JUDGE_CHECKS, weighted[-1][1]))
    prices = [usage.dollars for _, usage in weighted]
    return Forecast(
        sum(weight for weight, _ in weighted),
        sum(weight * (usage.input + usage.output) for weight, usage in weighted),
        None if None in prices else sum(w * (price or 0) for (w, _), price in zip(weighted, prices, strict=True)),
    )


def _design(task: str, n: int, options: Mapping[str, Any]) -> tuple[float, Sequence[float]]:
    """How many rollouts a task draws, and for each of the `n` decisions the share of them that redo it."""
    from_anywhere = [(place + 1) / n for place in range(n)]

    def given(name: str, default: int) -> int:
        return whole_number(name, default if options.get(name) is None else options[name])

    if task == "drift":
        return given("repeats", DRIFT_REPEATS) * n, from_anywhere
    if task == "shapley":
        orders = given("permutations", PERMUTATIONS) * n
        is_exact = 2**n <= orders - orders // n + 2
        return (min(2 * orders, given("repeats", COALITION_REPEATS) * 2**n) if is_exact else orders), [0.5] * n
    if task == "faithfulness":
        # The reasoning is held or masked, so only the answer is live.
        return 2 * given("repeats", FAITHFULNESS_REPEATS) * n, [*[0.0] * (n - 1), 1.0]
    if task == "experiment":
        return 2 * given("repetitions", 10), [1.0] * n
    if task == "guard":
        return GUARD_ROLLOUTS, [1.0] * n
    return (
        (REPAIR_ROLLOUTS, [fmean([share, 1]) for share in from_anywhere])
        if task == "repair"
        else (SEARCH_ROLLOUTS, from_anywhere)
    )


def _usages(run: Run, step: Step) -> list[Usage]:
    """The tokens of each of the step's model calls, with none cached, since a provider's cache is not promised."""
    found = []
    for call in own_model_calls(step):
        used = call_usage(run.tree.by_index[step.index].calls[step.calls.index(call)].entry)
        if not used.input:  # As in an imported run.
            request = call.request
            model = used.model or request["params"].get("model") or request["params"].get("model_name") or ""
            sizes = text_size(request) // BYTES_A_TOKEN, text_size(call.response) // BYTES_A_TOKEN
            used = Usage(str(model), used.provider, *sizes)
        found.append(Usage(used.model, used.provider, used.input, used.output))
    return found
