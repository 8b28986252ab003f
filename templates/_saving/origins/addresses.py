"""The names and keys by which a template's function reaches the objects that it captures."""

from __future__ import annotations

import functools
import types
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from ..._compat.keras import keras_layers
from ..._compat.libraries import is_library
from ..._frames.heap_walk import captured_by
from ..._state.store import HasStore, Store
from .statements import digest

_LONGEST_ADDRESS = 6
_LARGEST_CONTAINER = 10_000  # A larger one holds data.


class Addresses:
    """The names and keys by which templates' functions reach objects, such as `heads["a"]`."""

    def __init__(self, store: Store | None) -> None:
        self.objects: dict[str, int] = {}  # The id of the object at each address.
        self.by_position: set[str] = set()  # The addresses that go through a list, which may have another order.
        self._shortest: dict[int, str] = {}
        templates = [each.template() for each in store.tree()] if store else []
        pending: list[tuple[tuple[object, ...], Any]] = [((), vars(t).get("_func")) for t in templates if t is not None]
        seen = {id(item) for _, item in pending}
        for route, item in pending:
            for further, part in _parts(route, item) if len(route) < _LONGEST_ADDRESS else ():
                if issubclass(type(part), (str, bytes, int, float, type(None))):
                    continue
                if further and self.objects.setdefault(address := digest(ascii(further)), id(part)) == id(part):
                    self._shortest.setdefault(id(part), address)
                    if any(isinstance(key, list) for key in further):
                        self.by_position.add(address)
                if id(part) not in seen:
                    seen.add(id(part))
                    pending.append((further, part))

    def of(self, owners: tuple[int, ...]) -> str:
        return next((self._shortest[owner] for owner in reversed(owners) if owner in self._shortest), "")


def _parts(route: tuple[object, ...], item: Any) -> list[tuple[tuple[object, ...], Any]]:
    """What an object refers to, each with its route. A function starts a new one, since its name may change."""
    cls, named = type(item), dict[Any, Any]()
    if cls is types.FunctionType:
        return [((name,), value) for name, value in captured_by(item).items()]
    if cls is types.MethodType:
        return [((), item.__func__), (route or ("self",), item.__self__)]
    if cls is functools.partial:
        return [((), item.func), *_parts(route, item.args), *_parts(route, item.keywords)]
    if issubclass(cls, (list, tuple)):
        return [((*route, [n]), part) for n, part in enumerate(item)] if len(item) < _LARGEST_CONTAINER else []
    if issubclass(cls, (dict, Mapping)):
        is_plain = issubclass(cls, dict) or str(cls.__module__).startswith("tensorflow.")  # Others may read files.
        named = dict(item) if is_plain and len(item) < _LARGEST_CONTAINER else {}
    elif isinstance(wrapped := getattr(cls, "__wrapped__", None) and item.__wrapped__, (dict, tuple)):
        return _parts(route, wrapped)  # What a `tf.Module` makes of a dict or a tuple.
    elif not issubclass(cls, (type, types.ModuleType, HasStore, tf.Variable, tf.Tensor)) and cls.__dictoffset__:
        attributes = dict(getattr(item, "__dict__", {}))  # A proxy has them only if what it wraps does.
        named = {name: value for name, value in attributes.items() if not _is_librarys(cls, name)}
    return [((*route, key), part) for key, part in named.items() if type(key) in (str, int)]


def _is_librarys(cls: type, attribute: str) -> bool:
    is_layer = issubclass(cls, tf.Module) or keras_layers.kind_of(cls)
    is_plain = cls in (types.SimpleNamespace, tf.Module) or not is_library(cls.__module__)
    return bool(is_layer and attribute.startswith("_")) or not is_plain
