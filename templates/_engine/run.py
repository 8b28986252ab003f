"""Runs a template's function: sets up the call, and leaves nothing of it behind."""

import contextlib
import gc
import inspect
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import tensorflow as tf

from .._compat.keras import keras_layers, keras_state
from .._compat.keras.keras_state import watch_layers
from .._compat.tf import tf_graphs, tf_tracing
from .._compat.tf.tf_graphs import CREATORS, OUR_PRIORITY, SCOPE, SCOPE_COUNTS, thread_state
from .._errors import TemplateError, refusal
from .._frames.names import is_in_a_class
from .._frames.sites import converting
from .._frames.stack import follow
from .._frames.tracebacks import readable
from .._state.entries import ObjectEntry, VariableEntry
from .._state.store import HasStore, Store
from . import first_call
from .by_place import creator
from .call import LAYER_HOOKS, Call, Plugin, running
from .checks import backend_refusal
from .first_call import LAZY, running_first_calls
from .ownership.children import list_in_parent
from .ownership.recording import note_functions
from .ownership.unseen_children import list_from_thread, note_traced
from .place import constructions
from .tf1.scopes import OpenedScopes, open_scope, store_to_run
from .thread_locks import wait_until_built

_NO_CALL = Call(Store(""), (None, (), {}))  # For a call that is interrupted before it has begun.


@tf_tracing.unconverted
def run(
    template: HasStore,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *plugins: Plugin,
) -> Any:
    store = template._store if template._store.built else store_to_run(template)
    thread, scopes, is_eager = thread_state()
    outer_call, outer_creators = running.call, thread[CREATORS]
    outer_scope, outer_counts = scopes[SCOPE], scopes[SCOPE_COUNTS]
    others, parent = outer_creators, outer_call
    if others and others[-1][0] == OUR_PRIORITY:
        # A replica's thread has a copy of the creators, and so knows its parent.
        *others, (_, parents_creator) = others
        parent = parent or parents_creator.__self__
    if parent and parent.plugins and (stand_in := _stand_in(parent, store)):
        return stand_in(*args, **kwargs)
    if store.graph or not is_eager:
        _check_graph(store)
    ages, call = None if outer_call else running.ages, _NO_CALL
    try:
        if ages:
            gc.callbacks.append(ages.callback)
        call = Call(store, (function, args, kwargs), scopes)
        call.layer = watch_layers(WATCHER)
        if not store.built:
            first_call.begin(call)
        if parent:
            if id(store) not in parent.store.children:
                list_in_parent(template, parent, outer_scope)
            call.join(parent, parent is outer_call)
            if parent is outer_call:
                # The parent's numbered scopes must come out the same as when this one was opened.
                outer_counts.note_opened(store.scope.name)
        elif running_first_calls:
            list_from_thread(template, [other for other in list(running_first_calls) if other.store is not store])
        if plugins or store.plugins or call.is_first or call.layer is not None:
            _prepare(call, plugins)
        call.frame, running.call = sys._getframe(), call
        scopes[SCOPE], scopes[SCOPE_COUNTS] = store.scope.duplicate(), OpenedScopes()
        thread[CREATORS] = [*others, (OUR_PRIORITY, MethodType(creator, call))]
        result = function(*args, **kwargs) if is_eager else _trace(template, call, sys._getframe(2))
        if call.refused:
            raise call.refused
        if call.endings or call.plugins or type(result) in LAZY:
            _conclude(call, result)
    except BaseException as error:
        _abandon(call)
        if advice := _advice_for(call, error):
            raise call.refuse(advice) from error
        if call.graph and isinstance(error, Exception):
            # A traced parent does the same for its own frames.
            caller = None if parent and parent.graph else sys._getframe(1)
            raise error.with_traceback(readable(error.__traceback__, caller))  # noqa: B904
        raise
    finally:
        # No Python function is called here, so that Ctrl-C cannot come between these.
        running.call, thread[CREATORS] = outer_call, outer_creators
        scopes[SCOPE], scopes[SCOPE_COUNTS] = outer_scope, outer_counts
        call.frame = call.parts = call.refused = None
        if ages and ages.callback in gc.callbacks:
            gc.callbacks.remove(ages.callback)
            if ages.lists or ages.folded:
                ages.lists.clear()
                ages.folded.clear()
    for joined in call.plugins:
        joined.returned(call, template, result)
    return result


def _stand_in(parent: Call, store: Store) -> Callable[..., Any] | None:
    for plugin in parent.plugins:
        if stand_in := plugin.stand_in_for(store):
            return stand_in
    return None


def _prepare(call: Call, plugins: tuple[Plugin, ...]) -> None:
    for joining in (*call.store.plugins, *plugins):
        call.attach(joining)
    if call.is_first or call.layer is not None:
        call.attach_keras_plugins()
    if call.is_first:
        first_call.prepare(call)


def _layer_called(layer: Any) -> None:
    """Hears of each Keras layer that builds or runs in a thread that has called a template."""
    if call := running.call:
        if call.refused:
            raise call.refused
        keras_layers.forget_cached_scopes(layer)
        wait_until_built(call, layer)
        if not call.has_keras_plugins:
            call.attach_keras_plugins()
        for hook in LAYER_HOOKS:
            hook(call, layer)
        for plugin in call.plugins:
            plugin.layer_called(call, layer)


def _name_counted(name: str, frame: FrameType) -> None:
    if call := running.call:
        call.counted_names()[id(name)] = name
        constructions.note(call, frame)


def _other_backend_used(backend: str) -> None:
    if call := running.call:
        raise backend_refusal(call.store.name, backend)


WATCHER = keras_state.Watcher(_layer_called, _name_counted, _other_backend_used)


def _conclude(call: Call, result: Any) -> None:
    call.finish()
    if call.is_first or type(result) in LAZY:
        first_call.check_result(call, result)
    for plugin in call.plugins:
        plugin.succeeded(call)
    if call.is_first:
        first_call.succeed(call)


def _trace(template: HasStore, call: Call, caller: FrameType) -> Any:
    call.graph = tf_graphs.default_graph()
    note_traced(template, call)
    function, args, kwargs = call.roots
    with contextlib.ExitStack() as stack:
        if name := _name_for_ops(call):
            stack.enter_context(tf.name_scope(name))
        stack.enter_context(keras_state.outside_shape_inference())
        if call.parent and call.parent.store is not call.store:
            marks = follow(call.frame, call.parent.frame)[2]
            stack.callback(note_functions, (entry for _, entry in call.store.variables()), marks)
        if call.store.graph and call.store.graph is not tf_graphs.default_graph():
            # Layers build under `tf.init_scope`, where the outer graph's creators apply.
            ours = tf_graphs.creators_of(tf_graphs.default_graph())[-1]
            with call.store.graph.as_default():
                stack.enter_context(tf_graphs.creators([*tf_graphs.lasting_creators(call.store.graph), ours]))
        if not tf_tracing.caller_wants_autograph(caller):
            return function(*args, **kwargs)
        if not stack.enter_context(
            converting(getattr(function, "func", function), not (call.parent and call.parent.graph))
        ):
            return function(*args, **kwargs)
        try:
            return tf_tracing.call_converted(function, args, kwargs)
        except Exception as error:
            tf_tracing.keep_intact(error)
            raise


def _name_for_ops(call: Call) -> str:
    """A child's ops go under its path, on each of its calls. In a v1 graph they are numbered, as in TF1."""
    entry = call.parent and not call.store.graph and call.parent.store.children.get(id(call.store))
    name = tf_graphs.op_name((entry.path if entry else call.store.scope.name).rpartition("/")[2])
    return keras_state.unnumbered_scope(name) if entry and name else name


def _check_graph(store: Store) -> None:
    graph = tf_graphs.variables_graph()
    if store.has_scope and graph is not store.graph and not _leave_graph(store):
        home = "in another graph" if store.graph and graph else "in a v1 graph" if store.graph else "eagerly"
        raise refusal(
            store.name,
            f"its variables were made {home} and cannot be used here. Use clone() for a template of this graph's own.",
        )


def _leave_graph(store: Store) -> bool:
    """A template that has made nothing belongs to no graph, and gets a scope in the current one."""
    with store.lock:
        entries = [*store.by_place.values(), *store.members.values()]
        if store.by_name or any(isinstance(entry, (VariableEntry, ObjectEntry)) for entry in entries):
            return False
        settings = store.scope.settings("initializer", "regularizer", "partitioner", "dtype", "custom_getter")
        open_scope(store, store.scope.name)
        store.scope.change_settings(settings)
        return True


def _abandon(call: Call) -> None:
    with contextlib.suppress(TemplateError):  # The first error is the one to report.
        call.finish()
    keras_state.fill_abandoned_variables()
    if call.is_first:
        first_call.end(call)


def _advice_for(call: Call, error: BaseException) -> str | None:
    """For errors of Python's and Keras's that come from how a method was made a template, and do not say so."""
    if type(error) is ValueError and keras_layers.is_layer(call.instance) and keras_layers.refuses_new_state(error):
        return (
            "Keras 3 lets a layer gain no weights or sublayers in `call`. Write get_variable(name, shape) in place of "
            "self.add_weight, and once(lambda: ...) in place of keeping a layer on self."
        )
    function, args, kwargs = call.roots
    if type(error) is TypeError and is_in_a_class(function):
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError:
            return "its arguments do not fit. If it is a method, name its first parameter `self`, so that it gets one."
    return None
