"""Enters what a request has made in the store, and settles who keeps it (rules 5, 6, 9)."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from ._identity import Request
from ._places import user_sites
from ._reach import Reach
from ._store import Entry, Store


def new_entry(request: Request, trainable: bool) -> Entry:
    """An entry that still lacks its variable. It has a path if it is to be listed."""
    call = request.call
    entry = call.start_entry(None, request.frame)
    if call.factory_made is not None:
        entry.is_kept = True
        return entry
    entry.is_kept = any(call.is_from_once(owner) for owner in request.outside)
    if not request.outside:
        if any(site.in_tensor_loop for site in user_sites(request.frame, call.frame)):
            raise call.refuse_converted_loop(request.what, request.frame)
        if trainable:
            call.check_new(request.what, entry.where, request.is_named)
    if call.is_first or entry.is_kept or not request.outside or call.store.has_saved(path_for(request, take=False)):
        entry.path = path_for(request)
        entry.folders = tuple(_folder_of(request, label.owner) or "" for label in request.labels)
    return entry


def path_for(request: Request, take: bool = True, folder: str | None = None) -> str:
    call, store = request.call, request.call.store
    number = store.paths.take_numbered if take else store.paths.next_free
    folder = request.folder if folder is None else folder
    for owner, text, _ in request.labels:
        known = _folder_of(request, owner)
        folder = known or number(folder + text) + "/"
        if take and not known:
            store.folders[id(owner)] = folder
            weakref.finalize(owner, store.folders.pop, id(owner), None)
    base = folder + (request.name or "Variable")
    if take and base in store.unpickled:
        raise call.refuse(
            f"the pickle has {base!r}, but the code that made it has changed: the call at {call.where(request.frame)} "
            "is another. Make a template of the new code, and give it the values with new.load(old.named_variables)."
        )
    return number(base)


def _folder_of(request: Request, owner: object) -> str | None:
    _, replayed = request.call.noted().get(("folder", id(owner)), (None, None))
    return request.call.store.folders.get(id(owner), replayed)


def record(request: Request, entry: Entry, trainable: bool) -> None:
    call, store = request.call, request.call.store
    if call.factory_made is not None:
        call.factory_made.append((entry, request))
        return
    if entry.path:
        store.add(entry)
    store.by_place[request.key] = entry
    store.meets_objects |= len(request.owners) > len(request.outside)
    if request.outside:
        call.at_end(functools.partial(_settle, request, entry, trainable))
    elif request.labels:
        entry.last_owner = weakref.ref(request.labels[0].owner)


def hand_to_layer(request: Request, entry: Entry) -> None:
    """Notes that a new layer gets an old variable, unless the old layer is still in use beside it."""
    call, owner = request.call, request.labels[0].owner
    previous = entry.last_owner and entry.last_owner()
    if previous is not None and previous is not owner and call.is_outside(previous, thorough=False):
        # Lists are left out: one may well be a log of what each call made.
        held = Reach(call.roots, without=(list,))
        if previous in held and owner in held:
            raise call.refuse(
                f"the {type(owner).__name__} built at {call.where(request.frame)} would get {entry.path!r} from the "
                "one that an earlier call built there, and both are kept. Make them before the call, or each with "
                "once(factory, name) in a template with allow_new=True."
            )
    if entry.last_owner:
        entry.last_owner = weakref.ref(owner)
    # If it makes a new variable too, that goes beside this one.
    for label, folder in zip(request.labels, entry.folders, strict=False):
        call.noted()["folder", id(label.owner)] = (label.owner, folder)


def _settle(request: Request, entry: Entry, trainable: bool) -> None:
    """Leaves the entry to the outside object that holds it; if none does, it is the template's."""
    call, store = request.call, request.call.store
    for owner in reversed(request.outside):
        if entry.value in call.noted().setdefault(("holds", id(owner)), Reach([owner])):
            return _leave_to(owner, request, entry)
    with store.lock:
        store.by_place.pop(request.key, None)
        entry.is_kept = False
        request.check_context()
        if trainable:
            call.check_new(request.what, entry.where, request.is_named)
        if store.by_place.setdefault(request.shared_key, entry) is not entry:
            store.discard(keep=lambda other: other is not entry)
            raise call.refuse(f"two threads made {request.what} at {entry.where} at once. Call it in one thread first.")
        if not entry.path and not isinstance(entry.value, Store):
            entry.path = path_for(request)
            store.add(entry)
        store.meets_objects = True


def _leave_to(keeper: object, request: Request, entry: Entry) -> None:
    call = request.call
    if call.is_made_by_a_parent(keeper):
        raise call.refuse(
            f"{request.what} at {entry.where} is kept by a {type(keeper).__name__} that the calling template makes "
            "anew on each call, so it would start afresh each time. Make that object with once(...)."
        )
    entry.is_kept = True
    if not call.is_from_once(keeper):
        entry.keeper = _reference_to(keeper)
    # The key has the ids of these objects, which others may get after them.
    for owner in request.outside:
        if hasattr(type(owner), "__weakref__"):
            weakref.finalize(owner, _forget, weakref.ref(call.store), request.key)
        else:
            entry.pinned += (owner,)


def _reference_to(item: object) -> Callable[[], Any]:
    return weakref.ref(item) if hasattr(type(item), "__weakref__") else lambda: item


def _forget(reference: weakref.ref[Store], key: Hashable) -> None:
    if store := reference():
        store.by_place.pop(key, None)
