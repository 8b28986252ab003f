"""Answers `tf.Variable(...)` inside a template: records it the first time, replays it afterwards."""

from __future__ import annotations

import functools
import operator
import sys
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from . import _keras, _tf
from ._call import Call
from ._creation import create, create_scratch, outside_traces
from ._identity import Request
from ._recording import hand_to_layer, new_entry, record
from ._starting_values import guard
from ._store import Entry

_PYTHON_DTYPES = {"f": tf.float32, "i": tf.int32, "b": tf.bool, "c": tf.complex128, "U": tf.string, "S": tf.string}


def creator(call: Call, next_creator: _tf.Creator, **options: Any) -> Any:
    if call.is_scratching:
        return create_scratch(options)
    request = Request(call, options.get("name"), sys._getframe(2))
    call, asked = request.call, shape_and_dtype(options["initial_value"], options.get("shape"), options.get("dtype"))
    entry = call.store.by_place.get(request.key)
    if entry is None or entry.asked != asked:
        if not request.is_recorded:
            with outside_traces():
                return tf.Variable(**options)
        with call.store.lock:
            entry = request.find()
            if entry and entry.keeper and call.is_first and not _fits(entry, *asked):
                # A layer that a failed first call left half built is building again.
                call.store.discard(keep=functools.partial(operator.is_not, entry))
                entry = None
            entry = entry or _record(request, next_creator, options, asked)
        check_fits(call, entry, *asked, request.frame)
    if request.labels and entry.maker is not call:
        hand_to_layer(request, entry)
    if request.marks or request.weight:
        call.note_functions([entry], request.marks)
        if request.weight and (entry.maker is call or not entry.is_kept):
            call.at_end(functools.partial(_adopt_settings, entry, request.weight))
    return entry.value if call.values is None else call.substitute(entry.value)


def shape_and_dtype(initial: Any, shape: Any, dtype: Any) -> tuple[Any, Any]:
    """What a request says of its variable, without running a callable or adding an op."""
    if initial is None or callable(initial):
        return shape, dtype
    if not hasattr(initial, "dtype"):
        if any(map(tf.is_tensor, tf.nest.flatten(initial)) if isinstance(initial, (list, tuple)) else ()):
            initial = tf.convert_to_tensor(initial, dtype)
        else:
            initial = np.asarray(initial)
            dtype = _PYTHON_DTYPES.get(initial.dtype.kind) if dtype is None else dtype
    return initial.shape if shape is None else shape, initial.dtype if dtype is None else dtype


def _fits(entry: Entry, shape: Any, dtype: Any) -> bool:
    variable = entry.value
    same_dtype = dtype is None or tf.as_dtype(dtype).base_dtype == variable.dtype.base_dtype
    return bool(entry.asked == (shape, dtype) or (same_dtype and variable.shape.is_compatible_with(shape)))


def check_fits(call: Call, entry: Entry, shape: Any, dtype: Any, frame: FrameType) -> None:
    if not _fits(entry, shape, dtype):
        recorded = entry.value
        raise call.refuse(
            f"{entry.path or recorded.name!r} was recorded as {recorded.dtype.base_dtype.name} {recorded.shape} at "
            f"{entry.where}, but {call.where(frame)} asks for {tf.as_dtype(dtype or recorded.dtype).base_dtype.name} "
            f"{recorded.shape if shape is None else tf.TensorShape(shape)}. Pass inputs like those of the first call, "
            "or use clone() for a template with variables of its own."
        )


def make(call: Call, entry: Entry, known_shape: Any, next_creator: _tf.Creator, **options: Any) -> tf.Variable:
    """Creates an entry's variable, from its saved value if one is waiting."""
    if entry.path and call.store.has_saved(entry.path):
        shape, dtype = shape_and_dtype(options["initial_value"], known_shape, options.get("dtype"))
        if shape is None and options["initial_value"] is not None:
            shape, dtype = _traced_shape_and_dtype(options["initial_value"], dtype)
        saved = call.store.saved_value(entry, tf.TensorShape(shape), None if dtype is None else tf.as_dtype(dtype))
        if saved is not None:
            options["initial_value"] = saved
    entry.value = create(call, entry, next_creator, options)
    entry.is_local = tf.compat.v1.GraphKeys.LOCAL_VARIABLES in (options.get("collections") or ())
    return entry.value


def _traced_shape_and_dtype(initializer: Any, dtype: Any) -> tuple[tf.TensorShape | None, tf.DType | None]:
    """What a callable would give, found without computing it where that is possible."""
    try:
        with outside_traces(), _tf.FuncGraph("initializer").as_default():
            value = tf.convert_to_tensor(initializer(), dtype)
    except Exception:  # It works only eagerly, or only in the caller's trace.
        value = tf.convert_to_tensor(initializer(), dtype)
    return value.shape, value.dtype


def _record(request: Request, next_creator: _tf.Creator, options: dict[str, Any], asked: tuple[Any, Any]) -> Entry:
    call, store = request.call, request.call.store
    if any(mark.role is _tf.Role.RNN_STATE for mark in request.marks):
        options["trainable"] = False
    trainable = options.get("trainable")
    if trainable is None:
        trainable = options.get("synchronization") != tf.VariableSynchronization.ON_READ
    entry = new_entry(request, trainable)
    entry.asked = asked
    if options["initial_value"] is None:
        if call.factory_made is None:
            raise call.refuse(
                f"{request.what} at {entry.where} has no initial value, as when a model is loaded from a file on "
                "every call. Load it once: once(lambda: tf.saved_model.load(path))."
            )
        entry.value = next_creator(**options)
    elif store.graph is None and entry.path and not request.outside:
        with _tf.root_name_scope():
            make(
                call, entry, asked[0], next_creator, **{**options, "name": _tf.op_name(store.scope.prefix + entry.path)}
            )
    else:
        make(call, entry, asked[0], next_creator, **options)
    store.published.add_variable(entry.value, options.get("collections"), eagerly_too=False)
    may_be_started = request.labels or (request.owners and trainable)
    if may_be_started and (entry.is_restored or not request.outside) and call.factory_made is None:
        guard(entry, store.name)
    record(request, entry, trainable)
    return entry


def _adopt_settings(entry: Entry, weight: _keras.Weight) -> None:
    settings = weight.settings()
    if entry.is_kept:
        entry.weight = weight if entry.path else None
        _tf.amend_variable(entry.value, entry.value.trainable, settings.constraint)
    else:
        entry.regularizer = settings.regularizer
        _tf.amend_variable(entry.value, settings.trainable, settings.constraint)
