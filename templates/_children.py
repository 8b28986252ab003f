"""Templates inside templates (rule 8)."""

from __future__ import annotations

import sys
from typing import Any

from ._call import Call, running
from ._identity import Request
from ._recording import record
from ._store import Entry, Store


def store_for(fresh: Store, instance: object = None) -> Store:
    """A template made inside another goes by its place, as a variable does, and gets its store back."""
    call = running.call
    if call is None or call.factory_made is not None:
        return fresh
    if call.is_scratching:
        raise call.refuse(f"the template {fresh.name!r} cannot start afresh on every call. Make it outside scratch().")
    request = Request(call, f"{fresh.name}()", sys._getframe(1), instance)
    with request.call.store.lock:
        if entry := request.find():
            return entry.value
        # It gets a path when it is first called.
        fresh.is_inner = not request.outside
        record(request, Entry(fresh, call.where(request.frame)), trainable=False)
        return fresh


def list_in_parent(template: Any, parent: Call, outer_scope: Any) -> None:
    child, store = template._store, parent.store
    with store.lock:
        if child is store or child in store.children:
            return
        base = getattr(outer_scope, "folder", "") + (child.unique_name or child.name)
        path = child.scope.name.removeprefix(store.scope.prefix)
        # TensorFlow's checkpoints have a child under its scope, if that is under the parent's.
        if child.scope.names is store.scope.names and path != child.scope.name and path not in store.members:
            store.paths.numbered.add(base)
            store.paths.take(path)
        else:
            path = store.paths.take_numbered(base)
        store.add(Entry(child if child.is_inner else template, parent.where(sys._getframe(1)), path, child=child))
