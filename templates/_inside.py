"""The functions that a template's body calls: `get_variable`, `once` and `scratch`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

from . import _keras, _tf
from ._call import Call, current_call, running
from ._creation import outside_traces
from ._errors import TemplateError
from ._identity import Request, kind_of
from ._names import replay
from ._starting_values import guard
from ._store import Entry

T = TypeVar("T")


def unconverted(function: T) -> T:
    """Hides a function from AutoGraph. `do_not_convert` would wrap it, and hide its callees too."""
    vars(function)["autograph_info__"] = None
    return function


@unconverted
def get_variable(
    name: str,
    shape: Any = None,
    dtype: Any = None,
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool | None = None,
    constraint: Any = None,
) -> tf.Variable:
    """The template's variable of this name, made on the first call.

    It has the names and rules of `tf.compat.v1.get_variable`. Initializers, regularizers and
    constraints may also be Keras's, or their names.

    >>> @template
    ... def shift(x):
    ...     return x + get_variable("bias", [2], initializer="ones")
    >>> shift(tf.zeros(2)).numpy().tolist()
    [1.0, 1.0]
    """
    call = running.call or current_call("get_variable")
    scope = call.scopes.current_scope
    variable = replay(call, scope, name, shape, dtype, initializer, None, sys._getframe(1))
    if variable is not None:
        return variable
    if not isinstance(name, str):
        raise call.refuse(f"a variable's name must be a string, as in get_variable('w', [3]); got {name!r}.")
    return scope.get_variable(None, name, shape, dtype, initializer, regularizer, None, trainable, constraint=constraint)


@unconverted
def scratch() -> contextlib.AbstractContextManager[None]:
    """Variables made in this context start afresh on every call, and are not recorded.

    >>> @template
    ... def total(x):
    ...     with scratch():
    ...         accumulator = tf.Variable(0.0)
    ...     return accumulator.assign_add(x)
    >>> float(total(2.0)), float(total(2.0))
    (2.0, 2.0)
    """
    return _scratching(current_call("scratch"), True)


@contextlib.contextmanager
def _scratching(call: Call, active: bool) -> Iterator[None]:
    before, call.is_scratching = call.is_scratching, active
    try:
        yield
    finally:
        call.is_scratching = before


@unconverted
def once(factory: Callable[[], T], name: str | None = None) -> T:
    """Calls `factory` the first time, and returns the same object on every later call.

    The object is known by `name` if it has one, and otherwise by its place, as a variable is.

    >>> @template
    ... def head(x):
    ...     return once(lambda: tf.keras.layers.Dense(3), "out")(x)
    >>> _ = head(tf.ones([1, 2]))
    >>> list(head.named_variables)
    ['out/kernel', 'out/bias']
    """
    call = running.call or current_call("once")
    if not callable(factory) or not (name is None or isinstance(name, str)):
        raise TemplateError(
            f"once takes a function and an optional name, as in once(lambda: Dense(4), 'dense'); got {factory!r} and {name!r}."
        )
    if call.factory_made is not None:
        return factory()
    request = None if name else Request(call, "once()", sys._getframe(1))
    key = request.key if request else ("once", call.scope.folder, name)
    call = request.call if request else call
    entry = call.store.by_place.get(key)
    if entry is None or entry.maker not in (None, call):
        call.wait_for_layers_to_build()
        with call.store.lock:
            entry = call.store.by_place.get(key) or _make_once(call, factory, name, key, sys._getframe(1))
    return entry.value


def _make_once(call: Call, factory: Callable[[], Any], name: str | None, key: Any, frame: FrameType) -> Entry:
    store, where = call.store, call.where(frame)
    made: list[tuple[Entry, Request]] = []
    creator = _tf.creators_of(_tf.default_graph())[-1]
    try:
        call.factory_made = made
        with _scratching(call, False), outside_traces(creator):
            value = factory()
    finally:
        call.factory_made = None

    leaves = [leaf for leaf in tf.nest.flatten(value) if kind_of(type(leaf)) in ("layer", "optimizer")]
    is_layer = any(leaf is value for leaf in leaves)
    label, is_named = _keras.label(value, call.name_counters) if is_layer else (type(value).__name__.lower(), False)
    if leaves or any(entry.is_variable and entry.value.trainable for entry, _ in made):
        call.check_new(f"the {type(value).__name__} from once", where, bool(name) or is_named)
    entry = Entry(value, where, is_object=True, is_kept=True, maker=call)
    call.at_end(functools.partial(setattr, entry, "maker", None))
    is_bare_variable = len(made) == 1 and made[0][0].value is value
    folder = call.scope.folder
    if is_bare_variable:
        made[0][1].name = name or made[0][1].name
    else:
        entry.path = store.paths.take_numbered(folder + (name or label))
        folder = store.folders[id(value)] = entry.path + "/"
        for leaf in leaves:
            if id(leaf) not in store.folders:
                store.folders[id(leaf)] = store.paths.take_numbered(folder + _keras.label(leaf, None)[0]) + "/"
    for part, request in made:
        part.path = request.path("Variable", folder=folder)
        store.add(part)
        if part.is_restored and request.owners:
            guard(part, store.name)
    if entry.path:
        store.add(entry)
    store.objects.append(value)
    store.by_place[key] = entry
    return entry
