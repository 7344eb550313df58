"""The `replay_export` fixture. pytest loads this in every session, so it imports nothing else until it is used."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from langgraph_multiverse import Run

_KEYS = ("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GOOGLE", "GROQ", "MISTRAL", "DEEPSEEK", "XAI", "TAVILY")


@pytest.fixture
def replay_export(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> Callable[..., "Run"]:
    """`replay_export(graph, path)` replays an export against today's code, offline, and fails if anything differs.

    A relative path is taken from the test's folder. `langgraph_multiverse.adapters.regression.check` has the options.
    """
    from langgraph_multiverse.adapters.regression import Regression, check

    from langgraph_multiverse import MultiverseError

    # Clients refuse to be built without a key, though a replay never sends one.
    for name in (f"{provider}_API_KEY" for provider in _KEYS):
        if not os.environ.get(name):
            monkeypatch.setenv(name, "not-needed-in-a-replay")

    def replay(graph: Any, path: str | os.PathLike[str], **options: Any) -> "Run":
        beside = request.path.parent / path
        try:
            return check(graph, beside if beside.exists() or not os.path.exists(path) else path, **options)
        except (Regression, MultiverseError) as error:
            message = str(error)
        pytest.fail(message, pytrace=False)

    return replay
