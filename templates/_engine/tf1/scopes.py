"""The variable scopes inside a template, which send `get_variable` to the running call.

TensorFlow keeps the current scope and the counts for `default_name` per thread. A call puts
its own there while it runs.
"""

import functools
import gc
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from ..._compat.tf import tf_graphs
from ..._compat.tf.tf_graphs import SCOPE, SCOPE_COUNTS
from ..._compat.tf1 import v1_scopes
from ..._compat.tf1.v1_scopes import DEBIASING, ENTERING, can_call_directly, is_eager
from ..._errors import refusal
from ..._numbering import numbered
from ..._state.store import Store
from ..._state.tf1_collections import Names
from ..call import Call, current_call, running
from ..ownership import keras_shim
from .by_name import InnermostGetter, NamedRequests, replay, times_asked
from .regularizers import ListeningStore, listen_to_layers
from .scope_numbers import number_for

# Eager templates have no graph in which a second use of a `unique_name_` would collide.
_unique_names: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_choosing_a_name = threading.RLock()
_NOTHING: Iterator[str] = iter(())


class Scope(v1_scopes.ScopeBase):
    """A variable scope inside a template."""

    names: Names  # The tables that its variables' names are in.
    store: weakref.ref[Store]  # Its template's.
    entered_from: tuple["Scope", Any]  # If `scope` opened it: the scope before it, and its name scope in a graph.

    def get_variable(
        self,
        var_store: Any,
        name: str,
        shape: Any = None,
        dtype: Any = None,
        initializer: Any = None,
        regularizer: Any = None,
        reuse: Any = None,
        trainable: Any = None,
        collections: Any = None,
        caching_device: Any = None,
        partitioner: Any = None,
        validate_shape: bool = True,
        use_resource: Any = None,
        custom_getter: Any = None,
        constraint: Any = None,
        synchronization: Any = tf.VariableSynchronization.AUTO,
        aggregation: Any = tf.VariableAggregation.NONE,
    ) -> Any:
        call = running.call
        getter = custom_getter or self.given_getter
        if type(var_store) is not ListeningStore and call:
            listen_to_layers(call, var_store)
        if getter is None and call:
            variable = replay(call, self, name, shape, dtype, initializer, reuse, sys._getframe(2))
            if variable is not None:
                return variable
        elif call and not (call.is_first or self.names.partitioned) and can_call_directly(getter, initializer):
            return self.call_getter(
                getter, InnermostGetter(call, self, reuse), name=self.prefix + name, shape=shape, dtype=dtype,
                initializer=initializer, regularizer=regularizer, trainable=trainable, collections=collections,
                caching_device=caching_device, partitioner=partitioner, validate_shape=validate_shape,
                constraint=constraint, synchronization=synchronization, aggregation=aggregation,
            )  # fmt: skip
        asked = None if getter else (type(shape), shape, self.dtype if dtype is None else dtype, type(initializer))
        requests = NamedRequests(call or self._visit(), self, asked, None if call else tf.compat.v1.AUTO_REUSE)
        if isinstance(initializer, str):  # TensorFlow would take the name for a constant of the wrong dtype.
            initializer = tf.keras.initializers.get(initializer)
        return super().get_variable(
            requests, name, shape, dtype, initializer, regularizer, reuse, trainable, collections, caching_device,
            partitioner, validate_shape, use_resource, custom_getter, constraint, synchronization, aggregation,
        )  # fmt: skip

    @property
    def reuse(self) -> Any:
        # TF1 code asks this to learn whether it is in a template's first call.
        call = running.call
        if call is None or call.is_first or self.given_reuse:
            return self.given_reuse or False
        reader = sys._getframe(1).f_code
        return reader is not ENTERING and reader is not DEBIASING

    def global_variables(self) -> list[Any]:
        call, frame = running.call, sys._getframe(1)
        if call and frame.f_code is DEBIASING:
            # It must come to the same names on every call.
            names = [name for name in call.store.by_name.copy() if name.startswith(self.prefix)]
            return [v1_scopes.as_in_a_graph(name) for name in names if times_asked(call, name, frame)]
        return super().global_variables()

    @property
    def custom_getter(self) -> Any:
        """Scopes entered from this one copy it. Outside a call, only a getter can lead back here."""
        return self.given_getter if running.call else self._getter_from_outside

    def _getter_from_outside(self, getter: Any, name: str, *args: Any, **options: Any) -> Any:
        if not running.call:
            reuse = options.get("reuse") if self.names.graph else tf.compat.v1.AUTO_REUSE
            getter = NamedRequests(self._visit(), self, None, reuse).as_getter
        if self.given_getter:
            return self.given_getter(getter, name, *args, **options)
        return getter(name, *args, **options)

    def _visit(self) -> Call:
        """A stand-in for the running call, when the scope is entered outside its template."""
        store = self.store()
        if store is None:
            raise ReferenceError(f"The template of variable scope {self.name!r} no longer exists.")
        call = Call(store, (None, (), {}))
        if not store.built:
            call.is_first = True
        return call


@functools.lru_cache(maxsize=4096)
def named_scope(name: str) -> "_NamedScope | None":
    """None for a name with an empty part."""
    return None if "" in name.split("/") else _NamedScope(name)


class _NamedScope:
    """The context that `scope` returns. What it must undo is kept on the scope, so it can be entered again."""

    __slots__ = ("_name",)

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        scopes = (running.call or current_call("scope")).scopes
        outer = scopes[SCOPE]
        ops = None if is_eager() else tf.name_scope(_name_for_ops(self._name))
        inner = scopes[SCOPE] = outer.below(self._name, ops and ops.__enter__())
        inner.entered_from = outer, ops
        scopes[SCOPE_COUNTS].note_opened(outer.prefix + self._name)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        scopes = (running.call or current_call("scope")).scopes
        scopes[SCOPE_COUNTS].close()
        scopes[SCOPE], ops = scopes[SCOPE].entered_from
        if ops:
            ops.__exit__(None, None, None)


def _name_for_ops(name: str) -> str:
    return tf_graphs.op_name(name).rstrip("/") or "scope"


def open_scope(store: Store, name: str | None = None) -> None:
    """Gives a template its scope: under the current one, unless `name` says in full what it was."""
    outer = tf.compat.v1.get_variable_scope() if name is None else tf.compat.v1.VariableScope(False)
    graph = tf_graphs.variables_graph()
    is_nested = isinstance(outer, Scope) and outer.names.graph is graph
    with tf.init_scope():
        names = outer.names if is_nested else Names(graph)
    reuse = v1_scopes.reuse_of(outer) if is_nested or graph else False
    opened = tf_graphs.thread_state()[1][tf_graphs.SCOPE_COUNTS]
    prefix = f"{outer.name}/" if outer.name else ""
    with _choosing_a_name:
        if name is None and store.unique_name is not None:
            name = prefix + store.unique_name
            if not (isinstance(outer, Scope) or graph):
                _claim_unique_name(store, name)
        elif name is None:
            base = prefix + tf_graphs.op_name(store.name)
            name = base and names.free_scope(base, functools.partial(dict.get, opened), bool(reuse) or not is_nested)
        if (keeper := keras_shim.keeper_of(store, name)) is not None and not is_nested:
            names = Names(graph, keeper)
        names.claim(name, store)
    scope = v1_scopes.scope_under(outer, name, store.custom_getter, graph is not None)
    scope.names, scope.store = names, weakref.ref(store)
    store.set_scope(Scope.convert(scope, reuse, None), names)
    opened[name] = 1


def store_to_run(template: Any) -> Store:
    """For an unbuilt template. One that the Keras shim makes anew on each call gets its first store back."""
    store: Store = template._store
    if keras_shim.is_pending(store):
        open_scope(store)
    if earlier := keras_shim.earlier_store(store):
        template._attach(template._func, earlier)
    return earlier or store


def _claim_unique_name(store: Store, name: str) -> None:
    if name in _unique_names:
        gc.collect()  # Its template may be garbage, as when a notebook cell is run again.
    if _unique_names.setdefault(name, store) is not store:
        raise refusal(
            store.name,
            f"another template has unique_name_={store.unique_name!r}. Call that one to share its variables, "
            "or choose another name.",
        )


class OpenedScopes(v1_scopes.ScopeCounts):
    """Makes each scope that a call opens one of ours, and numbers them alike in every mode."""

    def opening(self, scope: Any, source: Any, reuse: Any) -> None:
        self.__dict__.pop("get", None)
        root = running.call.store.scope  # type: ignore[union-attr]
        if type(source) is Scope:
            scope.names, reuse = source.names, reuse or source.given_reuse
        else:
            scope.names, reuse = vars(source).setdefault("names", Names(root.names.graph)), reuse or source.reuse
        scope.store = root.store
        Scope.convert(scope, reuse, root.prefix)

    def close(self) -> Iterator[str]:
        """Forgets the scopes under the current one. They were opened last, so this takes linear time."""
        prefix = running.call.scopes[SCOPE].prefix  # type: ignore[union-attr]
        while self:
            name, count = self.popitem()
            if not name.startswith(prefix):
                self[name] = count
                break
        return _NOTHING

    __iter__ = close  # TensorFlow would look at every name as a scope closes, to reset those under it.

    def get(self, name: str, default: Any = None) -> Any:
        """TensorFlow asks for one number after another, and takes the first that is not open. So we open the others."""
        call, count = running.call, super().get
        assert call is not None
        wanted = number_for(call, name, sys._getframe(1), count)
        for number in reversed(range(wanted)):
            if count(numbered(name, number)):
                break
            self.note_opened(numbered(name, number))
        self[numbered(name, wanted)] = 0
        self.__dict__["get"] = count  # Until the scope opens.
        return count(name, default)
