"""Putting a repair to work: as a fix file, a regression test or preference pairs."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.exports import bundle
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.files import write_bytes
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.withheld import read_runs
from langgraph_multiverse.repair.fix_file import FixFile, is_request_edit
from langgraph_multiverse.repair.preferences import pairs
from langgraph_multiverse.values.hashing import plain
from langgraph_multiverse.values.withholding import Withholder

_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.\w+)*:[^\W\d]\w*")
_HEADING = "# A regression test, exported from a repair. It makes no live call.\n"
_UNTIL_SHIPPED = "It fails until the agent has this fix, in its own code or through FixMiddleware:"
_WITH_THE_FIX = "It holds that the agent still does what it did once this was corrected:"
_MIDDLEWARE = """\
from langgraph_multiverse.adapters.middleware import FixMiddleware

middleware = [FixMiddleware({file!r})]  # Last in create_agent(model, tools, middleware=middleware)"""
_OWN_NODE = """\
from langgraph_multiverse import FixFile, ModelRequest

request = FixFile.read({file!r}).apply(ModelRequest(messages, tools))  # In the node, before it calls its model"""
_REPLAYED = """\
# This fix cannot be applied to live requests.{remedy}
from langgraph_multiverse import FixFile

fixed = mv.replay(mv.fork({run!r}, FixFile.read({file!r}).interventions))"""


def save_fix(history: History, fix: Repair, path: Path) -> Path:
    """Write a repair's fix as a YAML or JSON file, which `FixFile.read` loads."""
    file = FixFile.of(history.base_of(_branch(fix)), fix.interventions, Withholder()(str(fix.summary)))
    _check_suffix(path, ".yaml", ".yml", ".json")
    return _write(path, f"{file.model_dump_json(indent=2)}\n" if path.suffix.lower() == ".json" else file.to_yaml())


def export_test(history: History, fix: Repair, path: Path, graph: str, verifier: str | None, reference: object) -> Path:
    """Write a pytest file that replays the fixed run, and beside it the export that it reads.

    `graph` and `verifier` are import paths, as `module:name`.
    """
    branch, passing = _branch(fix), _passing(fix)
    _check_suffix(path, ".py")
    for name, given in {"graph": graph, **({} if verifier is None else {"verifier": verifier})}.items():
        if not isinstance(given, str) or not _IMPORT_PATH.fullmatch(given):
            raise UsageError(
                f"{name}= says where the test imports it from, as 'my_app.agent:{name}'; not {given!r:.80}."
            )
    if path.is_file() and not path.read_bytes().startswith(_HEADING.strip().encode()):
        raise UsageError(f"{path} exists, and is not an exported test. Name another file.")
    if history.run(passing).status == "stopped":
        verifier = reference = None  # It ends at the one decision that was tested. To repeat that is the whole check.
    record = bundle.write(history, history.base_of(branch), path.with_suffix(".run.json"))
    shippable = all(map(is_request_edit, fix.interventions))
    arguments = [repr(graph), repr(record.name), f"replay={passing!r}", *(["fixed=True"] if shippable else [])]
    arguments += ["verifier=verifier"] if verifier else []
    arguments += [] if reference is None else [f"reference_outputs={plain(reference)!r}"]
    withhold = read_runs(Withholder(), history.base_of(branch))
    remarks = [_UNTIL_SHIPPED if shippable else _WITH_THE_FIX, *withhold(fix.diff).splitlines()]
    lines = [f"# {''.join(c if c.isprintable() else ' ' for c in remark)}" for remark in remarks]
    lines += ["", "from {} import {} as verifier".format(*verifier.split(":"))] if verifier else []
    lines += ["", "", f"def test_the_repair_{fix.id}_holds(replay_export):", "    replay_export("]
    lines += [*(f"        {argument}," for argument in arguments), "    )", ""]
    return _write(path, _HEADING + "\n".join(lines))


def snippet(fix: Repair, file: str = "fix.yaml") -> str:
    """The Python that puts the fix file to work: in live traffic if it can be, and else in a replay."""
    if not all(is_request_edit(each) and each.target.role != "user" for each in fix.interventions):
        remedies = dict.fromkeys(kind_of(each).at_the_source for each in fix.interventions if fix.scope == "agent")
        return _REPLAYED.format(file=file, run=fix.thread_id, remedy="".join(f" {each}" for each in remedies if each))
    is_agent_s = all(each.target.node in (None, "model") for each in fix.interventions)
    return (_MIDDLEWARE if is_agent_s else _OWN_NODE).format(file=file)


def export_preferences(history: History, fixes: Iterable[Repair], path: Path) -> int:
    """Write a line of JSON for each pair of responses that the repairs give. Returns how many there are."""
    _check_suffix(path, ".jsonl")
    runs = [(history.base_of(_branch(fix)), history.run(_passing(fix))) for fix in fixes]
    rows = [row for pair in runs for row in read_runs(Withholder(), *pair)(list(pairs(*pair)))]
    _write(path, "".join(f"{json.dumps(row)}\n" for row in rows))
    return len(rows)


def _branch(fix: Repair) -> Branch:
    if not isinstance(fix, Repair):
        raise UsageError("Expected what " + way_out("repair") + f" returned, and got {type(fix).__name__}.")
    if fix.branch is None:
        raise UsageError(f"The repair of {fix.thread_id!r} is {fix.verdict}, so it has no fix to ship. " + fix.summary)
    return fix.branch


def _passing(fix: Repair) -> str:
    """The thread id of the repair's passing replay. It raises if none was stored."""
    if fix.passing_thread_id is None:
        raise UsageError("The budget ran out before a passing replay was stored. Run the repair again.")
    return fix.passing_thread_id


def _check_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise UsageError(f"Name a file that ends in {' or '.join(suffixes)}, not {str(path)!r}.")


def _write(path: Path, text: str) -> Path:
    return write_bytes(path, text.encode(errors="backslashreplace"))
