"""The variable scopes inside a template, which send `get_variable` to the running call.

TensorFlow keeps the current scope and the counts for `default_name` per thread. A call puts
its own there while it runs.
"""

from __future__ import annotations

import functools
import gc
import itertools
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from . import _tf
from ._call import Call, running
from ._errors import refusal
from ._names import NamedRequests, Names, replay
from ._places import follow
from ._store import Store

_INHERITED = ("initializer", "regularizer", "partitioner", "dtype", "use_resource", "constraint")
# Eager templates have no graph in which a second use of a `unique_name_` would collide.
_unique_names: weakref.WeakValueDictionary[str, Store] = weakref.WeakValueDictionary()
_choosing_a_name = threading.RLock()


class Scope(_tf.VariableScope):
    """A scope whose `_reuse` is what the user asked for, as in a graph, and in eager mode too."""

    # The scope's name with a slash, in full and relative to its template.
    prefix: str
    folder: str
    names: Names
    owner: weakref.ref[Store]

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
        if call and custom_getter is None:
            variable = replay(call, self, name, shape, dtype, initializer, reuse, sys._getframe(2))
            if variable is not None:
                return variable
        asked = (type(shape), shape, self._dtype if dtype is None else dtype, type(initializer))
        requests = NamedRequests(call or self._visit(), self, asked, None if call else tf.compat.v1.AUTO_REUSE)
        return super().get_variable(
            requests, name, shape, dtype, initializer, regularizer, reuse, trainable, collections, caching_device,
            partitioner, validate_shape, use_resource, custom_getter, constraint, synchronization, aggregation,
        )  # fmt: skip

    @property
    def reuse(self) -> Any:
        # TF1 code asks this to learn whether it is in a template's first call.
        call = running.call
        return self._reuse or (not call.is_first if call else False)

    @property
    def custom_getter(self) -> Any:
        """Scopes entered from this one copy it. Outside a call, only a getter can lead back here."""
        return self._custom_getter if running.call else self._getter_from_outside

    def _getter_from_outside(self, getter: Any, name: str, *args: Any, **options: Any) -> Any:
        if not running.call:
            reuse = options.get("reuse") if self.names.graph else tf.compat.v1.AUTO_REUSE
            getter = NamedRequests(self._visit(), self, None, reuse).get_variable
        if self._custom_getter:
            return self._custom_getter(getter, name, *args, **options)
        return getter(name, *args, **options)

    def _visit(self) -> Call:
        store = self.owner()
        if store is None:
            raise ReferenceError(f"The template of variable scope {self.name!r} no longer exists.")
        call = Call(store, (None, (), {}))
        call.is_first = not store.built
        return call

    def duplicate(self) -> Scope:
        scope = Scope.__new__(Scope)
        scope.__dict__ = self.__dict__.copy()
        return scope


def _adopt(scope: Any, store: Store, names: Names, reuse: Any) -> Scope:
    scope.__class__ = Scope
    scope.prefix = f"{scope.name}/" if scope.name else ""
    scope.folder = scope.prefix.removeprefix(store.scope.prefix if store.has_scope else scope.prefix)
    scope.names, scope.owner, scope._reuse = names, weakref.ref(store), reuse
    return scope


def open_scope(store: Store, name: str | None = None) -> None:
    """Gives a template its scope: under the current one, unless `name` says in full what it was."""
    outer = tf.compat.v1.get_variable_scope() if name is None else _tf.VariableScope(False)
    with tf.init_scope():
        store.graph = None if _tf.executing_eagerly() else _tf.default_graph()
        is_nested = isinstance(outer, Scope) and outer.names.graph is store.graph
        names = outer.names if is_nested else Names(store.graph)
    # Eagerly, TensorFlow's own scopes always claim to reuse.
    reuse = outer._reuse if is_nested or store.graph else False
    with _choosing_a_name:
        name = _free_name(store, outer, names, may_share=bool(reuse) or not is_nested) if name is None else name
        names.claims[name] = store
    scope = _tf.VariableScope(reuse, name, name_scope=f"{name}/" if name else "")
    for setting in _INHERITED:
        setattr(scope, f"_{setting}", getattr(outer, setting))
    scope._caching_device = outer.caching_device if store.graph else None
    inherited, own = outer._custom_getter, store.custom_getter
    scope._custom_getter = _tf.compose_getters(own, inherited) if own else inherited
    store.scope = _adopt(scope, store, names, reuse)
    _tf.thread_scopes().variable_scopes_count[name] = 1


def _free_name(store: Store, outer: Any, names: Names, may_share: bool) -> str:
    prefix = f"{outer.name}/" if outer.name else ""
    if store.unique_name is not None:
        name = prefix + store.unique_name
        claims = _unique_names if not isinstance(outer, Scope) and store.graph is None else {}
        if name in claims:
            gc.collect()  # Its template may be garbage, as when a notebook cell is run again.
        if name in claims:
            raise refusal(
                store.name,
                f"another template has unique_name_={store.unique_name!r}. Call that one to share its variables, "
                "or choose another name.",
            )
        claims[name] = store
        return name
    base = _tf.op_name(store.name)
    if not base and not prefix:
        return ""
    opened = _tf.thread_scopes().variable_scopes_count
    hints = {} if may_share else names.next_numbers
    for number in itertools.count(hints.get(prefix + base, 0)):
        name = f"{prefix}{base}_{number}" if number else prefix + base
        if not dict.get(opened, name) and (may_share or name not in names.claims):
            break
    hints[prefix + base] = number
    return name


class OpenedScopes(dict[str, int]):
    """How often each scope has been opened in one call.

    TensorFlow consults it as it opens a scope, numbers one and closes one. Those are our hooks.
    """

    @functools.cached_property
    def _trail(self) -> list[str]:
        return []

    def note(self, name: str, opened: bool = False) -> None:
        if opened:
            self[name] = 1
        self._trail.append(name)

    def __contains__(self, name: object) -> bool:
        # Only the `variable_scope` statement still has `reuse` as the user gave it.
        opening, statement = sys._getframe(2).f_locals, sys._getframe(3).f_locals.get("self")
        entering, call = opening["self"], running.call
        vars(self).pop("get", None)
        given, outer = entering._name_or_scope, entering._old
        scope = opening.get("variable_scope_object") or entering._cached_variable_scope_object
        source = outer if isinstance(given, str) else given
        assert call is not None
        if isinstance(source, Scope):
            names, inherited = source.names, source._reuse
        else:
            names, inherited = vars(source).setdefault("names", Names(call.store.graph)), source.reuse
        adopted = _adopt(scope, call.store, names, getattr(statement, "_reuse", None) or inherited)
        if statement and getattr(statement, "_name_or_scope", given) is None:
            call.store.paths.numbered.add(outer.folder + statement._default_name)
        self.note(adopted.name)
        return super().__contains__(name)

    def get(self, name: str, default: Any = None) -> Any:
        """Numbers start again on each turn of a TensorFlow loop."""
        call, frame = running.call, sys._getframe(1)
        assert call is not None
        sites, _, marks = follow(frame, call.frame)
        if any(mark.role is _tf.Role.CONVERTED_LOOP for mark in marks):
            raise call.refuse_converted_loop(f"the numbered scope {name!r}", frame)
        repetitions = call.repetitions(marks, sites) if marks else []
        if not repetitions:
            vars(self)["get"] = super().get
        count = super().get(name, default)
        for repetition in repetitions:
            count = self[name] = repetition.rewind(("scope", name), count)
        return count

    def __iter__(self) -> Iterator[str]:
        """Only the scopes under the one that closes: looking at all would take quadratic time."""
        prefix = _tf.thread_scopes().current_scope.prefix
        while self._trail and self._trail[-1].startswith(prefix):
            yield self._trail.pop()

    def __copy__(self) -> OpenedScopes:
        copy = OpenedScopes(self.items())
        copy._trail = list(self._trail)
        return copy
