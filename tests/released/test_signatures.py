"""A call that worked with a released version still binds in the same way."""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import langgraph_multiverse

RELEASED = json.loads((Path(__file__).parent / "0.1.0" / "signatures.json").read_text())


def test_every_released_name_is_still_public():
    assert set(RELEASED["names"]) <= set(langgraph_multiverse.__all__)


@pytest.mark.parametrize("method", sorted(RELEASED.keys() - {"names"}))
def test_a_released_method_only_gains_optional_parameters(method):
    parameters = inspect.signature(attrgetter(method)(langgraph_multiverse)).parameters.values()
    today = {str(each.replace(annotation=each.empty)): each for each in parameters if each.name != "self"}
    released = RELEASED[method]
    assert [spelled for spelled in today if spelled in released] == released
    for position, (spelled, parameter) in enumerate(today.items()):
        if spelled not in released:
            assert parameter.default is not parameter.empty
            assert parameter.kind is parameter.KEYWORD_ONLY or position >= len(released)
