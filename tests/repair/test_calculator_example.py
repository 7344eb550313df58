import random
import re

from examples.calculator import calculator, run_study
from tests.support.models import ScriptedModel, call


def test_the_study_repairs_failures_and_goes_on_from_its_folder(tmp_path, capsys):
    rng = random.Random(3)

    def script(request):
        if request.results:
            return f"It is {request.results[-1]}."
        return call("calculator", expression=rng.choice("+-*").join(re.findall(r"\d+", request.last.text)))

    model = ScriptedModel(script)
    [row] = run_study(model, tmp_path, 1, scope="run", concurrency=1)
    assert (row["verdict"], row["retried"]) == ("fixed", True)
    assert all(row["replays"])
    assert "repair     1 of 1" in capsys.readouterr().out
    model.requests.clear()
    assert run_study(model, tmp_path, 1) == [row]
    assert model.live_calls == 0


def test_the_calculator_does_arithmetic_only():
    assert [calculator.invoke(text) for text in ("2 * (3 + 4)", "1 / 0", "print(1)")] == ["14", "error", "error"]
