"""`once`: a whole object that a template makes on its first call and keeps."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

from . import _keras, _tf
from ._call import Call, current_call, running
from ._creation import outside_traces
from ._errors import TemplateError
from ._identity import Request
from ._inside import scratching
from ._owners import has_folder, is_template
from ._recording import path_for
from ._starting_values import guard
from ._store import Entry
from ._tf import unconverted

T = TypeVar("T")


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
            "once takes a function and an optional name, as in once(lambda: Dense(4), 'dense'); "
            f"got {factory!r} and {name!r}."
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
            entry = call.store.by_place.get(key) or _make(call, factory, name, key, sys._getframe(1))
    return entry.value


def _make(call: Call, factory: Callable[[], Any], name: str | None, key: Hashable, frame: FrameType) -> Entry:
    store = call.store
    made: list[tuple[Entry, Request]] = []
    try:
        call.factory_made = made
        with scratching(call, False), outside_traces(_tf.creators_of(_tf.default_graph())[-1]):
            value = factory()
    finally:
        call.factory_made = None

    entry = call.start_entry(value, frame)
    entry.is_object = entry.is_kept = True
    layers = list(filter(has_folder, tf.nest.flatten(value)))
    label, is_named = (
        _keras.label(value, call.name_counters) if has_folder(value) else (type(value).__name__.lower(), False)
    )
    if layers or any(part.value.trainable for part, _ in made):
        call.check_new(f"the {type(value).__name__} from once", entry.where, bool(name) or is_named)

    # Paths are given only now, since they start with the name of what the factory returns.
    folder = call.scope.folder
    if len(made) == 1 and made[0][0].value is value:
        made[0][1].name = name or made[0][1].name
    elif not is_template(value):
        entry.path = store.paths.take_numbered(folder + (name or label))
        folder = store.folders[id(value)] = entry.path + "/"
        for layer in layers:
            if id(layer) not in store.folders:
                store.folders[id(layer)] = store.paths.take_numbered(folder + _keras.label(layer, None)[0]) + "/"
    for part, request in made:
        part.path = path_for(request, folder=folder)
        store.add(part)
        if part.is_restored and request.owners:
            guard(part, store.name)
    if entry.path:
        store.add(entry)
    store.objects.append(value)
    store.by_place[key] = entry
    return entry
