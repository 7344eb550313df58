import numpy as np
import pytest
from langsmith.evaluation import EvaluationResult
from openevals.exact import exact_match, exact_match_async

from langgraph_multiverse import UsageError
from tests.support.worlds import Chain, Slip

RECORDED = {"notes": ["fine", "slip"]}


@pytest.fixture(scope="module")
def verdict():
    chain = Chain(Slip(2, 1)).record()
    return lambda verifier, **options: chain.mv.attribute(chain.run, verifier, budget=0, **options).verdict


class Judge:
    async def __call__(self, state):
        return state == RECORDED


@pytest.mark.parametrize(
    "verifier",
    [
        lambda state: state == RECORDED,
        lambda state, /, expected=RECORDED: state == expected,
        lambda *, inputs, outputs: (inputs, outputs) == ({"notes": []}, RECORDED),
        lambda calls: [call.response["content"] for call in calls] == RECORDED["notes"],
        lambda **given: given["outputs"] == RECORDED,
        lambda outputs: np.True_,
        lambda outputs: 0.5,
        lambda outputs: {"key": "right", "score": 1},
        lambda outputs: EvaluationResult(key="right", score=0.9),
        lambda outputs: {"results": [{"score": True}, {"score": 0.7}]},
        Judge(),
        exact_match,
        exact_match_async,
    ],
)
def test_every_shape_of_verifier_is_understood(verdict, verifier):
    assert verdict(verifier, reference_outputs=RECORDED) == "passing"


def test_a_score_below_the_threshold_fails(verdict):
    assert verdict(lambda outputs: 0.7, threshold=0.8) == "inconclusive"
    assert verdict(lambda outputs: [{"score": 1}, {"score": 0}]) == "inconclusive"
    assert verdict(exact_match, reference_outputs={"notes": []}) == "inconclusive"


@pytest.mark.parametrize(
    ("verifier", "message"),
    [
        (42, "is a function"),
        (lambda: True, "no argument"),
        (lambda run, example: True, "cannot fill run, example"),
        (lambda outputs, reference_outputs: True, "Pass reference_outputs="),
        (lambda outputs: None, "returned None"),
        (lambda outputs: "False", "returned 'False'"),
        (lambda outputs: 7, "returned 7"),
        (lambda outputs: float("nan"), "returned nan"),
        (lambda outputs: outputs["answer"], "raised KeyError"),
    ],
)
def test_a_verifier_that_cannot_work_is_refused(verdict, verifier, message):
    with pytest.raises(UsageError, match=message):
        verdict(verifier)
