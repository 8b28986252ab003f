"""Runs a template's function: sets up the call, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import tensorflow as tf

from . import _first_call, _keras, _losses, _tf
from ._call import Call, Values, running
from ._children import list_in_parent
from ._errors import TemplateError, refusal
from ._places import follow
from ._scopes import OpenedScopes
from ._sites import remembered_source
from ._store import Store
from ._variables import creator


def run(
    template: Any,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    values: Values | None = None,
) -> Any:
    store: Store = template._store
    creators, scopes, is_eager = _tf.thread_state()
    outer_call, outer_creators = running.call, creators._variable_creator_stack
    outer_scope, outer_opened = scopes.current_scope, scopes.variable_scopes_count
    call = Call(store, (function, args, kwargs), scopes, values)
    others, parent = outer_creators, outer_call
    if others and others[-1][0] == _tf.OUR_PRIORITY:
        # A replica's thread has a copy of the creators, and so knows its parent.
        *others, (_, parents_creator) = others
        parent = parent or parents_creator.__self__
    if parent and parent.stand_ins and store in parent.stand_ins:
        return parent.stand_ins[store](*args, **kwargs)
    if store.graph or not is_eager:
        _check_graph(store)
    call.layer = _keras.watch_layers(_losses.note_layer)
    try:
        if not store.built:
            _first_call.begin(call)
        elif store.meets_objects:
            call.note_outside_objects()
        if parent or store.stand_ins or call.layer is not None:
            _join_caller(template, call, parent, outer_call, outer_scope, outer_opened)
        call.frame, running.call = sys._getframe(), call
        scopes.current_scope, scopes.variable_scopes_count = store.scope.duplicate(), OpenedScopes()
        creators._variable_creator_stack = [*others, (_tf.OUR_PRIORITY, MethodType(creator, call))]
        result = function(*args, **kwargs) if is_eager else _trace(call, sys._getframe(2))
        if call.endings or call.layers or call.losses or call.is_first or store.skippable or store.has_losses:
            _conclude(call, is_eager)
    except BaseException:
        _abandon(call)
        raise
    finally:
        # No function is called here, so that Ctrl-C cannot come between these.
        running.call, creators._variable_creator_stack = outer_call, outer_creators
        scopes.current_scope, scopes.variable_scopes_count = outer_scope, outer_opened
        call.frame = call.notes = None
    if call.host is not None:
        template._join_layer(call.host, call.losses)
    elif call.is_first and _keras.is_layer(call.instance):
        template._join_layer(call.instance, ())
    return result


def _join_caller(
    template: Any, call: Call, parent: Call | None, outer_call: Call | None, outer_scope: Any, outer_opened: Any
) -> None:
    """Relates the call to the template, and to the Keras layer, that makes it."""
    store = call.store
    if parent:
        call.inherit(parent, in_same_thread=parent is outer_call)
        if store not in parent.store.children:
            list_in_parent(template, parent, outer_scope)
        if parent is outer_call:
            # The parent's numbered scopes must come out the same as when this one was opened.
            outer_opened.note(store.scope.name, opened=True)
    if store.stand_ins:
        call.stand_ins = {**store.stand_ins(), **(call.stand_ins or {})}
    if call.layer is not None and not (parent and parent.layer is call.layer):
        if _keras.is_in_stateless_call():
            raise call.refuse("Keras's stateless_call cannot replace its variables. Use with_values(...) instead.")
        call.host = call.layer
        call.is_frozen |= not call.host.trainable


def _conclude(call: Call, is_eager: bool) -> None:
    call.finish()
    if call.store.skippable and is_eager:
        _check_nothing_skipped(call)
    if call.layers or call.losses or call.store.has_losses:
        _losses.collect(call)
    if call.is_first:
        _first_call.succeed(call)


def _trace(call: Call, caller: FrameType) -> Any:
    function, args, kwargs = call.roots
    with contextlib.ExitStack() as stack:
        if name := _tf.op_name(call.store.scope.name.rpartition("/")[2]):
            stack.enter_context(tf.name_scope(name))
        stack.enter_context(_keras.outside_shape_inference())
        if call.parent and call.parent.store is not call.store:
            marks = follow(call.frame, call.parent.frame)[2]
            stack.callback(call.parent.note_functions, (entry for _, entry in call.store.variables()), marks)
        if call.store.graph and call.store.graph is not _tf.default_graph():
            # Layers build under `tf.init_scope`, where the outer graph's creators apply.
            ours = _tf.creators_of(_tf.default_graph())[-1]
            with call.store.graph.as_default():
                stack.enter_context(_tf.creators([*_tf.lasting_creators(call.store.graph), ours]))
        if not _tf.caller_wants_autograph(caller):
            return function(*args, **kwargs)
        stack.enter_context(remembered_source(getattr(function, "func", function)))
        try:
            return _tf.call_converted(function, args, kwargs)
        except Exception as error:
            _tf.keep_intact(error)
            raise


def _check_graph(store: Store) -> None:
    graph = None
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            graph = _tf.default_graph()
    if store.has_scope and graph is not store.graph:
        home = "in another graph" if store.graph and graph else "in a v1 graph" if store.graph else "eagerly"
        raise refusal(
            store.name,
            f"its variables were made {home} and cannot be used here. Use clone() for a template of this graph's own.",
        )


def _abandon(call: Call) -> None:
    with contextlib.suppress(TemplateError):  # The first error is the one to report.
        call.finish()
    if call.is_first:
        _first_call.end(call)


def _check_nothing_skipped(call: Call) -> None:
    for place, total in call.store.skippable.copy().items():
        if 0 < call.counts.get(place, 0) < total and (entry := call.store.by_place.get((place, 0))):
            raise call.refuse(
                f"{entry.where} makes {total} variables such as {entry.path!r}, each under a TensorFlow branch or loop "
                f"of its own, and this eager call passed it {call.counts[place]} times, so it cannot tell which were "
                "meant. Give each a name of its own, such as name=f'w{i}'."
            )
