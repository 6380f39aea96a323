"""Convert typed values to JSON and back. Only the disk and `--json` do so.

Reading checks a value against its type's annotations, since a capture may be damaged or foreign.
Each annotation is turned once into a reader, a function of the value and its key: `list[int]` gives
one that demands a list, and hands each item to the reader for `int`.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

Json = dict[str, Any]
T = TypeVar("T")
_Reader = Callable[[Any, str], Any]

# Field metadata: the key is left out of the JSON always, or while its value is None.
INTERNAL = {"json": "never"}
ONLY_IF_SET = {"json": "if-set"}
_NON_FINITE = ("nan", "inf", "-inf")


def spelled(value: float) -> float | str:
    """Return a number for JSON, with NaN and infinity as text. ``float()`` reads them back."""
    return value if value - value == 0 else str(value)


def to_json(value: Any) -> Any:
    """Return a value as JSON data: dataclasses become objects, and all tuples become arrays."""
    if isinstance(value, float):
        return spelled(value)
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {key: to_json(item) for key, item in value.items()}
    if not dataclasses.is_dataclass(value):
        return value
    converted = {}
    for field in dataclasses.fields(value):
        item = getattr(value, field.name)
        is_unset = field.metadata == ONLY_IF_SET and item is None
        if field.metadata != INTERNAL and not is_unset:
            converted[field.name] = to_json(item)
    return converted


def from_json(cls: type[T], value: object, name: str) -> T:
    """Return ``value`` as a ``cls``, or raise ValueError where it does not fit the annotations.

    Unknown keys are ignored. ``name`` is what the error calls the value.
    """
    return _reader(cls)(value, name)  # type: ignore[arg-type]


def _malformed(name: str) -> ValueError:
    return ValueError(f"its {name} is malformed")


@functools.cache
def _reader(hint: Any) -> _Reader:
    origin = typing.get_origin(hint)
    arguments = typing.get_args(hint)
    if hint is Any:
        return lambda value, name: value
    if hint is float:
        return _read_number
    if origin in (typing.Union, types.UnionType):
        return functools.partial(_read_either, [_reader(option) for option in arguments])
    if origin is Literal:
        return functools.partial(_read_choice, arguments)
    if origin in (list, tuple):
        return functools.partial(_read_items, origin, _reader(arguments[0]))
    if origin is dict:
        return functools.partial(_read_mapping, _reader(arguments[1]))
    if dataclasses.is_dataclass(hint):
        return functools.partial(_read_object, hint)
    if issubclass(hint, tuple):
        return functools.partial(_read_row, hint)
    return functools.partial(_read_scalar, hint)


@functools.cache
def _field_readers(cls: type) -> dict[str, _Reader]:
    hints = typing.get_type_hints(cls)
    if dataclasses.is_dataclass(cls):  # whose annotations include class variables
        return {field.name: _reader(hints[field.name]) for field in dataclasses.fields(cls)}
    return {name: _reader(hint) for name, hint in hints.items()}


def _read_scalar(kind: type, value: object, name: str) -> object:
    if not isinstance(value, kind) or (isinstance(value, int) and abs(value) > 1 << 64):
        raise _malformed(name)
    return value


def _read_number(value: object, name: str) -> object:
    if isinstance(value, str) and value in _NON_FINITE:
        return float(value)
    return value if isinstance(value, float) else _read_scalar(int, value, name)


def _read_choice(choices: tuple[object, ...], value: object, name: str) -> object:
    if value not in choices:
        raise _malformed(name)
    return value


def _read_either(options: list[_Reader], value: object, name: str) -> object:
    if value is None:  # None comes last in an annotation, and exceptions are slow
        return options[-1](value, name)
    for read in options[:-1]:
        try:
            return read(value, name)
        except ValueError:
            continue
    return options[-1](value, name)


def _read_items(container: type, read: _Reader, value: object, name: str) -> object:
    if not isinstance(value, list):
        raise _malformed(name)
    return container(read(item, name) for item in value)


def _read_mapping(read: _Reader, value: object, name: str) -> object:
    if not isinstance(value, dict):
        raise _malformed(name)
    return {key: read(item, name) for key, item in value.items()}


def _read_row(cls: Any, value: object, name: str) -> object:
    readers = _field_readers(cls).values()
    if not isinstance(value, list) or len(value) < len(readers) - len(cls._field_defaults):
        raise _malformed(name)
    return cls(*(read(item, name) for read, item in zip(readers, value)))


def _read_object(cls: Any, value: object, name: str) -> object:
    if not isinstance(value, dict):
        raise _malformed(name)
    readers = _field_readers(cls)
    given = {key: read(value[key], key) for key, read in readers.items() if key in value}
    try:
        return cls(**given)
    except TypeError:
        missing = next(key for key in readers if key not in given)
        raise ValueError(f"it has no {missing}") from None
