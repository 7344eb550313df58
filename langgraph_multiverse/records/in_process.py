"""Functions and models stay in the process that gave them. Only their names are stored."""

from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import Runnable


@dataclass(frozen=True)
class InProcess:
    """Stands where a stored branch had a function or a model."""

    name: str


def is_in_process(value: Any) -> bool:
    return callable(value) or isinstance(value, Runnable | InProcess)


def to_stored(value: Any) -> dict[str, str]:
    if isinstance(value, InProcess):
        return {"$in_process": value.name}
    return {"$in_process": getattr(value, "__name__", type(value).__name__)}


def from_stored(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() == {"$in_process"}:
        return InProcess(str(value["$in_process"]))
    return value
