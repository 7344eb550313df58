"""Dollars in a form's preflight, on a job's page and in its result, and the limit on them."""

import pytest

from langgraph_multiverse import Budget
from langgraph_multiverse.render.formats import money
from tests.analysis.test_money import CALL, billed, never, recorded
from tests.console.test_actions import finished
from tests.console.test_views import text_of

DRIFT = {"id": "t", "task": "drift", "budget": 1_000, "dollars": ""}
"""Twelve rollouts of one call, as the form sends it."""


def test_the_preflight_the_job_and_the_result_show_dollars(serve):
    mv, model = recorded(billed())
    console = serve(mv, verifier=never)
    uncached = 12 * (10_000 * 2.5 + 100 * 10) / 1e6
    assert f"12 live calls and {money(uncached)}" in text_of(console.client.post("/api/preflight", json=DRIFT))
    assert model.live_calls == 1
    job = finished(console, console.client.post("/api/analyse", json=DRIFT))
    assert f"{money(12 * CALL)} of at most $5.00" in text_of(console.client.get(f"/job?id={job.id}"))
    assert money(12 * CALL) in text_of(console.client.get(job.destination))


def test_a_model_with_no_price_shows_no_dollars_and_is_not_stopped(serve):
    console = serve(recorded(billed("home-made", "nobody"))[0], verifier=never)
    assert "no known price" in text_of(console.client.post("/api/preflight", json=DRIFT))
    job = finished(console, console.client.post("/api/analyse", json=DRIFT))
    assert job.progress.cost.model_calls == 12 and "$" not in text_of(console.client.get(f"/job?id={job.id}"))


@pytest.mark.parametrize(
    ("options", "typed", "most", "hint"),
    [
        ({}, "", 5, "$5.00 where"),
        ({}, "8", 8, "$5.00 where"),
        ({"budget": Budget(dollars=3)}, "", 3, "$3.00 where"),
        ({"budget": 500}, "", None, "not limited"),
    ],
)
def test_a_job_has_the_default_cap_unless_the_form_or_the_console_has_another_budget(serve, options, typed, most, hint):
    console = serve(recorded(billed(scale=30, cache_read=0))[0], verifier=never, **options)  # 75 cents a call.
    assert hint in text_of(console.client.get("/start?id=t&task=drift"))
    spent = finished(console, console.client.post("/api/analyse", json=DRIFT | {"dollars": typed})).progress.cost
    assert spent.model_calls == 12 if most is None else most - 2 < spent.dollars <= most


@pytest.mark.parametrize("typed", ["-1", "many", "inf"])
def test_dollars_that_are_no_amount_are_refused(serve, typed):
    client = serve(recorded(billed())[0], verifier=never).client
    assert "dollars" in client.post("/api/analyse", json=DRIFT | {"dollars": typed}).json()["error"]
