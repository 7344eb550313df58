"""What a file may not decide: which tools and nodes run for real, and where a model request goes."""

import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from langgraph.pregel import Pregel

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.compat.stack import is_user_code
from langgraph_multiverse.errors import CorruptionError, MultiverseError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.in_process import InProcess, to_stored
from langgraph_multiverse.records.interventions import Intervention, ModelConfigPatch, PolicyOverride
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import plain

LOADED = "loaded"
"""The kind of the document that marks a loaded thread. It lists the destinations in its config."""

_LIVE = ("live_tools", "live_nodes")
# Providers have too many ways to name an address, a proxy or a remote tool for a list of those to be whole.
_SAMPLING = frozenset(
    {
        *("model", "model_name", "temperature", "top_p", "top_k", "seed", "n", "stop", "stop_sequences"),
        *("max_tokens", "max_completion_tokens", "max_output_tokens", "frequency_penalty", "presence_penalty"),
        *("reasoning", "reasoning_effort", "thinking", "verbosity", "logit_bias", "logprobs", "top_logprobs"),
        *("tool_choice", "parallel_tool_calls", "response_format", "timeout", "max_retries"),
    }
)
_DESTINATION = re.compile(
    r"(base|api|server|service).?ur[il]|api.?base|endpoint|proxy|provider|(^|[_-])host$", re.IGNORECASE
)


def safe_document(branch: Branch, *, trusted: bool) -> dict[str, Any]:
    """A branch's document without its live tools and nodes, and with only the names of its models."""
    return {
        **branch.model_dump(mode="json"),
        "policy": _policy(branch.policy.to_mapping(), trusted),
        "interventions": [_intervention(each, trusted) for each in branch.interventions],
    }


def _policy(fields: dict[str, Any], trusted: bool) -> dict[str, Any]:
    """A policy's fields without its live tools and nodes and, unless it is trusted, without its models."""
    kept = {name: value for name, value in fields.items() if not (name in _LIVE and value)}
    for role in () if trusted else ("simulator", "user"):
        if isinstance(model := kept.get(role), str) and model != "recorded":
            kept[role] = _withheld(model)
    return kept


def _intervention(intervention: Intervention, trusted: bool) -> dict[str, Any]:
    whole = intervention.to_mapping()
    head = {key: value for key, value in whole.items() if key not in ("value", "merge", "ops")}
    if isinstance(intervention, PolicyOverride):
        fields = _policy(intervention.policy.to_mapping(), trusted)
        return {**head, "merge" if fields else "value": fields}
    if isinstance(intervention, ModelConfigPatch) and not trusted and (risky := _risky(intervention)):
        return {**head, "value": _withheld(risky)}
    return whole


def _risky(patch: ModelConfigPatch) -> str:
    """The model or the settings that could send a request elsewhere, if the patch has any."""
    if isinstance(patch.value, InProcess):
        return ""
    if patch.ops:
        pointers = [op.get(end, "") for op in patch.ops for end in ("path", "from") if end == "path" or end in op]
        names = [pointer[1:].partition("/")[0] for pointer in pointers]
    elif isinstance(settings := patch.merge or patch.value, dict):
        names = list(settings)
    else:
        return f"the model {settings!r:.100}"
    others = [repr(name) for name in names if name not in _SAMPLING]
    return f"the setting {', '.join(others):.100}" if others else ""


def _withheld(name: str) -> dict[str, str]:
    """What takes a model's place, so that a replay asks the user to give it again."""
    return to_stored(InProcess(f"{name} from an export that was not loaded with trusted=True"))


def destinations(settings: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """The `configurable` values of a turn that name a provider or an address, as a configurable model reads them."""
    for key, value in settings.items():
        is_model = isinstance(value, str) and "model" in str(key).lower() and ":" in value
        holds_one = isinstance(value, Mapping) and any(destinations(value))
        if is_model or holds_one or (value and _DESTINATION.search(str(key))):
            yield str(key), plain(value)


@contextmanager
def blaming_the_file(history: History, run: Run) -> Iterator[None]:
    """Raise an unexpected error in the replay of a loaded run as a `CorruptionError`.

    Loading checks the form of what a file holds, but only a replay finds whether it all fits together.
    """
    try:
        yield
    except MultiverseError:
        raise
    except Exception as error:
        is_users = any(is_user_code(frame) for frame, _ in traceback.walk_tb(error.__traceback__))
        marks = (history.store.document(LOADED, thread) for thread in history.ancestry(run.thread_id))
        if is_users or all(mark is None for mark in marks):
            raise
        raise CorruptionError(
            f"Run {run.thread_id!r} came from a file, and its record cannot be replayed ({error!r:.200}). "
            "The file may have been edited: export the run again."
        ) from error


def require_given(
    history: History, run: Run, policy: ReplayPolicy, bindings: Sequence[BoundIntervention], graph: Pregel[Any]
) -> None:
    """Refuse live calls for a loaded run whose config names a destination that the user has not confirmed.

    A replay that makes no live call takes the config as it is.
    """
    overrides = (
        binding.intervention.policy for binding in bindings if isinstance(binding.intervention, PolicyOverride)
    )
    if all(p.models == "recorded" and not (p.live_tools or p.live_nodes) for p in (policy, *overrides)):
        return
    if "destinations" not in run.tree.notes:
        marks = (history.store.document(LOADED, thread) for thread in history.ancestry(run.thread_id))
        run.tree.notes["destinations"] = [pair for mark in marks for pair in mark or ()]
    given = (graph.config or {}).get("configurable", {})
    for key, value in run.tree.notes["destinations"]:
        if plain(given.get(key)) != value:
            del run.tree.notes["destinations"]
            raise UsageError(
                f"Run {run.thread_id!r} came from a file, and its config has {key!r}: {value!r:.200}, where a live "
                "call could be sent. If that is what you want, load the file with "
                + way_out("trusted")
                + ", or give the value "
                "again: Multiverse(graph.with_config(configurable={...}))."
            )
