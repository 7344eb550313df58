"""Reading the YAML and JSON files that people write: experiments, interventions and fixes."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.alias_generators import to_snake

from langgraph_multiverse.advice import advice_of, joined
from langgraph_multiverse.errors import LimitError, MultiverseError, SpecError
from langgraph_multiverse.records.base import MAX_NESTING, nearest
from langgraph_multiverse.records.changes import printable
from langgraph_multiverse.records.interventions import Intervention, parse_intervention

T = TypeVar("T")
Place = Sequence[str | int]

MAX_BYTES = 4 * 2**20
MAX_ITEMS = 200_000
"""Keys and values. An alias counts as all that it stands for, here and against `MAX_BYTES`."""

_TAG = "tag:yaml.org,2002:"
_Fast: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Fast):  # type: ignore[misc]
    """YAML 1.2's plain values: `no`, `12:30`, `007` and `2024-05-20` stay text, as a tool's argument must."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _name, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]*)",
    "float": r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE]([-+][0-9]+|[0-9]{1,2}))?",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)
_PLAIN_TAGS = {None, "!", *(_TAG + name for name in ("null", "bool", "int", "float", "str", "seq", "map"))}


@dataclass(frozen=True)
class SpecFile:
    """A file's plain data, and the means to say where in the file something is wrong."""

    data: Any
    name: str = "spec"
    root: yaml.Node | None = None

    def error(self, message: str, *place: str | int) -> SpecError:
        """An error that names the file, the line and the key.

        `place` is the keys and positions that lead to the fault. Keys may be spelled in snake_case.
        """
        line, path, node = self.root.start_mark.line if self.root else None, "", self.root
        for position, part in enumerate(place):
            if found := _child(node, part):
                part, line, node = found
            elif node and (position < len(place) - 1 or not isinstance(node, yaml.MappingNode) or type(part) is int):
                continue  # The file has a shorthand here.
            path += f"[{part}]" if isinstance(part, int) else f".{part}"
        where = self.name if line is None else f"{self.name}:{line + 1}"
        return SpecError(joined(": ", filter(None, (where, printable(path.removeprefix(".")), message))))

    def at(self, *place: str | int) -> Any:
        """The data that these keys and positions lead to."""
        data = self.data
        for part in place:
            data = data[part]
        return data

    def parse(self, read: type[T] | Callable[[Any], T], *place: str | int) -> T:
        """The data at a place, as a pydantic model or as a function reads it. Its errors get their file and line."""
        model = read if isinstance(read, type) and issubclass(read, BaseModel) else None
        try:
            return (model.model_validate if model else read)(self.at(*place))  # type: ignore[call-arg, return-value]
        except ValidationError as error:
            raise self._invalid(error, place, model) from None
        except MultiverseError as error:
            raise self.error(advice_of(error), *place, *_place_within(error)) from None

    def _invalid(self, error: ValidationError, place: Place, model: type[BaseModel] | None) -> SpecError:
        problems = []
        for problem in error.errors()[:10]:
            where, message = problem["loc"], problem["msg"].removeprefix("Value error, ")
            cause = problem.get("ctx", {}).get("error")
            if not where and isinstance(inner := getattr(cause, "__context__", None), ValidationError):
                return self._invalid(inner, place, model)
            if problem["type"] == "too_short" and len(error.errors()) > 1:
                continue  # Its items were refused, which is told already.
            where = (*where, *_place_within(cause))
            if problem["type"] == "extra_forbidden":
                message = f"unknown key. {nearest(str(where[-1]), _keys(model, where[:-1]))}"
            elif problem["type"] == "model_type":
                message = "expected a mapping of keys to values."
            problems.append(str(self.error(message, *place, *where)))
        return SpecError("\n".join(problems))


def _place_within(error: BaseException | None) -> Place:
    """Our records turn a validation error into one of their own, which still knows the key at fault."""
    inner = getattr(error, "__context__", None)
    return inner.errors()[0]["loc"] if isinstance(inner, ValidationError) else ()


def _child(node: yaml.Node | None, part: str | int) -> tuple[str | int, int, yaml.Node] | None:
    """The key as the file spells it, its line and its value."""
    if isinstance(node, yaml.SequenceNode) and isinstance(part, int) and part < len(node.value):
        return part, node.value[part].start_mark.line, node.value[part]
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    found = (
        (key.value, key.start_mark.line, value) for key, value in pairs if part in (key.value, to_snake(key.value))
    )
    return next(found, None)


def _keys(model: Any, place: Place) -> list[str]:
    """The fields of the model that stands at a place within another."""
    for part in place:
        if model and isinstance(part, str) and part in model.model_fields:
            model = next(_models_in(model.model_fields[part].annotation), None)
    return list(model.model_fields) if model else []


def _models_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in getattr(annotation, "__args__", ()):
        yield from _models_in(argument)


def read_spec(path: str | os.PathLike[str]) -> SpecFile:
    """Read a YAML or JSON file, within the limits of size and nesting."""
    try:
        with Path(path).open("rb") as file:
            return parse_spec(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        raise SpecError(f"{path}: {error.strerror}. Name a YAML or JSON file.") from None


def parse_spec(text: str | bytes, name: str = "spec") -> SpecFile:
    """`read_spec` for text that is at hand. `name` stands for the file in errors."""
    if len(text) > MAX_BYTES:
        raise LimitError(f"{name}: a spec may take {MAX_BYTES >> 20} MiB, and this is larger. Split it.")
    try:
        text = text.decode("utf-8-sig") if isinstance(text, bytes) else text.removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{name}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    try:
        return _parse_yaml(_json_as_yaml(text), name)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{name}:{mark.line + 1}:{mark.column + 1}" if mark else name
        if "maximum nesting depth" in str(error.problem):  # The parser looks ahead, and has a limit of its own.
            raise _too_deep(where) from None
        written = "".join(text.splitlines()[mark.line : mark.line + 1]) if mark else ""
        # Spelled out, a tab or a no-break space is plain to see.
        shown = f"\n  {printable(written[:200])}" if written.strip() else ""
        raise SpecError(f"{where}: {', '.join(filter(None, (error.context, error.problem)))}.{shown}") from None
    except SpecError:
        raise
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise SpecError(f"{name}: this is not valid YAML or JSON: {printable(str(error)):.200}") from None


def _json_as_yaml(text: str) -> str:
    """JSON is YAML, but for tabs and its escapes of characters such as emoji. Lines stay where they are."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return text

    def respell(string: re.Match[str]) -> str:
        value: str = json.loads(string[0])
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'

    return re.sub(r'"(?:[^"\\]++|\\.)*+"', respell, text).replace("\t", " ")


def _parse_yaml(text: str, name: str) -> SpecFile:
    _check_limits(text, name)
    loader = _Loader(text)
    root = loader.get_single_node()
    if root is None:
        raise SpecError(f"{name}: the file is empty.")
    _check_keys(root, name)
    return SpecFile(loader.construct_document(root), name, root)


def _check_limits(text: str, name: str) -> None:
    """Refuse tags, and what is too large or too deep, from the parser's events and before anything is built."""
    items = size = 0
    opened: list[list[Any]] = []  # Each open collection's anchor, the totals before it, and its height so far.
    anchors: dict[str | None, tuple[int, int, int]] = {}
    events: Iterator[Any] = yaml.parse(text, _Loader)
    for event in events:
        where = f"{name}:{event.start_mark.line + 1}"
        if getattr(event, "tag", None) not in _PLAIN_TAGS:
            raise SpecError(f"{where}: a spec holds plain data only, so remove the tag {event.tag!r}.")
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append([event.anchor, items, size, 0])
            items += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, items_before, size_before, below = opened.pop()
            anchors[anchor] = items - items_before, size - size_before, (height := below + 1)
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1, len(event.value), 0
            items, size = items + 1, size + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise SpecError(f"{where}: the alias *{event.anchor} has no anchor that ends before it.")
            more_items, more_size, height = anchors[event.anchor]
            items, size = items + more_items, size + more_size
        if opened:
            opened[-1][3] = max(opened[-1][3], height)
        if len(opened) + height > MAX_NESTING:
            raise _too_deep(where)
        if items > MAX_ITEMS or size > MAX_BYTES:
            raise LimitError(
                f"{where}: with its aliases spelled out, a spec may hold {MAX_ITEMS:,} keys and values "
                f"and take {MAX_BYTES >> 20} MiB. This one is larger."
            )


def _too_deep(where: str) -> LimitError:
    return LimitError(f"{where}: a spec may be nested {MAX_NESTING} levels deep, and this is deeper.")


def _check_keys(node: yaml.Node, name: str) -> None:
    """Refuse a key that is given twice. YAML's own reading of a repeated key is to drop the first without a word."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, name)
    lines: dict[str, int] = {}
    for key, value in node.value if isinstance(node, yaml.MappingNode) else ():
        line = key.start_mark.line + 1
        if not isinstance(key, yaml.ScalarNode):
            raise SpecError(f"{name}:{line}: a key must be text. Put quotes around it.")
        if key.value in lines:
            raise SpecError(f"{name}:{line}: {key.value!r} is given twice, first on line {lines[key.value]}. Keep one.")
        lines[key.value] = line
        _check_keys(value, name)


def read_interventions(given: str | os.PathLike[str] | SpecFile) -> tuple[Intervention, ...]:
    """The interventions of a file that holds one, a list, or a mapping with `interventions`, as a fix file does."""
    spec = given if isinstance(given, SpecFile) else read_spec(given)
    keys = [key for key in spec.data if str(key).lower() == "interventions"] if isinstance(spec.data, dict) else []
    listed = spec.at(*keys[:1])
    places = [(*keys[:1], position) for position in range(len(listed))] if isinstance(listed, list) else [keys[:1]]
    return tuple(spec.parse(parse_intervention, *place) for place in places)
