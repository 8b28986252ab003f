"""Enters what a request has made in the store, and settles who keeps it (rules 5, 6, 9)."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from .._compat.roles import Role
from .._stack.frames import Mark, user_sites
from .._stack.reach import Reach
from .._state.entries import Entry, Key, VariableEntry
from .._state.store import Store
from .checks import check_new, loop_refusal
from .identity import Asker, Request


class _ReplayedFolders(dict[int, tuple[Any, str]]):
    """For one call: each inline layer that got recorded variables, with their folder, by its id."""


class _Holdings(dict[int, Reach]):
    """For the end of one call: what each outside object holds, by its id."""


def find_again(request: Request) -> Any:
    """The entry that a plugin has for a request that the store does not know, if one has."""
    call = request.call
    for plugin in call.plugins:
        if entry := plugin.unrecorded(call, request.key, _base_path(request, False), call.where(request.frame)):
            return call.store.record(request.key, entry)
    return None


def new_entry(request: Request, trainable: bool) -> VariableEntry:
    """An entry that still lacks its variable. It has a path if it is to be listed."""
    call, where = request.call, request.call.where(request.frame)
    is_kept = any(call.is_from_once(owner) for owner in request.outside)
    if not request.outside:
        if any(site.in_tensor_loop for site in user_sites(request.frame, call.frame)):
            raise loop_refusal(call, request.what, request.frame)
        if trainable:
            check_new(call, request.what, where, request.is_named)
    is_listed = call.is_first or is_kept or not request.outside
    is_listed = is_listed or call.store.paths.next_free(_base_path(request, False)) in call.store.waiting
    path = path_for(request) if is_listed else ""
    folders = tuple(_folder_of(request, label.owner) or "" for label in request.labels)
    entry = VariableEntry(where=where, path=path, folders=folders, is_kept=is_kept, making_call=call)
    call.at_end(entry.end_making)
    return entry


def path_for(asker: Asker, folder: str | None = None) -> str:
    return asker.call.store.paths.take_numbered(_base_path(asker, True, folder))


def _base_path(asker: Asker, take: bool, folder: str | None = None) -> str:
    """The path before its own number. With `take`, the layers on the way get their folders."""
    paths, folder = asker.call.store.paths, asker.folder if folder is None else folder
    for owner, text, _ in asker.labels:
        known = _folder_of(asker, owner)
        folder = known or (paths.choose_folder(owner, folder + text) if take else paths.next_free(folder + text) + "/")
    return folder + (asker.name or "Variable")


def _folder_of(asker: Asker, owner: object) -> str | None:
    _, replayed = asker.call.part(_ReplayedFolders).get(id(owner), (None, None))
    return asker.call.store.paths.folder_of(owner) or replayed


def record(request: Request, entry: Entry, trainable: bool) -> None:
    if entry.path:
        request.call.store.add(entry)
    request.call.store.record(request.key, entry)
    if request.outside:
        request.call.at_end(functools.partial(_settle, request, entry, trainable))
    elif request.labels and isinstance(entry, VariableEntry):
        entry.set_first_layer(request.labels[0].owner)


def note_functions(entries: Iterable[VariableEntry], marks: list[Mark]) -> None:
    """Notes that the inner `tf.function`s among the marks now have these variables in their graphs."""
    functions = [mark.frame.f_locals["self"] for mark in marks if mark.role is Role.FUNCTION]
    for entry in entries if functions else ():
        for function in functions:
            entry.note_traced_in(function)


def hand_to_layer(request: Request, entry: VariableEntry) -> None:
    """Notes that a new layer gets an old variable, unless the old layer is still in use beside it."""
    call, owner = request.call, request.labels[0].owner
    previous = entry.first_layer and entry.first_layer()
    if previous is not None and previous is not owner:
        # Lists are left out: one may well be a log of what each call made.
        held = Reach(call.roots, without=(list,))
        if previous in held and owner in held:
            raise call.refuse(
                f"the {type(owner).__name__} built at {call.where(request.frame)} would get {entry.path!r} from the "
                "one that an earlier call built there, and both are kept. Make them before the call, or each with "
                "once(factory, name) in a template with allow_new=True."
            )
        entry.set_first_layer(None)
    # If it makes a new variable too, that goes beside this one.
    for label, folder in zip(request.labels, entry.folders, strict=False):
        call.part(_ReplayedFolders)[id(label.owner)] = (label.owner, folder)


def _settle(request: Request, entry: Any, trainable: bool) -> None:
    """Leaves the entry to the outside object that holds it; if none does, it is the template's."""
    call, store = request.call, request.call.store
    is_variable = isinstance(entry, VariableEntry)
    for owner in reversed(request.outside):
        if (entry.value if is_variable else entry.store) in call.part(_Holdings).setdefault(id(owner), Reach([owner])):
            return _leave_to(owner, request, entry)
    with store.lock:
        store.forget(request.key)
        entry.set_kept(False)
        request.check_context()
        if trainable:
            check_new(call, request.what, entry.where, request.is_named)
        if store.record(request.shared_key, entry) is not entry:
            store.discard(lambda other: other is entry)
            raise call.refuse(f"two threads made {request.what} at {entry.where} at once. Call it in one thread first.")
        if is_variable and not entry.path:
            entry.set_path(path_for(request))
            store.add(entry)


def _leave_to(keeper: object, request: Request, entry: Entry) -> None:
    call = request.call
    if call.is_made_by_a_parent(keeper):
        raise call.refuse(
            f"{request.what} at {entry.where} is kept by a {type(keeper).__name__} that the calling template makes "
            "anew on each call, so it would start afresh each time. Make that object with once(...)."
        )
    # The key has the ids of these objects, which others may get after them.
    pinned = tuple(owner for owner in request.outside if not hasattr(type(owner), "__weakref__"))
    entry.set_kept(True, None if call.is_from_once(keeper) else keeper, pinned)
    for owner in request.outside:
        if hasattr(type(owner), "__weakref__"):
            weakref.finalize(owner, _forget, weakref.ref(call.store), request.key)


def _forget(reference: weakref.ref[Store], key: Key) -> None:
    if store := reference():
        store.forget(key)
