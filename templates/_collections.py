"""Puts variables where TF1 code looks for them, and takes them out again."""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import tensorflow as tf

from . import _tf

_Additions = dict[int, list[tuple[list[Any], Any]]]
# A template is freed in whichever thread collects it, and its items must go without taking another's along.
_editing = threading.RLock()


class Published:
    """One template's items in graph collections and in tables of names."""

    def __init__(self) -> None:
        self._additions: _Additions = collections.defaultdict(list)
        self._names: dict[int, list[tuple[MutableMapping[str, Any], str]]] = collections.defaultdict(list)
        self._finalizer: object = None

    def add_name(self, variable: tf.Variable, table: MutableMapping[str, Any], name: str, value: Any) -> None:
        self._names[id(variable)].append((table, name))
        table[name] = value

    def add_variable(self, variable: tf.Variable, keys: Iterable[str] | None, eagerly_too: bool) -> None:
        keys = [tf.compat.v1.GraphKeys.GLOBAL_VARIABLES] if keys is None else list(keys)
        keys += [tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES] if variable.trainable else []
        for key in dict.fromkeys(keys):
            if not _tf.is_eager_outside_functions():
                # TensorFlow has added it already.
                self._additions[id(variable)] += [(items, variable) for items in _collections(key)]
            elif eagerly_too:
                self._add(variable, key, variable)

    def add_loss(self, variable: tf.Variable, name: str, regularizer: Callable[[Any], Any]) -> None:
        def loss() -> Any:
            with tf.compat.v1.name_scope(f"{name}/Regularizer/"):
                return regularizer(variable)

        with tf.init_scope():
            lazy = None if regularizer(variable) is None else _tf.LazyTensor(loss)
        if lazy is not None:
            self._add(variable, tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES, lazy)

    def _add(self, variable: tf.Variable, key: str, item: Any) -> None:
        for items in _collections(key):
            with _editing:
                items.append(item)
            self._additions[id(variable)].append((items, item))
        if not self._finalizer and _tf.is_eager_outside_functions():
            # The eager collections last as long as the process; a dropped template's variables should not.
            self._finalizer = weakref.finalize(self, _remove, self._additions)

    def keep_only(self, variables: list[Any]) -> None:
        kept = set(map(id, variables))
        _remove({key: self._additions.pop(key) for key in self._additions.keys() - kept})
        for key in self._names.keys() - kept:
            for table, name in self._names.pop(key):
                table.pop(name, None)


def _collections(key: str) -> list[list[Any]]:
    """The collection in the current graph and those around it. Some are shared, some copied."""
    found = [graph.get_collection_ref(key) for graph in _tf.enclosing_graphs()]
    return list({id(items): items for items in found}.values())


def _remove(additions: _Additions) -> None:
    pairs = [pair for added in additions.values() for pair in added]
    unwanted = {id(item) for _, item in pairs}
    for items in {id(items): items for items, _ in pairs}.values():
        with _editing:
            items[:] = [item for item in items if id(item) not in unwanted]
