"""Runs a template's function: sets up the call, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any

import tensorflow as tf

from . import _keras, _losses, _tf
from ._call import Call, Values, running
from ._creation import creators
from ._errors import TemplateError, refusal
from ._owners import is_template, kind_of
from ._places import follow
from ._reach import Reach
from ._scopes import OpenedScopes, open_scope
from ._sites import remembered_source
from ._store import Entry, Store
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
    others, parent, host = outer_creators, outer_call, None
    if others and others[-1][0] == _tf.OUR_PRIORITY:
        # A replica's thread has a copy of the creators, and so knows its parent.
        *others, (_, parents_creator) = others
        parent = parent or parents_creator.__self__
    if parent is None:
        host = _keras.watch_layers(_losses.note_layer)
    elif parent.stand_ins and store in parent.stand_ins:
        return parent.stand_ins[store](*args, **kwargs)
    if store.graph or not is_eager:
        _check_graph(store)
    try:
        if parent:
            call.inherit(parent, in_same_thread=parent is outer_call)
        if not store.built or store.meets_objects or host is not None:
            _prepare(call, host)
        if parent:
            _tell_parent(template, call, outer_scope, outer_opened)
        call.frame, running.call = sys._getframe(), call
        scopes.current_scope, scopes.variable_scopes_count = store.scope.duplicate(), OpenedScopes()
        creators._variable_creator_stack = [*others, (_tf.OUR_PRIORITY, MethodType(creator, call))]
        result = function(*args, **kwargs) if is_eager else _trace(call, sys._getframe(2))
        if call.endings or call.layers or call.losses or call.is_first or store.skippable or store.has_losses:
            _conclude(call, host, is_eager)
    except BaseException:
        _abandon(call)
        raise
    finally:
        # No function is called here, so that Ctrl-C cannot come between these.
        running.call, creators._variable_creator_stack = outer_call, outer_creators
        scopes.current_scope, scopes.variable_scopes_count = outer_scope, outer_opened
        call.frame = call.notes = None
    if host is not None:
        template._join_layer(host, call.losses)
    return result


def _prepare(call: Call, host: Any) -> None:
    store = call.store
    if not store.built:
        _begin_first_call(call)
    if store.meets_objects or call.is_first:
        call.note_outside_objects()
        if call.is_first and any(map(_builds_itself, call.outside_objects())):
            call.wait_for_layers_to_build()
    if store.stand_ins:
        call.stand_ins = {**store.stand_ins(), **(call.stand_ins or {})}
    if host is not None:
        call.is_frozen = not host.trainable


def _conclude(call: Call, host: Any, is_eager: bool) -> None:
    _finish(call)
    if call.store.skippable and is_eager:
        _check_nothing_skipped(call)
    if call.layers or call.losses or call.store.has_losses:
        _losses.collect(call, clear=host is not None)
    if call.is_first:
        _commit(call)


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
                stack.enter_context(creators([*_tf.lasting_creators(call.store.graph), ours]))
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


def _begin_first_call(call: Call) -> None:
    store = call.store
    with store.lock:
        call.is_first = not store.built
        if call.is_first:
            store.first_calls.add(call)
            if not store.has_scope:
                open_scope(store)


def _builds_itself(item: object) -> bool:
    return bool(kind_of(item)) and not is_template(item)


def _commit(call: Call) -> None:
    store, ancestors = call.store, []
    ancestor = call.parent
    while ancestor:
        ancestors.append(ancestor)
        ancestor = ancestor.parent
    with store.lock:
        if not store.built and all(ancestor.store is not store for ancestor in ancestors):
            _list_left_over(call)
            store.commit()
        _end_first_call(call)


def _list_left_over(call: Call) -> None:
    """Lists what a failed call stored on `self` or in a closure, and this call has used from there."""
    store = call.store
    held = Reach(call.roots)
    for entry in store.left_over:
        if entry.value in held:
            entry.path = (
                store.paths.take_numbered(entry.path) if entry.path in store.members else store.paths.take(entry.path)
            )
            store.add(entry)
    store.left_over = []


def _end_first_call(call: Call) -> None:
    store = call.store
    with store.lock:
        if not store.built and store.first_calls <= {call}:
            held = Reach(call.roots)
            own = (entry for entry in store.members.values() if entry.is_variable and not entry.keeper)
            store.left_over += [entry for entry in own if not entry.is_kept and entry.value in held]
            store.roll_back()
        # A template made inside another is undone with it, so it leaves binding to that one.
        elif store.built and not (store.is_inner and call.parent and call.parent.store.first_calls):
            store.bind_restored()
        store.first_calls.discard(call)


def _abandon(call: Call) -> None:
    with contextlib.suppress(TemplateError):  # The first error is the one to report.
        _finish(call)
    if call.is_first:
        _end_first_call(call)


def _tell_parent(template: Any, call: Call, outer_scope: Any, outer_opened: Any) -> None:
    assert call.parent is not None
    if call.store not in call.parent.store.children:
        _list_in_parent(template, call.parent, outer_scope)
    if not call.is_threads_first:
        # The parent's numbered scopes must come out the same as when this one was opened.
        outer_opened.note(call.store.scope.name, opened=True)


def _list_in_parent(template: Any, parent: Call, outer_scope: Any) -> None:
    store, family = template._store, parent.store
    with family.lock:
        if store is family or store in family.children:
            return
        base = getattr(outer_scope, "folder", "") + (store.unique_name or store.name)
        path = store.scope.name.removeprefix(family.scope.prefix)
        if (
            store.scope.names is family.scope.names
            and store.scope.name.startswith(family.scope.prefix)
            and path not in family.members
        ):
            family.paths.numbered.add(base)
            family.paths.take(path)
        else:
            path = family.paths.take_numbered(base)
        where = parent.where(sys._getframe(1))
        family.add(Entry(store if store.is_inner else template, where, path, child=store))


def _finish(call: Call) -> None:
    """Does what was left for the end of the call: all of it, also if a part fails."""
    failure = None
    endings = call.endings
    while endings:
        try:
            endings[0]()
        except TemplateError as error:
            failure = failure or error
        endings.popleft()
    if failure:
        raise failure


def _check_nothing_skipped(call: Call) -> None:
    for place, total in list(call.store.skippable.items()):
        if 0 < call.counts.get(place, 0) < total and (entry := call.store.by_place.get((place, 0))):
            raise call.refuse(
                f"{entry.where} makes {total} variables such as {entry.path!r}, each under a TensorFlow branch or loop "
                f"of its own, and this eager call passed it {call.counts[place]} times, so it cannot tell which were "
                "meant. Give each a name of its own, such as name=f'w{i}'."
            )
