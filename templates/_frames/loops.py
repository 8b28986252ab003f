"""What tells the turns of a Python loop apart: its integers, its strings, or a dict's keys (rule 3)."""

import ast
import collections
import dis
import enum
import itertools
from collections.abc import Hashable, Mapping, Sequence
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import numpy as np
import tensorflow as tf

from .names import value_of


def plain(value: Any) -> Hashable:
    """A string, an integer, a tuple of them or a record's name, as it goes into a key. None for anything else."""
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (str, bytes)):
        return value[:]
    if isinstance(value, (int, np.integer)) and not isinstance(value, bool):
        return int(value)
    if type(name := _name_of_record(value)) is str:
        return name
    parts = tuple(map(plain, value)) if type(value) is tuple and len(value) < 9 else (None,)
    return None if None in parts else parts


def _name_of_record(value: Any) -> object:
    """For plain data. The name of a layer or a tensor may come from a counter."""
    cls = type(value)
    if cls is SimpleNamespace or hasattr(cls, "__dataclass_fields__") or issubclass(cls, tuple):
        return None if issubclass(cls, tf.Module) else getattr(value, "name", None)
    return value.get("name") if cls is dict else None


class Indexes:
    """Where each item is in the containers that one call loops over. Searching on each turn would be quadratic."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, int, dict[Hashable, list[Hashable]]]] = {}

    def positions(self, items: Any, item: Any) -> list[Any]:
        """The indices or keys of an item, or of those that have its string, integer or name."""
        _, length, index = self._known.get(id(items)) or (None, None, {})
        if length != len(items) or _token(item) not in index:
            index = collections.defaultdict(list)
            for position, other in items.items() if isinstance(items, Mapping) else enumerate(items):
                index[_token(other)].append(plain(position))
            self._known[id(items)] = (items, len(items), index)
        return [position for position in index.get(_token(item), ()) if position is not None]


def _token(item: Any) -> Hashable:
    return (id(item),) if (known := plain(item)) is None else (None, known)


class Loop:
    """A loop as its bytecode shows it, seen from one call inside it. Only its names tell its turns apart."""

    whole: ast.AST | None = None
    guards: Sequence[ast.AST] = ()  # The tests between the start of a turn and the call.
    is_filtered = False  # Whether its items are chosen by a test, so that a position among them says nothing.
    stops_early = False  # Whether it shows why it may have fewer turns. Else any of the items may be the missing one.
    range_name: str | None = None  # The name that it counts with, if it is over `range`.

    def __init__(self, names: list[str], is_over_values: bool) -> None:
        self._names, self._is_over_values = names, is_over_values

    def turn(self, frame: FrameType, indexes: Indexes) -> Hashable:
        """What this turn is known by: its strings, or else its integers. None if it has neither."""
        values = [] if self._is_over_values else [plain(value_of(name, frame)) for name in self._names]
        words = tuple(value for value in values if value is not None and not isinstance(value, int))
        known = words or tuple(value for value in values if isinstance(value, int))
        return known[0] if len(known) == 1 else known or None

    def is_opaque(self, frame: FrameType, turn: Hashable, may_skip: bool) -> bool:
        """Whether the call could have other turns than the first had, and as many, with nothing to show it."""
        has_flag = any(isinstance(value_of(name, frame), bool) for name in self._names)
        is_over_values = self._is_over_values or type(value_of(".0", frame)) is type(iter({}.values()))
        return is_over_values or (may_skip and (turn is None or (has_flag and type(turn) is int)))

    def positions(self, frame: FrameType, indexes: Indexes, may_skip: bool) -> tuple[Hashable, ...]:
        """The keys or indices under which the loop's container has this turn's item. Several if it is there twice."""
        return ()

    def positions_in_zip(self, frame: FrameType, indexes: Indexes) -> tuple[Hashable, ...]:
        """The indices at which all the lists that it zips have this turn's items."""
        return ()

    def listed(self, frame: FrameType) -> tuple[int, int | None]:
        """The length of the list that it loops over, or 0. With the item of `enumerate`, if that is an integer."""
        return 0, None

    def is_over_tensors(self, frame: FrameType) -> bool:
        """Whether the number of turns is a tensor's, so that a trace would have a single turn."""
        return False


def loops_and_guards(code: CodeType, offset: int) -> tuple[tuple[Loop, ...], list[ast.AST]]:
    """For a call without source: its `for` loops, innermost first, and a stand-in for the tests before it."""
    before = [op for op in dis.get_instructions(code) if op.offset < offset and op.opname != "EXTENDED_ARG"]
    jumps = [op.offset for op in before if "_IF_" in op.opname]
    loops = []
    for index, op in enumerate(before):
        if op.opname == "FOR_ITER" and offset < op.argval:
            target = [
                *itertools.takewhile(lambda each: each.opname.startswith(("STORE", "UNPACK")), before[index + 1 :])
            ]
            rebound = _stored(before[index + 1 + len(target) :])
            header = [each.argval for each in before[max(index - 7, 0) : index] if each.opname.startswith("LOAD")]
            loop = Loop([name for name in _stored(target) if name not in rebound], "values" in header[-2:])
            loop.guards = [ast.Constant(None)] * any(jump > op.offset for jump in jumps)
            loops.append(loop)
    return tuple(reversed(loops)), [ast.Constant(None)] * bool(jumps)


def _stored(instructions: list[dis.Instruction]) -> list[str]:
    """Python 3.13 has instructions that store two names, or store one and load another."""
    stores = [op for op in instructions if op.opname.startswith(("STORE_FAST", "STORE_DEREF"))]
    return [name for op in stores for name in tf.nest.flatten(op.argval)[: op.opname.count("STORE")]]
