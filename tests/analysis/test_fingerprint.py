import functools
import re

import pytest

from langgraph_multiverse.analysis.rollouts.fingerprint import MAX_OBJECTS, fingerprint


class Checker:
    def __init__(self, expected):
        self.expected = expected

    def check(self, outputs):
        return outputs == self.expected


def with_global(expected):
    return eval("lambda outputs: outputs == EXPECTED", {"EXPECTED": expected, "__name__": __name__})


@pytest.mark.parametrize(
    "make",
    [
        lambda expected: lambda outputs: outputs == expected,
        lambda expected: lambda outputs, expected=expected: outputs == expected,
        lambda expected: functools.partial(max, {"answers": [expected]}),
        lambda expected: Checker(expected).check,
        lambda expected: re.compile(expected).search,
        lambda expected: eval(f"lambda outputs: outputs == {expected!r}"),
        with_global,
    ],
)
def test_a_function_is_the_same_until_what_it_expects_changes(make):
    assert fingerprint(make("120")) == fingerprint(make("120")) != fingerprint(make("480"))


def test_a_node_is_the_same_whatever_it_has_logged():
    log = []
    before = fingerprint(lambda state: log.append(state), mutable=False)
    log.append("called")
    assert fingerprint(lambda state: log.append(state), mutable=False) == before


def test_what_is_too_large_to_read_never_matches():
    answers = list(range(MAX_OBJECTS))
    assert fingerprint(answers) != fingerprint(answers)
