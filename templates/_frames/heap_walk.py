"""Finds the objects that can be reached from some roots. That is slow, so calls that replay do not ask."""

import collections
import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from .._errors import PACKAGE

_LEAVES = (ModuleType, FrameType, CodeType, tf.Tensor, tf.Variable, tf.Graph, tf.Operation, tf.DType)
_FOREIGN = sys.stdlib_module_names - {"__main__"} | {"tensorflow", "keras", "tf_keras", "numpy", "sonnet", PACKAGE}


class Opaque:
    """An object of ours that tells a walk where to go on, to keep it out of our records."""

    def _reachable_parts(self) -> list[Any]:
        return []


class Reach:
    """A breadth-first walk that goes only as far as it is asked to.

    It looks into an object only if `within(holder, object)` allows. It finds those that it does not look into, too.
    """

    def __init__(self, roots: Iterable[Any], within: Callable[[Any, Any], Any] | None = None) -> None:
        self._within = within
        self._seen = {id(root): root for root in roots}
        self._holders: dict[int, Any] = {}
        self._frontier = collections.deque(self._seen.values())

    def __contains__(self, target: object) -> bool:
        while id(target) not in self._seen and self._frontier:
            self._expand(self._frontier.popleft())
        return id(target) in self._seen

    def everything(self) -> list[Any]:
        while self._frontier:
            self._expand(self._frontier.popleft())
        return list(self._seen.values())

    def way_to(self, target: object) -> list[Any]:
        """The shortest chain of objects from a root to `target`, with both. Empty if there is none."""
        way = [target] if target in self else []
        while way and id(way[-1]) in self._holders:
            way.append(self._holders[id(way[-1])])
        return way[::-1]

    def references_to(self, target: object) -> int:
        count = 0
        while self._frontier:
            count += sum(part is target for part in self._expand(self._frontier.popleft()))
        return count

    def _expand(self, item: Any) -> list[Any]:
        parts = list(filter(gc.is_tracked, _parts(item)))
        for part in parts:
            if id(part) not in self._seen:
                self._seen[id(part)], self._holders[id(part)] = part, item
                if self._within is None or self._within(item, part):
                    self._frontier.append(part)
        return parts


def owned_by(root: Any) -> Reach:
    """What an object has, and not what its functions and classes refer to."""
    return Reach([[root]], within=lambda _, item: not issubclass(type(item), (FunctionType, type)))


def _parts(item: Any) -> Iterable[Any]:
    # By type alone: a proxy or a lazy module would run code to answer `isinstance`.
    cls = type(item)
    if cls is FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item), *_globals_used(item)]
    if issubclass(cls, type):
        return () if _is_foreign(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(cls, _LEAVES):
        return ()
    if issubclass(cls, Opaque):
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
