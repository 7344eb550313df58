import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.past_limits import CASES

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.xdist_group("limits"),
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a process to a cap on its memory."),
]


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    command = [sys.executable, "-m", "tests.support.past_limits", tmp_path_factory.mktemp("limits")]
    one_thread = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.run(command, cwd=ROOT, env=one_thread, stdout=subprocess.PIPE, check=True).stdout
    return {(each["case"], each["past"]): each for each in map(json.loads, printed.splitlines())}


@pytest.mark.parametrize("past", ["just", "far"])
@pytest.mark.parametrize("case", CASES)
def test_input_past_a_limit_is_refused_briefly_under_a_cap_on_memory_and_time(case, past, refusals):
    refusal = refusals[case, past]
    assert "MultiverseError" in refusal["kinds"]
    assert CASES[case][0] in refusal["says"] and len(refusal["says"]) < 600


def test_the_docs_state_each_limit():
    docs = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [words for words, *_ in CASES.values() if words[0].isdigit() and words not in docs] == []
