"""Answers `tf.Variable(...)` inside a template: records it the first time, replays it afterwards."""

import sys
from types import FrameType
from typing import Any

import tensorflow as tf

from .._compat.roles import Role
from .._compat.tf import tf_graphs
from .._compat.tf.tf_tracing import is_thrown_away
from .._errors import TemplateError
from .._frames.owners import all_methods, owners_in
from .._state.entries import Spec, VariableEntry
from .call import Call, Phase
from .checks import check_fits
from .creating.creation import make, outside_traces, shape_and_dtype
from .creating.scratch import is_fresh, make_fresh
from .first_values.initial_values import CallableShape
from .first_values.temporaries import LearningRate, Suspect, check_not_a_metric
from .first_values.writes import Writes
from .ownership import caches
from .ownership.recording import find_again, hand_to_layer, new_entry, note_functions, record
from .place.requests import Request


def creator(call: Call, next_creator: tf_graphs.Creator, **options: Any) -> Any:
    """The variable creator of a running call."""
    try:
        return _answer(call, next_creator, options, sys._getframe(1))
    except TemplateError as error:
        # Keras 3 catches it while a layer builds, and goes on with random weights. What it only rehearses comes again.
        if call.graph is tf_graphs.default_graph() or not is_thrown_away(tf_graphs.default_graph()):
            call.refused = call.refused or error
        raise


def _answer(call: Call, next_creator: tf_graphs.Creator, options: dict[str, Any], frame: FrameType) -> Any:
    if call.has_used_scratch and is_fresh(call, frame):
        return make_fresh(call, options)
    if options.get("collections") and _is_a_later_calls_metric(call, options["collections"]):
        return next_creator(**options)
    request = Request(call, options.get("name"), frame.f_back or frame)
    call, initial = request.call, options["initial_value"]
    asked = shape_and_dtype(initial, options.get("shape"), options.get("dtype"))
    entry: Any = call.store.by_place.get(request.key)
    if entry is None or entry.asked != asked:
        if not request.is_recorded:
            with outside_traces():
                return tf.Variable(**options)
        entry = _find_or_record(request, next_creator, options, Spec(*asked))
    for check in entry.checks:
        check.asked_again(request, entry, initial)
    if request.owners and entry.making_call is not call:
        check_not_a_metric(request)
        hand_to_layer(request, entry)
    if request.marks or request.weight:
        note_functions([entry], request.marks)
        if request.weight and (entry.making_call is call or not entry.is_kept):
            entry.lend_to(request.weight)
            call.at_end(Phase.SETTLE, entry.follow, request.weight)
    return call.hand_out(entry) if call.plugins else entry.value


def _is_a_later_calls_metric(call: Call, collections: Any) -> bool:
    """In a v1 graph each call of a `tf.compat.v1.metrics` function is a metric, which its update op feeds."""
    if tf.compat.v1.GraphKeys.METRIC_VARIABLES not in collections:
        return False
    if call.store.graph is None:
        raise call.refuse(
            f"the tf.compat.v1.metrics function at {call.where(sys._getframe(1))} needs a v1 graph, where each call "
            "has accumulators of its own. Return the values, and update a tf.keras.metrics object with them outside."
        )
    return not call.is_first


def _find_or_record(request: Request, next_creator: tf_graphs.Creator, options: dict[str, Any], asked: Spec) -> Any:
    call, store = request.call, request.call.store
    with store.lock:
        entry = request.find() or find_again(request)
        if entry and (entry.keeper or entry.traced_in) and call.is_first and not asked.fits(entry.value):
            # What a failed first call left half built is building again.
            store.discard(lambda other: other is entry)
        elif entry:
            check_fits(call, entry, asked, request.frame)
            if entry.asked is None:
                entry.asked = asked
            return entry
        return _record(request, next_creator, options, asked)


def _record(request: Request, next_creator: tf_graphs.Creator, options: dict[str, Any], asked: Spec) -> VariableEntry:
    call, store = request.call, request.call.store
    if options["initial_value"] is None:
        raise call.refuse(
            f"{request.what} at {call.where(request.frame)} has no initial value, as when a model is loaded from a "
            "file on every call. Load it once: once(lambda: tf.saved_model.load(path))."
        )
    if any(mark.role is Role.RNN_STATE for mark in request.marks):
        options["trainable"] = False
    trainable = options.get("trainable")
    if trainable is None:
        trainable = options.get("synchronization") != tf.VariableSynchronization.ON_READ
    check_not_a_metric(request)
    initial = options["initial_value"]
    suspect = None if callable(initial) or request.is_librarys else Suspect(request, initial)
    entry = new_entry(request, trainable)
    entry.asked = asked
    if store.graph is None and entry.path and not request.outside:
        with tf_graphs.root_name_scope():
            options["name"] = tf_graphs.op_name(store.scope.prefix + entry.path)
            make(call, entry, asked.shape, next_creator, **options)
    else:
        make(call, entry, asked.shape, next_creator, **options)
    store.published.add_variable(entry.value, options.get("collections"), eagerly_too=False)
    if suspect and suspect.needs_watching:
        entry.checks += (suspect,)
    if callable(initial) and asked.shape is None and not request.is_librarys:
        entry.checks += (CallableShape(entry, initial),)
    if request.name == "learning_rate" and request.is_librarys and not (request.outside or callable(initial)):
        entry.checks += (LearningRate(call, initial),)
    owners = request.owners or owners_in(all_methods(request.frame, call.frame), call.instance)
    has_owner = bool(owners) and (not call.is_outside(owners[-1]) or entry.restored_at is not None)
    if has_owner or entry.check_of(Suspect):
        entry.checks += (
            Writes(entry, has_owner, {step.site.function for step in request.stack.steps}, request.is_librarys),
        )
    record(request, entry, trainable)
    caches.watch(request, entry, entry.value)
    return entry
