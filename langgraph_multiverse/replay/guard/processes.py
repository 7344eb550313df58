"""Subprocesses. What one would touch cannot be known, so no allowlist permits it."""

import os

from langgraph_multiverse.replay.guard.gates import Describe, Patches, Wrapper, gate
from langgraph_multiverse.replay.guard.scope import Action


def _program(path: str | bytes | os.PathLike[str], *_: object) -> Action:
    return Action(f"a subprocess ({os.path.basename(os.fsdecode(path))})")


def any_subprocess(*_: object, **__: object) -> Action:
    """The action of starting a process whose program is not known."""
    return Action("a subprocess")


def _loop_wrappers(loop: str) -> dict[str, Wrapper]:
    return {
        f"{loop}.subprocess_exec": gate(lambda loop, protocol, program, *_, **__: _program(program)),
        f"{loop}.subprocess_shell": gate(any_subprocess),
    }


EVENTS: dict[str, Describe] = {
    "subprocess.Popen": lambda path, *_: _program(path) if path else any_subprocess(),
    "os.posix_spawn": _program,
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "os.forkpty", "os.spawn", "os.startfile"), any_subprocess),
}
PATCHES: Patches = {
    "asyncio.base_events": _loop_wrappers("BaseEventLoop"),
    "uvloop": _loop_wrappers("Loop"),
    "multiprocessing.process": {"BaseProcess.start": gate(any_subprocess)},
    "concurrent.futures.process": {"ProcessPoolExecutor.submit": gate(any_subprocess)},
}
