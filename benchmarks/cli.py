"""How long the command line takes to give help, to read a run and to run the demo: `python -m benchmarks.cli`."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

COMMANDS = {"--help": 15, "repair --help": 15, "runs": 7, "show ticket-3": 7, "demo --json": 5}


def timed(*arguments: str) -> tuple[float, float, str]:
    """Wall and CPU seconds of one command in an empty folder, and what it printed."""
    with tempfile.TemporaryDirectory() as folder:
        cpu, wall = _children_cpu(), time.perf_counter()
        command = [sys.executable, "-m", "langgraph_multiverse", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        return time.perf_counter() - wall, _children_cpu() - cpu, done.stdout


def _children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    print("| Command | Median wall time | Median CPU time |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        timed("demo", "--db", db := f"{folder}/runs.db")
        os.environ["MULTIVERSE_DB"] = db
        for command, repeats in COMMANDS.items():
            walls, cpus, printed = zip(*(timed(*command.split()) for _ in range(repeats)), strict=True)
            print(f"| `multiverse {command}` | {statistics.median(walls):.2f} s | {statistics.median(cpus):.2f} s |")
    for told in map(json.loads, printed):
        print(told["attribution"]["verdict"], told["repair"]["verdict"], told["cost"], told["real_refunds"])


if __name__ == "__main__":
    main()
