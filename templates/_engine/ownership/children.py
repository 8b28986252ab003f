"""Templates inside templates (rule 8)."""

import sys
from typing import Any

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
            for check in entry.checks:
                check.asked_again(request, entry, None)
            return entry.value
        if not request.outside:
            check_may_be_new(request, trainable=False)
            fresh.is_inner = True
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
            store.paths.numbered.add(base)
            store.paths.take(path)
        else:
            path = store.paths.take_numbered(base)
        where = parent.where(sys._getframe(1))
        store.add_child(child, None if child.is_inner else template, path, where, is_unseen=unseen_as is not None)
