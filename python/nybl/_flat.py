"""A call's arguments as the lists that a torch operator can carry, and back."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from nybl._errors import bad_argument
from nybl._record import RECORDS, Record

_CONSTANTS = {"None": None, "True": True, "False": False}


class Flat:
    """`words` has one for each value, in depth-first order, and the other lists their contents."""

    def __init__(self, operation: str) -> None:
        self.operation = operation
        self.words: list[str] = []
        self.tensors: list[Tensor] = []
        self.integers: list[int] = []
        self.numbers: list[float] = []
        self.records: list[Record] = []

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.words.append("tensor")
            self.tensors.append(value)
        elif value is None or isinstance(value, bool):
            self.words.append("None" if value is None else "True" if value else "False")
        elif isinstance(value, (int, torch.SymInt)):
            self.words.append("integer")
            self.integers.append(value)  # type: ignore[arg-type]
        elif isinstance(value, (float, torch.SymFloat)):
            self.words.append("number")
            self.numbers.append(value)  # type: ignore[arg-type]
        elif isinstance(value, str) and " " not in value:
            self.words.append("'" + value)
        elif isinstance(value, (list, tuple)):
            self.words.append("[" + str(len(value)))
            for item in value:
                self.add(item)
        elif isinstance(value, Record):
            self.words.append(value._kind)
            self.records.append(value)
            for name in value.__match_args__:
                self.add(getattr(value, name))
        elif hasattr(value, "tolist") and getattr(value, "ndim", None) == 0:  # numpy's scalars.
            self.add(value.tolist())
        else:
            raise bad_argument(self.operation, "an argument", "one that it takes", repr(value))


@lru_cache(maxsize=1024)
def builder(words: str, integers: tuple[int, ...], numbers: tuple[float, ...]) -> Any:
    """A function of an iterator over the tensors, which gives what was flattened.

    A compiled graph repeats its calls, so all else is parsed and bound only once.
    """
    return _parse(iter(words.split(" ")), iter(integers), iter(numbers))


def _parse(words: Iterator[str], integers: Iterator[int], numbers: Iterator[float]) -> Any:
    """A constant, or a builder if the value has tensors."""
    word = next(words)
    if word == "tensor":
        return next
    if word in ("integer", "number"):
        return next(integers) if word == "integer" else next(numbers)
    if word.startswith("'"):
        return word[1:]
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    count = int(word[1:]) if word.startswith("[") else len(RECORDS[word].__match_args__)
    items = [_parse(words, integers, numbers) for _ in range(count)]
    return _sequence(items) if word.startswith("[") else _record(RECORDS[word], items)


def _sequence(items: Sequence[Any]) -> Any:
    if not any(map(callable, items)):
        return tuple(items)
    return lambda tensors: tuple([item(tensors) if callable(item) else item for item in items])


def _record(kind: type[Record], items: Sequence[Any]) -> Callable[[Iterator[Tensor]], Record]:
    fields = dict(zip(kind.__match_args__, items, strict=True))
    varying = [(name, item) for name, item in fields.items() if callable(item)]
    model = object.__new__(kind)
    vars(model).update(fields)
    bound = model._bind()  # It depends on no tensor.

    def build(tensors: Iterator[Tensor]) -> Record:
        record = object.__new__(kind)
        object.__setattr__(record, "_bound", bound)
        state = vars(record)
        state.update(fields)
        for name, item in varying:
            state[name] = item(tensors)
        return record

    return build
