"""Advice inside a record, and in the store.

A record's JSON holds plain strings. What is stored has one more key, from which their advice is put back.
"""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer, WrapValidator

from langgraph_multiverse.advice import Advice, from_data

AdviceText = Annotated[
    str,
    WrapValidator(lambda text, validate: text if isinstance(text, Advice) else validate(text)),
    PlainSerializer(str, return_type=str),
]
"""A string field that keeps `Advice`, which pydantic would turn into a plain string."""

_KEY = "advice"
_FIELDS = ("summary", "needs", "need", "note")
_HOLDERS = ("attempts", "trials", "guards")
"""The fields that are `AdviceText`, and those that list records with such fields. No other text is touched."""


def with_advice(record: BaseModel, **options: Any) -> dict[str, Any]:
    """The record as JSON, to be stored. `options` are those of `model_dump`."""
    data = record.model_dump(mode="json", **options)
    found = {str(advice): advice.to_data() for advice in _advice_in(record)}
    return {**data, _KEY: [list(pair) for pair in found.items()]} if found else data


def restored(stored: dict[str, Any]) -> dict[str, Any]:
    """The record's JSON again, with `Advice` for the strings that were. Release 0.1.0 stored none."""
    data = dict(stored)
    try:
        known = {text: from_data(text, advice) for text, advice in data.pop(_KEY, ())}
    except (TypeError, ValueError):
        return data
    return _put_back(data, known) if known else data


def _advice_in(record: BaseModel) -> Iterator[Advice]:
    for name in (*_FIELDS, *_HOLDERS):
        value = getattr(record, name, None)
        for each in value if isinstance(value, tuple) else [value]:
            if isinstance(each, BaseModel):
                yield from _advice_in(each)
            elif isinstance(each, Advice) and (each.code or not all(isinstance(part, str) for part in each.parts)):
                yield each


def _put_back(value: object, known: dict[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _put_back(each, known) if key in (*_FIELDS, *_HOLDERS) else each for key, each in value.items()}
    if isinstance(value, list):
        return [_put_back(each, known) for each in value]
    return known.get(value, value) if isinstance(value, str) else value
