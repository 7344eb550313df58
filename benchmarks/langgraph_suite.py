"""LangGraph's own saver-backed tests, on its SQLite saver and on ours. They are downloaded when this runs.

python -m benchmarks.langgraph_suite [--savers stock sqlite postgres] [--folder DIR]

This module is also the pytest plugin that puts our saver in the place of theirs.
"""

import argparse
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

FIXTURES = ("sync_checkpointer", "async_checkpointer")
REQUIREMENTS = ("pytest-mock", "syrupy", "redis", "uvloop")


@contextmanager
def ours():
    import psycopg

    from langgraph_multiverse.saver import MultiverseSaver

    with tempfile.TemporaryDirectory() as folder:
        location = f"{folder}/runs.db"
        if url := os.environ.get("SUITE_POSTGRES"):
            with psycopg.connect(url) as connection:
                connection.execute(f"CREATE SCHEMA {(schema := f'test_{os.urandom(8).hex()}')}")
            location = f"{url}?options=-csearch_path%3D{schema}"
        with MultiverseSaver(location) as saver:
            yield saver
            assert saver.store.verify().problems == []


@asynccontextmanager
async def aours():
    with ours() as saver:
        yield saver


def pytest_collection_modifyitems(items):
    # The other variants point at servers.
    items[:] = [
        item
        for item in items
        if (chosen := [value for name, value in _parameters(item).items() if name in FIXTURES])
        and set(chosen) <= {"sqlite", "sqlite_aio"}
    ]
    if os.environ["SUITE_SAVER"] != "stock":
        conftest = sys.modules["tests.conftest"]
        conftest._checkpointer_sqlite, conftest._checkpointer_sqlite_aio = ours, aours


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def download(folder):
    """The source release of the installed LangGraph, with only its tests left, and what they need."""
    root = folder / f"langgraph-{version('langgraph')}"
    if not root.exists():
        pip = [sys.executable, "-m", "pip", "--quiet"]
        release = ["--no-binary", "langgraph", f"langgraph=={version('langgraph')}"]
        subprocess.run([*pip, "download", "--no-deps", "--dest", folder, *release], check=True)
        subprocess.run([*pip, "install", "--no-deps", "--target", folder / "lib", *REQUIREMENTS], check=True)
        with tarfile.open(next(folder.glob("langgraph-*.tar.gz"))) as archive:
            tests = [member for member in archive if member.name.startswith(f"{root.name}/tests/")]
            archive.extractall(folder, tests, filter="data")
    return root


def run(root, saver):
    """The outcome of each test, by name."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LANG")}
    paths = os.pathsep.join(map(str, [root, root.parent / "lib", Path(__file__).parent]))
    settings |= {"NO_DOCKER": "true", "SUITE_SAVER": saver, "PYTHONPATH": paths}
    if saver == "postgres":
        from tests.support.postgres import new_database

        settings["SUITE_POSTGRES"] = new_database()
    files = [file for file in root.glob("tests/test_*.py") if any(name in file.read_text() for name in FIXTURES)]
    report = root / f"{saver}.xml"
    options = ["-p", "langgraph_suite", "-p", "no:asyncio", "-q", "--tb=short", f"--junitxml={report}"]
    with open(root / f"{saver}.log", "w") as log:
        subprocess.run([sys.executable, "-m", "pytest", *options, *sorted(files)], cwd=root, env=settings, stdout=log)
    return {
        f"{case.get('classname')}.{case.get('name')}": next(
            (child.tag for child in case if child.tag in ("failure", "error", "skipped")), "passed"
        )
        for case in ElementTree.parse(report).iter("testcase")
    }


def main():
    savers = ["stock", "sqlite", "postgres"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--savers", nargs="+", choices=savers, default=savers)
    parser.add_argument("--folder", type=Path, help="keep the download and the logs here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        root = download((options.folder or Path(temporary)).resolve())
        for saver in options.savers:
            outcomes = run(root, saver)
            others = {name: outcome for name, outcome in outcomes.items() if outcome != "passed"}
            print(f"{saver}: {len(outcomes) - len(others)} of {len(outcomes)} passed", flush=True)
            for name, outcome in others.items():
                print(f"  {outcome}: {name}")


if __name__ == "__main__":
    main()
