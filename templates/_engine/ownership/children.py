"""Templates inside templates (rule 8)."""

import sys
from typing import Any

from ..._compat.tf import tf_variables
from ..._frames import object_ages
from ..._frames.heap_walk import Reach
from ..._frames.stack import current_task
from ..._state.paths import numbered
from ..._state.store import HasStore, InnerEntry, Store
from ..call import Call, Mode, running
from ..place.requests import Request
from . import caches, keras_shim
from .recording import check_may_be_new, find_again, record


def store_for(fresh: Store, instance: object = None) -> Store:
    """A template made inside another goes by its place, as a variable does, and gets its store back."""
    call = running.call
    if call is None:
        keras_shim.note_made(fresh)
    if call is None or call.mode is Mode.KEEP:
        return fresh
    if call.mode is Mode.SCRATCH:
        raise call.refuse(f"the template {fresh.name!r} cannot start afresh on every call. Make it outside scratch().")
    request = Request(call, f"{fresh.name}()", sys._getframe(1), instance)
    with request.call.store.lock:
        if entry := request.find() or find_again(request):
            if entry.holding:
                caches.check(request, entry, entry.value)
            return entry.value
        if not request.outside:
            check_may_be_new(request, trainable=False)
            fresh.mark_inner()
        # It gets a path when it is first called.
        record(request, entry := InnerEntry(value=fresh, where=call.where(request.frame)), trainable=False)
        if instance is None:
            caches.watch(request, entry, fresh)
        return fresh


def list_in_parent(template: HasStore, parent: Call, outer_scope: Any, unseen_as: str | None = None) -> None:
    child, store = template._store, parent.store
    with store.lock:
        if child is store or id(child) in store.children:
            return
        base = getattr(outer_scope, "folder", "") + (child.unique_name or child.name)
        path = child.scope.name.removeprefix(store.scope.prefix)
        # TensorFlow's checkpoints have a child under its scope, if that is under the parent's.
        is_nested = child.names is store.names and path != child.scope.name
        path = path if is_nested else unseen_as or ""
        if (is_nested or path) and path not in store.members:
            store.paths.note_numbered(base)
            store.paths.take(path)
        else:
            path = store.paths.take_numbered(base)
        where = parent.where(sys._getframe(1))
        store.add_child(child, None if child.is_inner else template, path, where, is_unseen=unseen_as is not None)


def list_unseen(template: HasStore, parent: Call) -> None:
    """Lists a child whose graph has just run, or been put in the parent's trace, without a call of the child itself."""
    if id(template._store) in parent.store.children or not template._store.has_scope:
        return
    entries = [entry for _, entry in template._store.variables()]
    before = [tf_variables.restored_at(entry.value) for entry in entries]
    list_in_parent(template, parent, parent.scope, unseen_as="")
    if not parent.graph and before != [tf_variables.restored_at(entry.value) for entry in entries]:
        parent.refuse_at_end(
            f"its call used the template {template._store.name!r}, through a tf.function, before it could give that "
            "its saved values. It has them now. Call it again, or build(...) it before its first call."
        )


class _Strangers(set[Store]):
    """For one first call: the templates that other threads have called meanwhile, and that it does not refer to."""


def list_from_thread(template: HasStore, first_calls: list[Call]) -> None:
    """Lists a template in the first call that has handed it to this thread, as through a thread pool.

    A thread does not know who gave it its task. But that call refers to the template, and is older than the task.
    """
    child, task = template._store, current_task() if first_calls else None
    for parent in reversed(first_calls) if task else ():
        if id(child) in parent.store.children or child in parent.part(_Strangers):
            continue
        if parent.store.has_scope and object_ages.is_newer(task, parent):
            # Numbered in order of creation, since threads arrive in any order.
            made = [entry.value for entry in list(parent.store.by_place.values()) if isinstance(entry, InnerEntry)]
            reached = [
                item._store
                for item in Reach([*parent.roots, parent.store]).everything()
                if issubclass(type(item), HasStore)
            ]
            peers = sorted({store for store in (*reached, *made) if store.name == child.name}, key=lambda s: s.number)
            if child in peers:
                return list_in_parent(template, parent, None, numbered(child.name, peers.index(child)))
            parent.part(_Strangers).add(child)
