"""From the text of options to values: JSON, interventions, policies, models and analysis options."""

import json
import os
import re
import sys
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from langgraph_multiverse.cli.options import AnalysisFlags, FilterFlags, PolicyFlags, VerifierFlags
from langgraph_multiverse.cli.user_code import REFERENCE, imported, is_users_own, users_code
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.finding import Query
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.base import Spec, nearest
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.spec_file import parse_spec, read_interventions, read_spec
from langgraph_multiverse.records.validation import Case
from langgraph_multiverse.render.formats import file_stem

if TYPE_CHECKING:
    from langchain_core.language_models import BaseChatModel

_UNITS = {"s": "seconds", "min": "minutes", "h": "hours", "d": "days", "w": "weeks"}


def value(text: str, flag: str) -> Any:
    """`@file`, JSON, or else the text itself."""
    if text.startswith("@"):
        return read_spec(Path(text[1:]).expanduser()).data
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[", '"')):
            raise UsageError(f"{flag} starts like JSON, but is none: {error}. For text, use a JSON string.") from None
        return text


def value_or_object(text: str, flag: str) -> Any:
    """The object that a `module:attribute` names, or else as `value`."""
    return imported(text, flag) if REFERENCE.fullmatch(text) and text[0] not in '@"' else value(text, flag)


def function(text: str, flag: str) -> Callable[..., Any]:
    """The function that a reference names."""
    found: object = imported(text, flag)
    if not callable(found):
        raise UsageError(f"{flag} takes a function, and {text} is {type(found).__name__}.")
    return found


def model(text: str, flag: str) -> Any:
    """A chat model by its `provider:name`, or the object that a reference into the user's own code names."""
    if not is_users_own(text):
        return chat_model(text)
    if isinstance(found := imported(text, flag), str):
        raise UsageError(f"{flag} takes a chat model, and {text} is text.")
    return found


def chat_model(name: str) -> "BaseChatModel":
    """The chat model of a `provider:name`."""
    from langgraph_multiverse.replay import assistant

    with users_code(f"Setting up the model {name}"):
        return assistant.chat_model(name)


def stored_model(text: str, flag: str) -> Any:
    """A model that is checked now. A provider's name stays a name, which a branch can store and a model it cannot."""
    if not hasattr(found := model(text, flag), "invoke"):
        raise UsageError(f"{flag} takes a chat model, and {text} is {type(found).__name__}.")
    return found if is_users_own(text) else text


def _user(text: str) -> Any:
    if text.strip().lower() == "recorded":
        return "recorded"
    return imported(text, "--user") if is_users_own(text) else stored_model(text, "--user")


def interventions(given: list[str] | None) -> list[Intervention]:
    """The interventions that the arguments give. Each is inline JSON, a file, or `-` for standard input."""
    found: list[Intervention] = []
    for text in given or ():
        if text == "-":
            spec = parse_spec(sys.stdin.read(), "standard input")
        elif text.lstrip().startswith(("{", "[")) and not os.path.isfile(text):
            spec = parse_spec(text, "the argument")
        else:
            spec = read_spec(Path(text.removeprefix("@")).expanduser())
        found += read_interventions(spec)
    return found


class _WrittenCase(Spec):
    name: str
    inputs: Any
    reference_outputs: Any = None


def cases(path: Path | None) -> list[Case]:
    """The cases in the file of `--cases`."""
    if path is None:
        return []
    spec = read_spec(path.expanduser())
    if not isinstance(spec.data, list):
        raise spec.error("expected a list of cases, each with a name and its inputs.")
    return [Case(**dict(spec.parse(_WrittenCase, position))) for position in range(len(spec.data))]


def policy(flags: PolicyFlags, standing: ReplayPolicy | None = None) -> ReplayPolicy:
    """The policy that the flags state.

    Names and stubs add to the standing ones: dropping a stub could let its tool run.
    """
    standing = standing or ReplayPolicy()
    stated = {name: given for name, given in vars(flags).items() if given is not None}
    for name in {"live_tools", "pure_tools", "live_nodes"} & stated.keys():
        stated[name] = tuple(dict.fromkeys([*getattr(standing, name), *stated[name]]))
    if flags.stubs or flags.live_tools:
        # A stub comes before a live call, so asking for the real tool takes the standing stub away.
        kept = {name: stub for name, stub in standing.stubs.items() if name not in (flags.live_tools or ())}
        if flags.stubs or kept.keys() != standing.stubs.keys():
            stated["stubs"] = kept | dict(map(_stub, flags.stubs or ()))
    if flags.simulator:
        is_assistant = flags.simulator.strip().lower() == "assistant"
        stated["simulator"] = is_assistant or stored_model(flags.simulator, "--simulator")
    if flags.sandbox:
        stated["sandbox"] = function(flags.sandbox, "--sandbox")
    if flags.user:
        stated["user"] = _user(flags.user)
    if flags.human:
        stated["human"] = function(flags.human, "--human")
    return ReplayPolicy(**stated)


def _stub(text: str) -> tuple[str, Any]:
    name, result = _pair(text, "--stub", "TOOL=RESULT, such as refund=ok or refund=stubs:refund")
    return name, value_or_object(result, f"--stub {name}")


def _pair(text: str, flag: str, form: str) -> tuple[str, str]:
    name, equals, given = text.partition("=")
    if not (name.strip() and equals):
        raise UsageError(f"{flag} takes {form}, not {text!r}.")
    return name.strip(), given


def verifier(judge: VerifierFlags) -> Callable[..., Any] | str:
    """What `--verifier` gives: a function, or a sentence, which is several words that are no path to one."""
    if not (text := (judge.verifier or "").strip()):
        raise UsageError(
            "This command needs to know whether a run passed. Give --verifier module:function, or a sentence "
            "and --assistant, or set MULTIVERSE_VERIFIER."
        )
    return text if " " in text and not REFERENCE.fullmatch(text) else function(text, "--verifier")


def reference(text: str | None) -> Any:
    """The value of `--reference`."""
    return None if text is None else value(text, "--reference")


def judging(judge: VerifierFlags) -> dict[str, Any]:
    """The options of a verifier that were given: its reference and its threshold."""
    return stated(reference_outputs=reference(judge.reference), threshold=judge.threshold)


def analysis_options(given: AnalysisFlags, standing: ReplayPolicy) -> dict[str, Any]:
    """The options that every analysis takes."""
    flags = given.spending
    limits = flags.budget, flags.budget_tokens, flags.budget_seconds, flags.budget_dollars
    return judging(given.judge) | stated(
        policy=policy(given.policy, standing),
        budget=None if set(limits) == {None} else Budget(*limits),
        concurrency=flags.concurrency,
        seed=flags.seed,
        reuse=False if flags.fresh else None,
        trace=flags.trace or None,
    )


def stated(**options: object) -> dict[str, Any]:
    """The options that are not None, so that the others keep their defaults."""
    return {name: given for name, given in options.items() if given is not None}


def query(flags: FilterFlags) -> Query:
    """The search that the filters spell."""
    metadata = dict(_pair(text, "--metadata", "KEY=VALUE, such as tenant=acme") for text in flags.metadata or ())
    since = _moment(flags.since) if flags.since else None
    return Query(flags.search, flags.status, flags.error, flags.tool, flags.label, since, metadata or None)


def _moment(text: str) -> datetime | timedelta:
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        return age(text, "--since takes a date such as 2027-01-31, or")


def age(text: str, takes: str = "--older-than takes") -> timedelta:
    """A length of time such as `30d`.

    `m` is refused: read as minutes by one who meant months, it would delete nearly everything.
    """
    found = re.fullmatch(r"(\d{1,8}(?:\.\d+)?)\s*([a-z]+)", text.strip().lower())
    for short, unit in _UNITS.items():
        if found and found[2] in (short, unit, unit[:-1]):
            return timedelta(**{unit: float(found[1])})
    raise UsageError(f"{takes} a number and a unit ({', '.join(_UNITS)}), such as 30d, not {text!r}.")


def one_of(text: str, known: Sequence[str], flag: str) -> Any:
    """The known word that the text spells, in any case."""
    if (word := text.strip().lower().replace("-", "_")) not in known:
        raise UsageError(f"{flag} cannot be {text!r}. {nearest(word, known)}")
    return word


def output_path(given: Path | None, thread_id: str, suffix: str) -> Path:
    """The file to write. In a folder, or by default, it is named after the run."""
    path = (given or Path()).expanduser()
    return path / (file_stem(thread_id) + suffix) if path.is_dir() else path
