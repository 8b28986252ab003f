"""Puts variables where TF1 code looks for them, and takes them out again."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import tensorflow as tf

from .._compat import tf_graphs, tf_scopes

_Additions = dict[int, list[tuple[list[Any], Any]]]
# A template is freed in whichever thread collects it, and its items must go without taking another's along.
_editing = threading.RLock()


class Names:
    """The full names in use: a v1 graph's own tables, or ones for a template and those under it."""

    def __init__(self, graph: tf.Graph | None) -> None:
        self.graph = graph
        tables: tuple[Any, Any] = tf_scopes.graph_names() if graph else (weakref.WeakValueDictionary(), {})
        self.variables, self.partitioned = tables
        self._scopes: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._next_numbers: dict[str, int] = {}

    def free_scope(self, base: str, is_open: Callable[[str], Any], may_share: bool) -> str:
        """`base`, numbered if a scope of that name is open, or if another template has it and may not share it."""
        number = 0 if may_share else self._next_numbers.get(base, 0)
        while is_open(name := f"{base}_{number}" if number else base) or (not may_share and name in self._scopes):
            number += 1
        if not may_share:
            self._next_numbers[base] = number
        return name

    def claim(self, scope_name: str, store: object) -> None:
        self._scopes[scope_name] = store

    def release(self, scope_name: str) -> None:
        self._scopes.pop(scope_name, None)
        self._next_numbers.clear()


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
            if not tf_graphs.is_eager_outside_functions():
                # TensorFlow has added it already.
                self._additions[id(variable)] += [(items, variable) for items in _collections(key)]
            elif eagerly_too:
                self._add(variable, key, variable)

    def add_loss(self, variable: tf.Variable, name: str, regularizer: Callable[[Any], Any]) -> None:
        def loss() -> Any:
            with tf.compat.v1.name_scope(f"{name}/Regularizer/"):
                return regularizer(variable)

        with tf.init_scope():
            lazy = None if regularizer(variable) is None else tf_scopes.LazyTensor(loss)
        if lazy is not None:
            self._add(variable, tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES, lazy)

    def _add(self, variable: tf.Variable, key: str, item: Any) -> None:
        for items in _collections(key):
            with _editing:
                items.append(item)
            self._additions[id(variable)].append((items, item))
        if not self._finalizer and tf_graphs.is_eager_outside_functions():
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
    found = [graph.get_collection_ref(key) for graph in tf_graphs.enclosing_graphs()]
    return list({id(items): items for items in found}.values())


def _remove(additions: _Additions) -> None:
    pairs = [pair for added in additions.values() for pair in added]
    unwanted = {id(item) for _, item in pairs}
    for items in {id(items): items for items, _ in pairs}.values():
        with _editing:
            items[:] = [item for item in items if id(item) not in unwanted]
