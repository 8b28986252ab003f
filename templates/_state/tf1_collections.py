"""Puts variables where TF1 code looks for them, and takes them out again."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import tensorflow as tf

from .._compat.tf import tf_graphs, tf_variables
from .._compat.tf1 import v1_stores
from .._numbering import numbered

_Additions = dict[int, list[tuple[list[Any], Any]]]
_GLOBAL_STEP, _TRAINABLE = tf.compat.v1.GraphKeys.GLOBAL_STEP, tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES
# A template is freed in whichever thread collects it, and its items must go without taking another's along.
_editing = threading.RLock()


class Names:
    """The full names in use: a v1 graph's own tables, or ones for a template and those under it."""

    def __init__(self, graph: tf.Graph | None, keeper: Any = None) -> None:
        """`keeper` is a TF1 variable store whose tables to use, and which reuses every name."""
        self.graph, self.is_reusing = graph, keeper is not None
        keeper = v1_stores.graph_store() if graph and keeper is None else keeper
        tables: Any = (weakref.WeakValueDictionary(), {}) if keeper is None else v1_stores.tables_of(keeper)
        self.variables, self.partitioned = tables
        self._scopes: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._next_numbers: dict[str, int] = {}

    def free_scope(self, base: str, is_open: Callable[[str], Any], may_share: bool) -> str:
        """`base`, numbered if a scope of that name is open, or if another template has it and may not share it."""
        number = 0 if may_share else self._next_numbers.get(base, 0)
        while is_open(name := numbered(base, number)) or (not may_share and name in self._scopes):
            number += 1
        if not may_share:
            self._next_numbers[base] = number
        return name

    def claim(self, scope_name: str, store: object) -> None:
        self._scopes[scope_name] = store

    def template_over(self, name: str) -> Any:
        """The store of the innermost template whose scope has a variable of this name, or None."""
        while name := name.rpartition("/")[0]:
            if store := self._scopes.get(name):
                return store
        return None

    def release(self, scope_name: str) -> None:
        self._scopes.pop(scope_name, None)
        self._next_numbers.clear()


class Published:
    """One template's items in graph collections and in tables of names."""

    def __init__(self) -> None:
        self._additions: _Additions = collections.defaultdict(list)
        self._steps: _Additions = collections.defaultdict(list)  # The process's global step outlives the template.
        self._names: dict[int, list[tuple[MutableMapping[str, Any], str]]] = collections.defaultdict(list)
        self._trainable: _Additions = {}  # Those of the additions that are in a collection of trainable variables.
        self._withheld: _Additions = {}  # Those that freezing has taken out of it.
        self._finalizer: object = None

    def add_name(self, variable: tf.Variable, table: MutableMapping[str, Any], name: str, value: Any) -> None:
        self._names[id(variable)].append((table, name))
        table[name] = value

    def add_variable(self, variable: tf.Variable, keys: Iterable[str] | None, eagerly_too: bool) -> None:
        keys = [tf.compat.v1.GraphKeys.GLOBAL_VARIABLES] if keys is None else list(keys)
        keys += [_TRAINABLE] if variable.trainable else []
        for key in dict.fromkeys(keys):
            if not tf_graphs.is_eager_outside_functions():
                # TensorFlow has added it already.
                self._additions[id(variable)] += [(items, variable) for items in _collections(key)]
            elif eagerly_too:
                for shard in tf_variables.shards_of(variable):
                    self._add(variable, key, shard)
        if variable.trainable and (eagerly_too or not tf_graphs.is_eager_outside_functions()):
            self._trainable[id(variable)] = [(items, variable) for items in _collections(_TRAINABLE)]

    def withhold(self) -> _Additions:
        """Returns the trainable variables that are yet to be taken out of their collections."""
        taken, self._trainable = self._trainable, {}
        self._withheld.update(taken)
        return taken

    def put_back(self) -> None:
        with _editing:
            for pairs in self._withheld.values():
                for items, variable in pairs:
                    items.append(variable)
            self._trainable, self._withheld = self._withheld | self._trainable, {}

    def add_loss(self, variable: tf.Variable, term: Any) -> None:
        self._add(variable, tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES, term)

    def _add(self, variable: tf.Variable, key: str, item: Any) -> None:
        additions = self._steps if key == _GLOBAL_STEP else self._additions
        for items in _collections(key):
            with _editing:
                # TensorFlow adds the global step to one of them itself, even eagerly.
                if not (key == _GLOBAL_STEP and any(item is other for other in items)):
                    items.append(item)
            additions[id(variable)].append((items, item))
        if not self._finalizer and tf_graphs.is_eager_outside_functions():
            # The eager collections last as long as the process; a dropped template's variables should not.
            self._finalizer = weakref.finalize(self, _remove, self._additions)

    def keep_only(self, variables: list[Any]) -> None:
        kept = set(map(id, variables))
        for additions in (self._additions, self._steps, self._trainable, self._withheld):
            _remove({key: additions.pop(key) for key in additions.keys() - kept})
        for key in self._names.keys() - kept:
            for table, name in self._names.pop(key):
                table.pop(name, None)


def withhold(templates: list[Published]) -> None:
    """Keeps frozen variables out of `trainable_variables()`, which is what TF1's `minimize` trains."""
    if taken := {key: pairs for published in templates for key, pairs in published.withhold().items()}:
        _remove(taken)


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
