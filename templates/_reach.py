"""Which objects can be reached from some roots. Objects do not record when they were made."""

from __future__ import annotations

import collections
import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from . import _tf

_LEAVES = (ModuleType, FrameType, CodeType, tf.Tensor, tf.Variable, tf.Graph, tf.Operation, tf.DType, _tf.FuncGraph)
_FOREIGN = sys.stdlib_module_names - {"__main__"} | {"tensorflow", "keras", "tf_keras", "numpy", "sonnet", __package__}

# Leave these out to find what an object has, and not what its methods refer to.
CODE = (FunctionType, type)


class Reach:
    """A breadth-first walk that can be taken up again.

    What it has looked at stays as it was then, so an object attached later is not found.
    """

    def __init__(self, roots: Iterable[Any], steps: int = 0, without: tuple[type, ...] = ()) -> None:
        self._without = without
        self.seen = {id(root): root for root in roots}
        self._frontier = collections.deque(self.seen.values())
        self._postponed: list[Any] = []
        while self._frontier and steps > 0:
            item = self._frontier.popleft()
            if type(item) in (list, tuple, dict, set) and len(item) > steps:
                self._postponed.append(item)
            else:
                steps -= self._expand(item)

    def __contains__(self, target: object) -> bool:
        self._frontier.extend(self._postponed)
        self._postponed.clear()
        while id(target) not in self.seen and self._frontier:
            self._expand(self._frontier.popleft())
        return id(target) in self.seen

    def everything(self) -> list[Any]:
        _ = self in self
        return list(self.seen.values())

    def _expand(self, item: Any) -> int:
        if issubclass(type(item), self._without):
            return 1
        found = {id(part): part for part in _parts(item) if gc.is_tracked(part) and id(part) not in self.seen}
        self.seen.update(found)
        self._frontier.extend(found.values())
        return len(found) + 1


def _parts(item: Any) -> Iterable[Any]:
    # By type alone: a proxy or a lazy module would run code to answer `isinstance`.
    cls = type(item)
    if cls is FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item), *_globals_used(item)]
    if issubclass(cls, type):
        return () if _is_foreign(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(cls, _LEAVES):
        return ()
    if any("_reachable_parts" in vars(base) for base in cls.__mro__):
        return item._reachable_parts()
    return gc.get_referents(item)


def _is_foreign(module: object) -> bool:
    return str(module).partition(".")[0] in _FOREIGN


def _globals_used(function: FunctionType) -> Iterator[Any]:
    if _is_foreign(function.__globals__.get("__name__")):
        return
    codes = [function.__code__]
    for code in codes:
        codes += [value for value in code.co_consts if isinstance(value, CodeType)]
    names = dict.fromkeys(name for code in codes for name in code.co_names)
    namespaces = [function.__globals__]
    for namespace in namespaces:
        for value in (namespace[name] for name in names if name in namespace):
            if type(value) is not ModuleType:
                yield value
            elif not _is_foreign(value.__name__) and all(vars(value) is not other for other in namespaces):
                namespaces.append(vars(value))
