"""Templates inside templates (rule 8)."""

import sys
from typing import Any

from .._state.store import ChildEntry, HasStore, Store
from .call import Call, Mode, running
from .identity import Request
from .recording import find_again, record


def store_for(fresh: Store, instance: object = None) -> Store:
    """A template made inside another goes by its place, as a variable does, and gets its store back."""
    call = running.call
    if call is None or call.mode is Mode.KEEP:
        return fresh
    if call.mode is Mode.SCRATCH:
        raise call.refuse(f"the template {fresh.name!r} cannot start afresh on every call. Make it outside scratch().")
    request = Request(call, f"{fresh.name}()", sys._getframe(1), instance)
    with request.call.store.lock:
        if entry := request.find() or find_again(request):
            return entry.store
        if not request.outside:
            fresh.mark_inner()
        # It gets a path when it is first called.
        record(request, ChildEntry(store=fresh, where=call.where(request.frame)), trainable=False)
        return fresh


def list_in_parent(template: HasStore, parent: Call, outer_scope: Any) -> None:
    child, store = template._store, parent.store
    with store.lock:
        if child is store or child in store.children:
            return
        base = getattr(outer_scope, "folder", "") + (child.unique_name or child.name)
        path = child.scope.name.removeprefix(store.scope.prefix)
        # TensorFlow's checkpoints have a child under its scope, if that is under the parent's.
        if child.names is store.names and path != child.scope.name and path not in store.members:
            store.paths.note_numbered(base)
            store.paths.take(path)
        else:
            path = store.paths.take_numbered(base)
        where = parent.where(sys._getframe(1))
        store.add(ChildEntry(store=child, template=None if child.is_inner else template, where=where, path=path))
