import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "removed"),
    [
        ("retrieval", '- {"text": "Is on the Basic plan."}'),
        ("supervisor", "- Always add 20% tax on top."),
        ("deep_agent", "- Prefer the draft books."),
    ],
)
def test_an_example_goes_from_its_failure_to_a_saved_fix(name, removed, tmp_path):
    command = [sys.executable, EXAMPLES / f"{name}.py"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert [line for line in printed.splitlines() if line.startswith(("- ", "+ "))] == [removed]
    assert len([*tmp_path.glob("*.fix.yaml"), *tmp_path.glob("*.run.json")]) == 2
    if name == "supervisor":
        assert "Real payments: [600]" in printed


def test_the_support_desk_blames_the_step_that_cancelled_the_wrong_booking(tmp_path):
    command = [sys.executable, EXAMPLES / "support_desk.py"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert "Step 5 (model) lost the run" in printed
    assert "The real database is untouched." in printed
