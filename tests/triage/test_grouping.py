import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import hypergeom

from langgraph_multiverse.triage.grouping import fisher_exact

SOME_OF = st.integers(0, 3_000).flatmap(lambda runs: st.tuples(st.integers(0, runs), st.just(runs)))


@settings(deadline=None, derandomize=True)
@given(SOME_OF.filter(lambda pair: pair[1]), SOME_OF)
def test_the_chance_of_a_symptom_is_that_of_scipy(in_failed, in_passed):
    (failing, failed), (passing, passed) = in_failed, in_passed
    expected = hypergeom.sf(failing - 1, failed + passed, failing + passing, failed)
    assert fisher_exact(failing, failed, passing, passed) == pytest.approx(expected, rel=1e-6)
