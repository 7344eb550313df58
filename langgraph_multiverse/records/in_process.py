"""Functions and models stay in the process that gave them. Only their names are stored."""

from dataclasses import dataclass

from langchain_core.runnables import Runnable


@dataclass(frozen=True)
class InProcess:
    """Stands where a stored branch had a function or a model."""

    name: str


def is_in_process(value: object) -> bool:
    """Whether a value is a function or a model, or stands for one."""
    return callable(value) or isinstance(value, Runnable | InProcess)


def to_stored(value: object) -> dict[str, str]:
    """The name under which a function or a model is stored."""
    if isinstance(value, InProcess):
        return {"$in_process": value.name}
    return {"$in_process": getattr(value, "__name__", type(value).__name__)}


def from_stored(value: object) -> object:
    """An `InProcess` for what `to_stored` gave, and any other value as it is."""
    if isinstance(value, dict) and value.keys() == {"$in_process"}:
        return InProcess(str(value["$in_process"]))
    return value
