import compileall
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_"))]:
    del os.environ[name]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_configure(config):
    # Dozens of tests start a Python, and under PYTHONDONTWRITEBYTECODE each would compile the whole package again.
    if not hasattr(config, "workerinput"):
        for folder in ("langgraph_multiverse", "adapters", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


def pytest_collection_finish():
    # With every library loaded, a full collection would stop a test for half a second.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Nothing may skip in CI: {report.longrepr}"
    return report
