"""Finds what a function captures, or an object holds. That is slow, so calls that replay do not ask."""

import collections
import contextlib
import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import tensorflow as tf

from .._compat.libraries import is_library
from .._errors import PACKAGE

_LEAVES = (ModuleType, FrameType, CodeType, tf.Tensor, tf.Variable, tf.Graph, tf.Operation, tf.DType)
_CONTAINERS = (list, tuple, dict, collections.deque)
_LONGEST_SEARCHED, _SAMPLE = 1000, 8  # A longer container, such as a replay buffer, may be taken for data.
THREAD_MODULES = ("threading", "concurrent", "multiprocessing")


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

    def instances_of(self, *classes: type) -> list[Any]:
        """By type alone: a proxy or a lazy module would run code to answer `isinstance`."""
        return [item for item in self.everything() if issubclass(type(item), classes)]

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


def is_held(holder: Any, item: Any) -> bool:
    """For a walk through what an object has, with the closures of its functions but not their globals."""
    return not issubclass(type(item), type) and (type(holder) is not FunctionType or type(item) is CellType)


def _parts(item: Any) -> Iterable[Any]:
    cls = type(item)
    if cls is FunctionType:
        return [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__, vars(item), *_globals_used(item)]
    if issubclass(cls, type):
        return () if _is_foreign(item.__module__) else [*vars(item).values(), *item.__bases__]
    if issubclass(cls, _LEAVES):
        return ()
    if issubclass(cls, Opaque):
        return item._reachable_parts()
    if issubclass(cls, _CONTAINERS) and len(item) > _LONGEST_SEARCHED and _is_data(item):
        return ()
    return gc.get_referents(item)


def _is_data(item: Any, depth: int = 4) -> bool:
    """Whether it leads only to numbers, arrays and tensors. A container is judged by the items at its two ends."""
    cls = type(item)
    if not gc.is_tracked(item) or issubclass(cls, (type, tf.Tensor)):
        return True
    if not depth or callable(item) or issubclass(cls, (tf.Variable, tf.Module, Opaque)):
        return False
    items = item.values() if issubclass(cls, dict) else item if issubclass(cls, _CONTAINERS) else gc.get_referents(item)
    ends = [*itertools.islice(items, _SAMPLE), *itertools.islice(reversed(items), _SAMPLE * (len(items) > _SAMPLE))]
    return all(_is_data(part, depth - 1) for part in ends)


def _is_foreign(module: object) -> bool:
    return is_library(module) or str(module).partition(".")[0] in ("numpy", PACKAGE)


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> dict[str, None]:
    """The globals and attributes that some code uses, with those of the functions in it."""
    for each in (codes := [code]):
        codes += [value for value in each.co_consts if isinstance(value, CodeType)]
    return dict.fromkeys(name for each in codes for name in each.co_names)


def captured_by(function: FunctionType) -> dict[str, Any]:
    """The globals that a function uses, in alphabetical order, and then its closure."""
    namespace, code = function.__globals__, function.__code__
    names = () if _is_foreign(namespace.get("__name__")) else sorted(names_in(code))
    captured = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The name has not been bound yet.
            captured[name] = cell.cell_contents
    return captured


def _globals_used(function: FunctionType) -> Iterator[Any]:
    """Also through the modules that it uses, as in `zoo.encoder`. Of a library's module, only the classes."""
    if _is_foreign(function.__globals__.get("__name__")):
        return
    names, namespaces = names_in(function.__code__), [function.__globals__]
    for namespace in namespaces:
        is_foreign = _is_foreign(namespace.get("__name__"))
        for value in (namespace[name] for name in names if name in namespace):
            if type(value) is ModuleType:
                if all(vars(value) is not other for other in namespaces) and _is_searched(value.__name__):
                    namespaces.append(vars(value))
            elif not is_foreign or issubclass(type(value), type):
                yield value


def _is_searched(module: str) -> bool:
    return not _is_foreign(module) or module.startswith(("sonnet", *THREAD_MODULES))
