"""`once`: a whole object that a template makes on its first call and keeps."""

import functools
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import tensorflow as tf

from .. import _older_files
from .._compat.keras import keras_state
from .._compat.tf import tf_graphs
from .._frames.owners import has_folder
from .._frames.stack import follow
from .._state.entries import Key, ObjectEntry, Place, VariableEntry
from .._state.store import HasStore
from .call import Call, Mode, Phase
from .checks import check_new
from .creating.creation import create_scratch, make, outside_traces
from .first_values.writes import Writes
from .ownership import adoption
from .ownership.naming import path_for
from .ownership.recording import check_may_be_new, find_again, note_functions
from .place.requests import Asker, Request
from .thread_locks import claim, claim_if_optimizers, release

_Made = list[tuple[VariableEntry, Asker]]


def named_key(folder: str, name: str) -> Key:
    return Key(Place((), folder, name), "once")


def keep(call: Call, factory: Callable[[], Any], name: str | None, frame: FrameType) -> Any:
    if call.mode is Mode.KEEP:
        return factory()
    request = None if name else Request(call, "once()", frame)
    call, key = (request.call, request.key) if request else (call, named_key(call.scope.folder, name or ""))
    entry: Any = call.store.by_place.get(key)
    if entry is None:
        claim(call, token := (call.store, key, "once"))
        entry = call.store.by_place.get(key) or (request and find_again(request))
        if entry is None and request and not request.outside:
            check_may_be_new(request, trainable=False)
        entry = entry or _make(call, factory, name, key, frame)
        release(token)
    if entry.making_call is not None:
        claim_if_optimizers(call, entry, [entry.value])
    elif entry.layers and call.store.waiting.offers and call.store.waiting.has_values():
        adoption.catch_up_on(call.store, [entry])  # Saved values may be waiting for weights that it has gained.
    return entry.value


def _creator(made: _Made, call: Call, next_creator: tf_graphs.Creator, **options: Any) -> Any:
    """The variable creator while a factory runs. Paths come later, since they start with the object's name."""
    if call.mode is Mode.SCRATCH:
        return create_scratch(options)
    asker = Asker(call, options.get("name"), sys._getframe(1))
    if not asker.is_recorded:
        with outside_traces():
            return tf.Variable(**options)
    entry = VariableEntry(where=call.where(asker.frame), is_kept=True, weight=asker.weight)
    call.is_making(entry)
    if options["initial_value"] is None:  # A SavedModel is being loaded.
        entry.set_variable(next_creator(**options))
    else:
        make(call, entry, None, next_creator, **options)
    call.store.published.add_variable(entry.value, options.get("collections"), eagerly_too=False)
    if asker.weight:
        call.at_end(Phase.SETTLE, entry.follow, asker.weight)
    made.append((entry, asker))
    return entry.value


def _make(call: Call, factory: Callable[[], Any], name: str | None, key: Key, frame: FrameType) -> ObjectEntry:
    made: _Made = []
    mode = call.mode
    try:
        call.mode = Mode.KEEP
        with outside_traces((tf_graphs.OUR_PRIORITY, MethodType(functools.partial(_creator, made), call))):
            value = factory()
    finally:
        call.mode = mode
    for plugin in call.plugins:
        plugin.keeping(call, value)
    entry = ObjectEntry(value=value, where=call.where(frame), is_kept=True)
    call.is_making(entry)
    claim(call, entry)
    older = [leaf for leaf in tf.nest.flatten(value) if has_folder(leaf) and not call.is_older_than(leaf)]
    with call.store.lock:
        _list(call, entry, name, made, older)
        note_functions([entry, *(part for part, _ in made)], follow(frame, call.frame).marks)
        return call.store.record(key, entry)


def _list(call: Call, entry: ObjectEntry, name: str | None, made: _Made, older: list[Any]) -> None:
    store, value, folder = call.store, entry.value, call.scope.folder
    if isinstance(value, tf.Variable) and not made and call.is_older_than(value):
        # A copy, or one of a subclass, which TensorFlow's creators do not hear of.
        made.append((VariableEntry(value=value, where=entry.where, is_kept=True), Asker(call, None, call.frame)))
    layers = list(filter(has_folder, tf.nest.flatten(value)))
    label, is_named = type(value).__name__.lower(), False
    if has_folder(value):
        label, is_named = keras_state.label(value, call.counted_names())
    if layers or any(part.value.trainable for part, _ in made):
        check_new(call, f"the {type(value).__name__} from once", entry.where, bool(name) or is_named)
    if len(made) == 1 and made[0][0].value is value:
        made[0][1].rename(name)
    elif not isinstance(value, HasStore):
        folder = store.paths.move_folder(value, folder + (name or label))
        entry.path = folder[:-1]
        for layer in layers:
            store.paths.choose_folder(layer, folder + keras_state.label(layer)[0])
    for part, asker in made:
        part.path = path_for(asker, folder)
    for part, asker in adoption.without_replaced(store, value, made):
        _older_files.use_saved_path(store, part)
        store.add(part)
        if part.restored_at is not None and asker.owners:
            part.checks += (Writes(part, has_owner=True),)
    if entry.path:
        adoption.follow(store, entry, older, {id(part.value) for part, _ in made})
        store.add(entry)
